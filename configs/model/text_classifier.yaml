_target_: qat_plugin.experiments.tasks.TextClassifier
name: ???
lr: 1e-5
