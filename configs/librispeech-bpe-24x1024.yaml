# A 2019 LibriSpeech transformer (Irie, Zeyer, Schlüter, Ney) with 10,025 pieces and 314M parameters.
# Its authors report a dev perplexity of 37.3 per piece. We have not trained it to the end.
# Set data.train, and set data.dev to dev-clean and dev-other together. tools/librispeech.sh does both for you.
run_dir: runs/librispeech-bpe-24x1024
data:
  epoch_split: 4
model:
  layers: 24
  dim: 1024
  heads: 8
  ffn_dim: 4096
  embed_dim: 128
  norm: layer
  position: sinusoidal
  activation: relu
  qk_norm: false
  bias: true
train:
  epochs: 8 # this number is our choice, and you can raise it when you resume
  batch_tokens: 1350 # over all ranks
optim:
  name: sgd
  lr: 1.0
  clip: 1.0
  warmup: 0
  schedule: newbob
  newbob_factor: 0.8
  newbob_threshold: 0.005 # published for the word model
