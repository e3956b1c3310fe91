"""Sample in float16, on a card without bfloat16 such as a T4 or a V100. `--config baichuan-7b` is another model.

MPT-7B is no longer on the Hugging Face Hub, so the default config reads your copy of it from ./models/mpt-7b.

python examples/float16_sampling.py "Hello, my name is" "The capital of France is"
"""

import argparse
import sys

import torch

from infllm_plus import NotFiniteError, load_model

CONFIG = "mpt-7b"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="+")
parser.add_argument("--config", default=CONFIG)
arguments = parser.parse_args()

model, tokenizer = load_model(arguments.config, dtype="float16")
torch.manual_seed(0)
for prompt in arguments.prompts:
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    try:
        output = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=True, temperature=0.8, top_p=0.95
        )
    except NotFiniteError as error:  # Attention stays finite. If another part overflows, this names its layer.
        sys.exit(str(error))
    print(tokenizer.decode(output[0], skip_special_tokens=True))
