# 128 initial, 3,584 retrieved and 4,096 local tokens.
# Every second layer retrieves. The others keep their sliding window.
model:
  type: inf-llm-plus
  path: openai/gpt-oss-20b
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 56
  exc_block_size: 256
chunk_size: 2048
