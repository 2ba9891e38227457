# What `vlm-lens small-study` trains. It writes the parts and the pictures, and fills in their paths.
encoder: parts/encoder
language_model: parts/language_model
feature_layer: -1
out: "{variant}"
in_memory: true
stages:
  - name: align
    data: data/train.json
    steps: 20
    batch_size: 16
    learning_rates: {connector: 2e-3}
  - name: tune
    data: data/train.json
    steps: 300
    batch_size: 16
    # One high rate, since no part is pretrained.
    learning_rates: {encoder: 2e-3, connector: 2e-3, language_model: 2e-3}
trainer:
  adam_beta2: 0.95
  logging_steps: 20
  save_steps: 150
  disable_tqdm: true
