# The model and optimizer of small.yaml, with a sixtieth of the traffic of exact gradients on any link.
# The ranks average often and in few bits, which suits steps this small. For others, set only sync.reduce_type=param.
run_dir: runs/slow-link
model: {layers: 4, dim: 128, heads: 4, ffn_dim: 344}
train: {epochs: 1, batch_tokens: 2048}
optim: {name: muon, lr: 0.01}
sync: {reduce_type: param, sync_step: 5, compress_bits: 2}
