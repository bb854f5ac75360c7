# For a checkpoint of hvdlm-import. Add init_from, data.train and data.dev; the shape and the rate follow from the model.
run_dir: runs/fine-tune
data: {epoch_split: 4}
train: {epochs: 1, batch_tokens: 4096, micro_batch_tokens: 1024}
optim: {name: adamw}
