"""Answer a list of prompts, one to a file, with a model that is split over four cards. They may be of any length.

torchrun --nproc-per-node 4 examples/several_devices.py first.txt second.txt

For a config with `device_map: auto` in place of `tensor_parallel`, start it with plain `python`.
"""

import argparse

import torch.distributed as dist

from infllm_plus import load_model
from infllm_plus.files import read_text

CONFIG = "llama3-70b-tp4"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+")
parser.add_argument("--config", default=CONFIG)
arguments = parser.parse_args()
chats = [[{"role": "user", "content": read_text(file)}] for file in arguments.files]

model, tokenizer = load_model(arguments.config)
tokenizer.padding_side = "left"
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

# Every rank makes the same call, and gets the same tokens.
output = model.generate(**inputs.to(model.device), max_new_tokens=64, pad_token_id=tokenizer.pad_token_id)
answers = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

if not dist.is_initialized() or dist.get_rank() == 0:
    for file, answer in zip(arguments.files, answers, strict=True):
        print(f"{file}: {answer}")
if dist.is_initialized():
    dist.destroy_process_group()
