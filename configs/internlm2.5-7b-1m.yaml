# A million tokens on one 80 GB card. Each token's keys and values take 128 KiB, so they need 128 GiB of host memory.
# Memory is taken as tokens arrive: a short prompt uses little.
model:
  type: inf-llm-plus
  path: internlm/internlm2_5-7b-chat-1m
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 64
  exc_block_size: 256
chunk_size: 2048
