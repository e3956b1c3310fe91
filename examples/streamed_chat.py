"""A streamed chat of any length on a 24 GB card. Each line of input is a turn, and Ctrl-D ends it.

python examples/streamed_chat.py --device-memory 0.9

A share too small for the weights, such as 0.3, is refused before they load, with what would fit.
"""

import argparse
import sys

from infllm_plus import Chat, MemoryBudgetError, load_model

CONFIG = "glm4-9b"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", default=CONFIG)
parser.add_argument("--device-memory", default="0.9", help="a share of the card, or a size such as 20GiB")
arguments = parser.parse_args()

try:
    chat = Chat(*load_model(arguments.config, device_memory=arguments.device_memory))
except MemoryBudgetError as error:
    sys.exit(str(error))

print("Type a message.", file=sys.stderr)
for line in sys.stdin:
    if line.strip():
        chat.send(line.strip(), stream=lambda text: print(text, end="", flush=True))
        print()
