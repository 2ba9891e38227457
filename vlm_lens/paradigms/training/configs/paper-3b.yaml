# "The Hidden Evolution of Disguised Visual Context", Table 7: 3B on the LLaVA-NeXT mixture.
encoder: google/siglip2-so400m-patch14-384
language_model: Qwen/Qwen2.5-3B-Instruct
out: runs/paper-3b/{variant}
stages:
  - name: align
    data: data/LLaVA-Pretrain/blip_laion_cc_sbu_558k.json
    images: data/LLaVA-Pretrain/images
    batch_size: 256
    device_batch_size: 8
    learning_rates: {connector: 1e-3}
  - name: tune
    data: data/LLaVA-NeXT/conversations.json
    images: data/LLaVA-NeXT/images
    batch_size: 256
    device_batch_size: 4
    learning_rates: {encoder: 2e-6, connector: 1e-5, language_model: 1e-5}
trainer:
  bf16: true
  deepspeed: zero2
  gradient_checkpointing: true
  dataloader_num_workers: 4
  save_steps: 500
