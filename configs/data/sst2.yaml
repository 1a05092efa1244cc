_target_: qat_plugin.experiments.text.SST2
root: ???
tokenizer: ${model.name}
batch_size: 16
