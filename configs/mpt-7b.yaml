# For a 16 GB card with no bfloat16, such as a T4. The sizes fit the 2,048 tokens that MPT-7B was trained on.
# Each token's keys and values take 512 KiB.
model:
  type: inf-llm-plus
  path: mosaicml/mpt-7b
  dtype: float16
  n_init: 32
  n_local: 1024
  block_size: 32
  topk: 24
  max_cached_block: 24
  exc_block_size: 128
chunk_size: 512
