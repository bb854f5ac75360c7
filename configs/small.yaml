run_dir: runs/small
model: {layers: 4, dim: 128, heads: 4, ffn_dim: 344}
train: {batch_tokens: 2048}
optim: {name: muon, lr: 0.006}
