# For train-clean-100 with 1,000 pieces. With horovodrun -np 2, it takes under an hour on two cores with bf16.
# A text this small needs several epochs, a moving average of the weights, and strong weight decay.
run_dir: runs/librispeech-cpu
model: {layers: 4, dim: 224, heads: 7, ffn_dim: 592}
train: {epochs: 7, batch_tokens: 4096}
optim: {name: muon, lr: 0.004, weight_decay: 0.4, average: 0.12, schedule: wsd, warmup: 0.028, cooldown: 0.46}
