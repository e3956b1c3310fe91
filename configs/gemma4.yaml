# 128 initial, 3,584 retrieved and 4,096 local tokens.
# Only the layers with full attention retrieve. The others keep their sliding window.
model:
  type: inf-llm-plus
  path: google/gemma-4-E4B-it
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 56
  exc_block_size: 256
chunk_size: 2048
