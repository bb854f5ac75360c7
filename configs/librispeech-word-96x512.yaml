# A 2019 LibriSpeech transformer (Irie, Zeyer, Schlüter, Ney) with 200,002 words and 431M parameters.
# The original took a month on one GPU. We have not trained it to the end.
# Set data.train, and set data.dev to dev-clean and dev-other together. tools/librispeech.sh does both for you.
run_dir: runs/librispeech-word-96x512
data:
  epoch_split: 10
model:
  layers: 96
  dim: 512
  heads: 8
  ffn_dim: 2048
  embed_dim: 128
  norm: layer
  position: sinusoidal
  activation: relu
  qk_norm: false
  bias: true
train:
  epochs: 3 # this number is our choice, and you can raise it when you resume
  batch_tokens: 900 # over all ranks
optim:
  name: sgd
  lr: 1.0
  clip: 1.0
  warmup: 0
  schedule: newbob
  newbob_factor: 0.9
  newbob_threshold: 0.005
