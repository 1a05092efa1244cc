# SmolLM2-135M with 4-bit weights on WikiText-2: data.root=FOLDER
defaults:
  - override /model: language_model
  - override /data: wikitext2

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
scheme: w4
pretrain:
  trainer: {max_steps: 100}
trainer: {max_steps: 100, limit_test_batches: 32}
