# The set-up for a CPU: 64 initial, 1,024 retrieved and 1,024 local tokens.
model:
  type: inf-llm-plus
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  n_init: 64
  n_local: 1024
  block_size: 32
  topk: 32
  exc_block_size: 128
  best_last: true
  renew_early: true
  calibrated_layers:  # With any other model, the upper half of the layers vote.
    SmolLM2-135M-Instruct: [2, 7, 14, 18]
    SmolLM2-360M-Instruct: [3, 10, 17, 18]
chunk_size: 512
