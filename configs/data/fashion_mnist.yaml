_target_: qat_plugin.experiments.images.FashionMNIST
root: ~/.cache/qat_plugin/fashion_mnist
batch_size: 128
