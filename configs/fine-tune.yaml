# Fine-tunes a model from hvdlm-import. Set init_from, data.train and data.dev.
# The shape and the learning rate follow from the model.
run_dir: runs/fine-tune
data: {epoch_split: 4}
train: {epochs: 1, batch_tokens: 4096, micro_batch_tokens: 1024}
optim: {name: adamw}
