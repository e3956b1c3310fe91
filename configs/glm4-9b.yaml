# For one 24 GB card, of which the weights take 17.6 GiB. For a smaller card, add `quantization: 4bit`.
# Each token's keys and values take 40 KiB, so 131,072 tokens need 5 GiB of host memory.
model:
  type: inf-llm-plus
  path: THUDM/glm-4-9b-chat
  n_init: 128
  n_local: 4096
  block_size: 64
  topk: 56
  exc_block_size: 256
chunk_size: 1024
