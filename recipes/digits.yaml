# A residual CNN on scikit-learn's digits. Needs no download.
defaults:
  - override /model: resnet8_wide
  - override /data: digits

pretrain:
  trainer: {max_epochs: 6}
trainer: {max_epochs: 3}
