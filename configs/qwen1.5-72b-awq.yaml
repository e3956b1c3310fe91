# For one 80 GB card. Each token's keys and values take 2.5 MiB, so 128K tokens need 320 GiB of host memory.
model:
  type: inf-llm-plus
  path: Qwen/Qwen1.5-72B-Chat-AWQ
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 32
  max_cached_block: 32
  exc_block_size: 256
chunk_size: 2048
