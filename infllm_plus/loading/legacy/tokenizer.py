"""Build the tokenizer of a remote-code family from its vocabulary file and its settings."""

from typing import Any

from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from infllm_plus.loading.legacy.vocabularies import from_sentencepiece, from_tiktoken_ranks

_SENTENCEPIECE_ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_GLM4_ROLES = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
_GLM4_PREFIX = ["[gMASK]", "<sop>"]
# They follow the ranked tokens, in this order.
_GLM4_MARKERS = (
    *("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"),
    *("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"),
)


def has_legacy_tokenizer(name: str) -> bool:
    """`name` is a tokenizer class or a model type."""
    family = name.lower().removesuffix("fast").removesuffix("tokenizer")
    return family in ("internlm", "internlm2", "baichuan", "chatglm", "chatglm4")


def build_tokenizer(
    name: str, vocabulary: bytes, settings: dict[str, Any], generation: dict[str, Any]
) -> PreTrainedTokenizerFast:
    """`settings` and `generation` hold tokenizer_config.json and generation_config.json. Raises ValueError."""
    added = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    if name.lower().startswith("chatglm"):
        backend = from_tiktoken_ranks(vocabulary)
        added = added or dict(enumerate(_GLM4_MARKERS, start=backend.get_vocab_size()))
        roles, prefix = _roles(settings, _GLM4_ROLES), _GLM4_PREFIX
    else:
        backend = from_sentencepiece(vocabulary, {index: _text(token) for index, token in added.items()})
        roles = _roles(settings, _SENTENCEPIECE_ROLES)
        prefix = [roles["bos_token"]] if settings.get("add_bos_token", True) else []

    for index, token in sorted(added.items()):
        special = not isinstance(token, dict) or token.get("special", True)
        backend.add_tokens([AddedToken(_text(token), normalized=False, special=special)])
        if backend.token_to_id(_text(token)) != index:
            raise ValueError(f"tokenizer_config.json gives {_text(token)!r} the id {index}, which does not fit it")
    suffix = [roles["eos_token"]] if settings.get("add_eos_token") else []
    _surround_text(backend, prefix, suffix)
    return PreTrainedTokenizerFast(
        chat_template=settings.get("chat_template") or _baichuan_chat_template(backend, generation),
        tokenizer_object=backend,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    )


def _text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _roles(settings: dict[str, Any], defaults: dict[str, str]) -> dict[str, str]:
    return defaults | {role: _text(settings[role]) for role in (*defaults, "pad_token") if settings.get(role)}


def _surround_text(backend: Tokenizer, prefix: list[str], suffix: list[str]) -> None:
    ids = {token: backend.token_to_id(token) for token in (*prefix, *suffix)}
    if None in ids.values():
        raise ValueError(f"it lacks one of the tokens {list(ids)}")
    single = [*prefix, "$A", *suffix]
    backend.post_processor = processors.TemplateProcessing(single, [*single, "$B:1"], list(ids.items()))


def _baichuan_chat_template(backend: Tokenizer, generation: dict[str, Any]) -> str | None:
    """Baichuan's chat models have no template. Their generation config names a reserved token for each speaker.

    This one follows Baichuan2, and so puts no end token after earlier answers.
    """
    if "user_token_id" not in generation or "assistant_token_id" not in generation:
        return None
    user, assistant = (backend.id_to_token(generation[key]) for key in ("user_token_id", "assistant_token_id"))
    if user is None or assistant is None:
        raise ValueError("it lacks the user and assistant tokens that generation_config.json names")
    backend.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in (user, assistant)])
    marks = {"system": "", "user": user, "assistant": assistant}
    return (
        f"{{% set marks = {marks!r} %}}"
        "{% for message in messages %}{{ marks[message.role] + message.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ marks.assistant }}{% endif %}"
    )
