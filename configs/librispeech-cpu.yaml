# For train-clean-100 with 1,000 pieces, in well under an hour on two cores: horovodrun -np 2.
# So little text limits the model more than time does, hence several epochs, a moving average of the weights, and a
# strong weight decay, which did better than dropout.
run_dir: runs/librispeech-cpu
model: {layers: 4, dim: 160, heads: 5, ffn_dim: 432}
train: {epochs: 7.5, batch_tokens: 4096}
optim: {name: muon, lr: 0.005, weight_decay: 0.3, average: 0.15, schedule: wsd, warmup: 0.028, cooldown: 0.46}
