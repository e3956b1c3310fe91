"""The values of `type`. A new attention type is one file in infllm_plus/methods, and one line here."""

from typing import NamedTuple


class AttentionType(NamedTuple):
    method: str  # Its subclass of `Method`, by name, so that settings load without torch.
    selects_blocks: bool = False  # If not, topk is 0, and the window takes the whole span.
    has_span: bool = True  # Only full attention sees any number of tokens.
    rereads: bool = False  # The model reads the span anew for each question, so the default span is shorter.


TYPES = {
    "inf-llm-plus": AttentionType("infllm_plus.methods.inf_llm_plus:InfLLMPlus", selects_blocks=True),
    "inf-llm": AttentionType("infllm_plus.methods.inf_llm:InfLLM", selects_blocks=True),
    "stream-llm": AttentionType("infllm_plus.methods.streaming:StreamLLM"),
    "infinite-lm": AttentionType("infllm_plus.methods.streaming:InfiniteLM"),
    "origin": AttentionType("infllm_plus.methods.origin:Origin", has_span=False),
    "reread": AttentionType("infllm_plus.methods.reread:Reread", selects_blocks=True, rereads=True),
}
