_target_: qat_plugin.experiments.tasks.LanguageModel
name: ???
lr: 5e-5
