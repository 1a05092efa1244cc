# Two processes, each with half of every batch.
defaults: [digits, _self_]

data: {batch_size: 32}
trainer: {accelerator: cpu, devices: 2, strategy: ddp}
