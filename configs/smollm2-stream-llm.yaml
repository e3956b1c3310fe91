# Baseline: StreamingLLM, at the span of smollm2.yaml. The tokens that it would retrieve go to the local window.
model:
  type: stream-llm
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  n_init: 64
  n_local: 2048
  exc_block_size: 128
chunk_size: 512
