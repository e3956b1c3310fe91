# Keeps only ids and an index. Each question reads 64 initial, 256 selected and 128 local tokens again.
# This model answers as well from 256 as from 512, and sooner. Raise topk for questions that need several passages.
model:
  type: reread
  path: HuggingFaceTB/SmolLM2-360M-Instruct
  n_init: 64
  n_local: 128
  block_size: 32
  topk: 8
  exc_block_size: 128
