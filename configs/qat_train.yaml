# The top-level keys, their types and their defaults are in qat_plugin/experiments/config.py.
defaults:
  - schema
  - _self_
  - model: null
  - data: null
  - logger: csv
  - recipe: digits_w2  # or digits, on a command line that names another engine, model or data, or asks for ONNX

trainer:  # add any other argument of Lightning's Trainer with a plus: +trainer.gradient_clip_val=1
  max_epochs: 1
  max_steps: -1
  accelerator: auto
  devices: 1
  strategy: auto
  precision: 32-true
  deterministic: warn
  limit_train_batches: null
  limit_test_batches: null
  log_every_n_steps: 10
  enable_progress_bar: true
  enable_model_summary: false

hydra:
  output_subdir: null  # qat-train writes .hydra itself, once the folder is free
  job:
    name: qat-train
  job_logging:
    root:
      level: WARNING  # at INFO, Hugging Face's client lists each of its requests
  callbacks:
    summary:
      _target_: qat_plugin.experiments.sweep.Summary
  help:
    template: |
      qat-train [recipe=NAME] [scheme=NAME] [engine=NAME] [seed=N] [KEY=VALUE ...]
      Trains a float model, fine-tunes it with quantization, and compares it with the integer one.

        qat-train engine=executorch export=true     also write that engine's file, and run it
        qat-train -m scheme=w8a8,w4a4 seed=0,1,2    a sweep
        qat-train --config-dir DIR recipe=NAME      your own DIR/recipes/NAME.yaml
        qat-train repeat=FOLDER                     a run again, into a new folder
        qat-train resume=FOLDER                     the rest of an interrupted run
        qat-train --hydra-help                      Hydra's own flags

      == Choices ==
      $APP_CONFIG_GROUPS
      ${qat_choices:}

      == Config ==
      $CONFIG
