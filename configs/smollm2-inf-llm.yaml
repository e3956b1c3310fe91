# Baseline: InfLLM (Xiao et al. 2024), with the sizes of smollm2.yaml.
model:
  type: inf-llm
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  n_init: 64
  n_local: 1024
  block_size: 32
  topk: 32
  repr_topk: 4
  exc_block_size: 128
chunk_size: 512
