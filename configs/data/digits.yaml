_target_: qat_plugin.experiments.images.Digits
batch_size: 64
