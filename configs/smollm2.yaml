# The set-up for a CPU: 64 initial, 1,024 retrieved and 1,024 local tokens.
model:
  type: inf-llm-plus
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  n_init: 64
  n_local: 1024
  block_size: 32
  topk: 32
  exc_block_size: 128
chunk_size: 512
