"""Chat templates, and tokenizing that never lets a user's text become a control token."""

from typing import Any

from infllm_plus.errors import ConfigError, UnsupportedModelError
from infllm_plus.hf.conv_types import CONV_TYPES, ConvType

_PLACEHOLDER = "INFLLM-PLUS-MESSAGE"


def chat_frame(tokenizer: Any, conv_type: str | None = None) -> tuple[str, str] | None:
    """The text before and after one user message, or None for a model without a chat template.

    The first part holds any BOS token, so tokenize both with `add_special_tokens=False`.
    """
    if conv_type is not None:
        template = _named_template(tokenizer, conv_type)
        return tokenizer.decode(leading_ids(tokenizer)) + template.before, template.after
    if not tokenizer.chat_template:
        return None
    parts = _render(tokenizer, _PLACEHOLDER).split(_PLACEHOLDER)
    if len(parts) != 2:
        raise UnsupportedModelError(
            f"The tokenizer's chat template does not show the message once. Set conv_type to one of {list(CONV_TYPES)}."
        )
    return parts[0], parts[1]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The ids of `text` alone. A string such as `<|im_end|>` in it stays ordinary text."""
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def encode_chat(tokenizer: Any, message: str, conv_type: str | None = None) -> list[int]:
    """One user message, ready for the reply. A model without a chat template gets it as plain text."""
    frame = chat_frame(tokenizer, conv_type)
    if frame is None:
        return leading_ids(tokenizer) + encode_text(tokenizer, message)
    before, after = frame
    if any(token.special and token.content in message for token in tokenizer.added_tokens_decoder.values()):
        return _encode_markup(tokenizer, before) + encode_text(tokenizer, message) + _encode_markup(tokenizer, after)
    # In one piece, as in training: tokens may merge across the seams, and a template may trim the message.
    return _encode_markup(tokenizer, before + message + after if conv_type else _render(tokenizer, message))


def leading_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before plain text: usually BOS, or nothing."""
    bare, marked = encode_text(tokenizer, "x"), tokenizer.encode("x")
    return marked[: marked.index(bare[0])]


def stop_ids(model: Any, tokenizer: Any, conv_type: str | None = None) -> list[int]:
    """Every token that ends a reply."""
    declared = model.generation_config.eos_token_id
    ids = [*(declared if isinstance(declared, list) else [declared]), tokenizer.eos_token_id]
    if conv_type is not None and (end_of_turn := _named_template(tokenizer, conv_type).end_of_turn):
        ids += _encode_markup(tokenizer, end_of_turn)[-1:]
    return sorted({token for token in ids if token is not None})


def _named_template(tokenizer: Any, conv_type: str) -> ConvType:
    if conv_type not in CONV_TYPES:
        raise ConfigError(f"conv_type {conv_type!r} is unknown. Choose one of {list(CONV_TYPES)}.")
    template = CONV_TYPES[conv_type]
    if template.end_of_turn and template.end_of_turn not in tokenizer.get_added_vocab():
        raise ConfigError(
            f"conv_type {conv_type} needs the token {template.end_of_turn}, which this tokenizer lacks. "
            "Remove conv_type to use the tokenizer's own chat template."
        )
    return template


def _render(tokenizer: Any, message: str) -> str:
    turn = [{"role": "user", "content": message}]
    return tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)


def _encode_markup(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
