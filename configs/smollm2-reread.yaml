# Keeps only ids and an index. Each question reads 64 initial, 512 selected and 128 local tokens again.
model:
  type: reread
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  n_init: 64
  n_local: 128
  block_size: 32
  topk: 16
  exc_block_size: 128
