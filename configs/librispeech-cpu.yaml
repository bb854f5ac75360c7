# For train-clean-100 with 1,000 pieces. With horovodrun -np 2, it takes about half an hour on two cores.
# A text this small needs several epochs and strong weight decay. The published figures are without a moving average.
run_dir: runs/librispeech-cpu
model: {family: plus, layers: 4, dim: 224, heads: 7, ffn_dim: 592}
train: {epochs: 5, batch_tokens: 4096}
optim: {name: muon, lr: 0.0055, weight_decay: 0.45, average: null}
