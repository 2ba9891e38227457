# The two stages on parts that fit a laptop. Point `data` at your own conversations.
encoder: google/siglip2-base-patch16-224
language_model: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/small/{variant}
max_length: 512
stages:
  - name: align
    data: captions.json
    batch_size: 8
    device_batch_size: 4
    learning_rates: {connector: 1e-3}
  - name: tune
    data: conversations.json
    batch_size: 8
    device_batch_size: 4
    learning_rates: {encoder: 2e-6, connector: 1e-5, language_model: 1e-5}
trainer:
  save_steps: 100
