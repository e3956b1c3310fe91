"""The chat templates that `conv_type` names."""

from typing import NamedTuple


class ConvType(NamedTuple):
    before: str  # The first message.
    after: str  # Every message.
    opening: str  # In place of `before`, if there is a system prompt.
    between: str  # From a reply to the next message.
    end_of_turn: str | None = None


_LLAMA_3_USER = "<|start_header_id|>user<|end_header_id|>\n\n"
_QWEN_USER = "<|im_end|>\n<|im_start|>user\n"
CONV_TYPES = {
    "mistral-inst": ConvType("[INST] ", " [/INST]", "[INST] {system}\n\n", " {reply}{eos}[INST] "),
    "vicuna": ConvType(
        "A chat between a curious user and an artificial intelligence assistant. "
        "The assistant gives helpful, detailed, and polite answers to the user's questions. USER: ",
        " ASSISTANT:",
        "{system} USER: ",
        " {reply}{eos}USER: ",
    ),
    "qwen": ConvType(
        "<|im_start|>system\nYou are a helpful assistant." + _QWEN_USER,
        "<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\n{system}" + _QWEN_USER,
        "{reply}" + _QWEN_USER,
        "<|im_end|>",
    ),
    "minicpm": ConvType("<用户>", "<AI>", "{system}<用户>", "{reply}<用户>"),
    "llama-3-inst": ConvType(
        _LLAMA_3_USER,
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|start_header_id|>system<|end_header_id|>\n\n{system}<|eot_id|>" + _LLAMA_3_USER,
        "{reply}<|eot_id|>" + _LLAMA_3_USER,
        "<|eot_id|>",
    ),
}
