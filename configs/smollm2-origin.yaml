# Baseline: full attention. Memory grows with the text, and the model was trained on 8,192 tokens only.
model:
  type: origin
  path: HuggingFaceTB/SmolLM2-135M-Instruct
chunk_size: 512
