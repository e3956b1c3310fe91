"""`origin`: the model's own full attention, read in chunks, as a baseline.

Each layer keeps every token's key and value, [KV heads, tokens, head_dim], so its memory grows with the text.
"""

from infllm_plus.methods.dense import DenseLayer
from infllm_plus.methods.method import Method


class Origin(Method):
    make_layer = DenseLayer
    is_bounded = False
    has_one_span = True
    stored_settings = ()
