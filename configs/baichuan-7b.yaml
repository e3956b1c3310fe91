# For a 32 GB V100, which has no bfloat16. On a 16 GB one, add `quantization: 4bit`.
# The sizes fit the 4,096 tokens that Baichuan-7B was trained on. Each token's keys and values take 512 KiB.
model:
  type: inf-llm-plus
  path: baichuan-inc/Baichuan-7B
  dtype: float16
  n_init: 64
  n_local: 2048
  block_size: 32
  topk: 56
  max_cached_block: 56
  exc_block_size: 128
chunk_size: 1024
