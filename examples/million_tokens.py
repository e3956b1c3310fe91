"""Load a model for a million tokens on one card, and ask it about a file. Memory is taken only as tokens arrive.

python examples/million_tokens.py book.txt "Who is the captain?"
"""

import argparse

from infllm_plus import Document, load_model, plan_memory
from infllm_plus.files import read_text

CONFIG = "internlm2.5-7b-1m"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("question")
parser.add_argument("--config", default=CONFIG)
arguments = parser.parse_args()
text = read_text(arguments.file)

# This reads no weight. If a million tokens do not fit this machine, it says how many do, and what to change.
print(plan_memory(cfg=arguments.config, tokens="1M"))

model, tokenizer = load_model(arguments.config)
document = Document.read(model, tokenizer, text)
print(document.stats())
print(document.ask(arguments.question).text)
