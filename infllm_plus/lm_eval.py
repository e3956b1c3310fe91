"""A patched model for lm-evaluation-harness: no prompt is cut, and likelihoods are causal. See docs/suites.md."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from infllm_plus import __version__
from infllm_plus.config import ConfigSource
from infllm_plus.config.versions import source_commit
from infllm_plus.engine.patch import patch_of
from infllm_plus.errors import ConfigError, InputError, MissingDependencyError
from infllm_plus.hf.cache import MemoryCache
from infllm_plus.hf.loss import POSITIONS_AT_ONCE
from infllm_plus.loading import load_model
from infllm_plus.loading.revision import revision_of
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.text.reply_formats import reply_format

try:
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
except ImportError as error:
    raise MissingDependencyError(
        f"lm-evaluation-harness is needed ({error}): pip install 'lm-eval>=0.4.13,<0.5'"
    ) from None

__all__ = ["PatchedLM"]

MODEL_NAME = "infllm-plus"
AS_CONFIGURED = "as-configured"  # A device that leaves `device_map` alone.
_ANY_LENGTH = 2**31 - 1
_HARNESS_OPTIONS = ("add_bos_token", "prefix_token_id", "chat_template_args", "enable_thinking", "think_end_token")

_Request = tuple[tuple[str, str] | None, list[int], list[int]]  # The two texts, if any, then the tokens of each.
_Score = tuple[float, bool]  # A log-probability, and whether greedy decoding gives those tokens.


@register_model(MODEL_NAME)
class PatchedLM(HFLM):
    """Give a patched model and its tokenizer. Or give `config`, names or settings, and it calls `load_model`.

    It also takes `HFLM`'s options for prompts, which `_HARNESS_OPTIONS` lists. `batch_size` is for generation only.
    Likelihoods run one at a time, and those with the same context read it once. A rolling one selects every
    `renew_every` tokens, and under inf-llm at every token.
    """

    def __init__(
        self,
        pretrained: Any = None,
        tokenizer: Any = None,
        *,
        config: ConfigSource = None,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,  # The harness passes it, for batch_size=auto.
        device: str | None = None,
        **settings: Any,
    ) -> None:
        if not str(batch_size).isdecimal() or not int(batch_size):
            raise ConfigError(f"batch_size is {batch_size!r}. Give a number from 1: no longest prompt exists to try.")
        if "max_length" in settings:
            raise ConfigError("max_length would cut prompts. Leave it out; set max_len to have longer ones refused.")
        options = {name: settings.pop(name) for name in _HARNESS_OPTIONS if name in settings}
        if device not in (None, AS_CONFIGURED):
            settings["device_map"] = device
        if not isinstance(pretrained, torch.nn.Module):
            paths = {"path": pretrained, "tokenizer_path": tokenizer}
            pretrained, tokenizer = load_model(config, **{key: name for key, name in paths.items() if name} | settings)
        elif config is not None or settings or tokenizer is None:
            raise ConfigError("With a loaded model, pass its tokenizer and no settings. Give those to patch_model.")
        if (patch := patch_of(pretrained)) and patch.config.chat_template_kwargs:
            options["chat_template_args"] = patch.config.chat_template_kwargs | options.get("chat_template_args", {})
        super().__init__(
            pretrained, backend="causal", tokenizer=tokenizer, max_length=_ANY_LENGTH, batch_size=batch_size, **options
        )
        self._patch()
        self._has_checked_reasoning = False

    def get_model_info(self) -> dict[str, Any]:
        """What the harness stores beside the results."""
        patch = self._patch()
        return {
            "model_num_parameters": self.model.num_parameters(),
            "model_dtype": str(self.model.dtype),
            "model_revision": revision_of(self.model),
            "infllm_plus": {
                "version": __version__,
                "commit": source_commit(),
                "config": dict(vars(patch.config)),
                "sizes": asdict(patch.sizes),
            },
        }

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """The harness scores all that a model writes, within the task's own limit of tokens."""
        prompt = super().apply_chat_template(chat_history, add_generation_prompt)
        if add_generation_prompt and self.think_end_token is None and not self._has_checked_reasoning:
            self._has_checked_reasoning = True
            if reply_format(self.tokenizer, prompt, has_tools=False).may_reason:
                warnings.warn(
                    "If this model reasons, the harness will score that as its answer. Add enable_thinking=False to "
                    "--model_args. Or name think_end_token there, such as </think>, and raise max_gen_toks.",
                    stacklevel=2,
                )
        return prompt

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        self._check_length(max_length)
        return super()._model_generate(context, max_length, stop, **options)

    def _loglikelihood_tokens(self, requests: Sequence[_Request], disable_tqdm: bool = False, **_: Any) -> list[_Score]:
        """The harness sends rolling likelihoods here too, each whole, since no text exceeds `max_length`."""
        by_context: dict[tuple[int, ...], list[int]] = {}
        for number, (texts, context, continuation) in enumerate(requests):
            if not (context and continuation):
                part = "continuation" if context else "context"
                raise InputError(f"A request's {part} has no token of its own: {str(texts)[-200:]}. Correct the task.")
            self._check_length(len(context) + len(continuation))
            # A lone token would count as decoding, and the selection would never be renewed. Two are too few to select.
            by_context.setdefault(tuple(context if len(context) > 1 else context + continuation[:1]), []).append(number)

        scores = {}
        for prompt, numbers in tqdm(by_context.items(), "Scoring", disable=disable_tqdm, leave=False):
            cache = MemoryCache(self.model)
            ending = self._logits(prompt, cache, logits_to_keep=2)
            for number in numbers:
                texts, context, continuation = requests[number]
                first = ending[-1:] if len(context) > 1 else ending[: len(continuation)]
                scores[number] = _score(self._decode(first, continuation, cache.fork()), continuation)
                if texts is not None:
                    self.cache_hook.add_partial("loglikelihood", texts, scores[number])
        return [scores[number] for number in range(len(requests))]

    def _decode(self, first: Tensor, tokens: list[int], cache: MemoryCache) -> Iterator[Tensor]:
        """The logits that predict `tokens`, a few at a time. Reading the prompt gave the `first` of them."""
        yield first
        inputs = tokens[len(first) - 1 : -1]
        for start in range(0, len(inputs), POSITIONS_AT_ONCE):
            yield self._logits(inputs[start : start + POSITIONS_AT_ONCE], cache, score_from=0)

    @torch.no_grad()
    def _logits(self, tokens: Sequence[int], cache: MemoryCache, **options: int) -> Tensor:
        return self.model(torch.tensor([tokens], device=self.device), **{CACHE_ARGUMENT: cache}, **options).logits[0]

    def _check_length(self, tokens: int) -> None:
        if tokens > (self._patch().config.max_len or tokens):
            raise InputError(
                f"A request takes {tokens:,} tokens, and max_len is {self._patch().config.max_len:,}. "
                "Nothing is truncated here: raise max_len, or unset it."
            )

    def _patch(self) -> Any:
        if (patch := patch_of(self.model)) is None:
            raise InputError("The model is not patched. Call patch_model(model), or use the harness's own HFLM.")
        return patch


def _score(pieces: Iterator[Tensor], tokens: list[int]) -> _Score:
    total, is_greedy, done = 0.0, True, 0
    for logits in pieces:
        wanted = torch.tensor(tokens[done : done + len(logits)], device=logits.device)
        total -= float(torch.nn.functional.cross_entropy(logits.float(), wanted, reduction="sum"))
        is_greedy &= torch.equal(logits.argmax(-1), wanted)
        done += len(logits)
    return total, is_greedy
