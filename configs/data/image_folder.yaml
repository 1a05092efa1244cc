_target_: qat_plugin.experiments.images.ImageFolder
root: ???
timm_name: ${model.net.name}
batch_size: 32
num_workers: 0
