# For four 80 GB cards, under `torchrun --nproc-per-node 4`: see docs/loading.md.
# Each rank holds two of the eight KV heads, which is 80 KiB a token of host memory.
model:
  type: inf-llm-plus
  path: meta-llama/Meta-Llama-3-70B-Instruct
  tensor_parallel: 4
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 56
  max_cached_block: 56
  exc_block_size: 256
chunk_size: 2048
