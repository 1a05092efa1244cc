# Any timm model on an image folder: data.root=FOLDER model.net.name=NAME
defaults:
  - override /model: timm
  - override /data: image_folder

pretrain:
  model: {lr: 1e-3}
  trainer: {max_epochs: 3}
