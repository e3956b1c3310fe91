# MosaicML's MPT models are no longer on the Hugging Face Hub. Put your copy of MPT-7B at `path`, or change `path`.
# For one sequence on a 16 GB card with no bfloat16, such as a T4. The weights take 12.4 of its 14.6 GiB, and each
# token's keys and values 512 KiB, so the span is only about half of the 2,048 tokens that MPT-7B was trained on.
# A Document holds a second span, and on that card needs `quantization: 8bit`.
model:
  type: inf-llm-plus
  path: ./models/mpt-7b
  dtype: float16
  n_init: 32
  n_local: 512
  block_size: 32
  topk: 12
  max_cached_block: 12
  exc_block_size: 128
chunk_size: 512
