# A 2019 LibriSpeech transformer (Irie, Zeyer, Schlüter, Ney): 200,002 words, 431M parameters.
# We have not trained it to the end. The original took a month on one GPU.
# Set data.train, and data.dev to dev-clean and dev-other together; tools/librispeech.sh does it all.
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
  epochs: 3 # our choice; it may be raised later
  batch_tokens: 900 # over all ranks
optim:
  name: sgd
  lr: 1.0
  clip: 1.0
  warmup: 0
  schedule: newbob
  newbob_factor: 0.9
  newbob_threshold: 0.005
