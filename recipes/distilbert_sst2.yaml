# DistilBERT, already fine-tuned on SST-2, to int8: data.root=FOLDER
defaults:
  - override /model: text_classifier
  - override /data: sst2

model:
  name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  lr: 1e-5
scheme: w8a8-dynamic
trainer: {max_steps: 20}
