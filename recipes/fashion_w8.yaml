# ResNet-8 on Fashion-MNIST: six epochs in float, then one with quantization.
defaults:
  - override /model: resnet8
  - override /data: fashion_mnist

pretrain:
  model: {lr: 3e-3}
  trainer: {max_epochs: 6}
