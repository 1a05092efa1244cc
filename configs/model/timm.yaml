_target_: qat_plugin.experiments.tasks.Classifier
lr: 1e-4
net:
  _target_: qat_plugin.experiments.models.timm_model
  name: resnet18.a1_in1k
  pretrained: true
  num_classes:
    _target_: qat_plugin.experiments.images.count_classes
    root: ${data.root}
