_target_: qat_plugin.experiments.tasks.Classifier
lr: 1e-3
net:
  _target_: qat_plugin.experiments.models.ResNet8
  width: 16
