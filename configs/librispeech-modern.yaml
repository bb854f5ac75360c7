# For the LibriSpeech LM corpus on 8 GPUs, with about 10,000 pieces. It has the size of the 2019 model with 24 layers
# of 1,024, in Llama's shape. We have not trained it, and its learning rate and batch size are not tuned.
run_dir: runs/librispeech-modern
data:
  epoch_split: 10
model: {layers: 24, dim: 1024, heads: 16, ffn_dim: 2752}
train:
  epochs: 4
  batch_tokens: 262144 # over all ranks: 32,768 for each of 8 GPUs
  micro_batch_tokens: 16384 # lower it for cards under 40 GB; the result stays the same
optim: {name: muon, lr: 0.002, weight_decay: 0.1, warmup: 0.02}
