# A model of about a million parameters. An epoch of a million words takes a few minutes on two cores.
run_dir: runs/small
model: {layers: 4, dim: 128, heads: 4, ffn_dim: 344}
train: {epochs: 1, batch_tokens: 2048}
optim: {name: muon, lr: 0.01}
