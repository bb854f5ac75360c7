# A 2019 LibriSpeech transformer (Irie, Zeyer, Schlüter, Ney): 10,025 pieces, 314M parameters.
# We have not trained it to the end. Its authors' dev perplexity is 37.3 a piece.
# Set data.train, and data.dev to dev-clean and dev-other together; tools/librispeech.sh does it all.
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
  epochs: 8 # our choice; it may be raised later
  batch_tokens: 1350 # over all ranks
optim:
  name: sgd
  lr: 1.0
  clip: 1.0
  warmup: 0
  schedule: newbob
  newbob_factor: 0.8
  newbob_threshold: 0.005 # published for the word model
