"""Choosing a reply's next token, with the logits processors and stopping criteria that `generate()` would use."""

from collections import Counter
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StopStringCriteria

from infllm_plus.generation.constraint import Constraint, Grammar
from infllm_plus.generation.ids import Ids, as_tensor
from infllm_plus.text.tokens import int_array

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
# These look at the whole prompt. The other processors need its last few tokens, or the set of its tokens.
_READ_THE_PROMPT = (*_CALLBACKS, "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length")
_LAST_TOKENS = 1024
# These choose a decoding method that only generate() has. Each stands with the value that switches it off.
OTHER_METHODS = {"num_beams": 1, "guidance_scale": 1, "prompt_lookup_num_tokens": None, "penalty_alpha": None}
OTHER_METHODS |= {"dola_layers": None, "token_healing": False, "assistant_early_exit": None}
_LOOP_OPTIONS = {*vars(GenerationConfig()), *_CALLBACKS, "generation_config", "tokenizer"}


@dataclass(frozen=True)
class Sampling:
    """`options` are keywords of `generate()`. The rest is OpenAI's, and counts only the reply's own tokens.

    With no `seed`, a sample comes from torch's global generator.
    """

    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    grammar: Grammar | None = None

    def option(self, model: Any, name: str) -> Any:
        """The value in force: a keyword's, then that of a given config, then the checkpoint's."""
        configs = (self.options.get("generation_config"), model.generation_config)
        values = (getattr(config, name, None) for config in configs)
        return self.options.get(name, next((value for value in values if value is not None), None))

    def keywords(self, **more: Any) -> dict[str, Any]:
        """transformers deprecates settings beside a `generation_config`, so they go into a copy of it."""
        options = {**self.options, **more}
        if (config := deepcopy(options.get("generation_config"))) is None:
            return options
        return config.update(**options) | {"generation_config": config}

    def needs_generate(self, model: Any) -> bool:
        """Whether it asks for more than one token after another: beams, an assistant, or a keyword for the model."""
        adapter = getattr(model, "active_peft_config", None)  # These two kinds do their work inside generate().
        return (
            any(self.option(model, name) not in (None, off) for name, off in OTHER_METHODS.items())
            or any(name not in _LOOP_OPTIONS and value is not None for name, value in self.options.items())
            or any(getattr(adapter, name, None) for name in ("is_prompt_learning", "alora_invocation_tokens"))
        )

    def can_share_a_batch(self, model: Any) -> bool:
        """Whether a reply is the same among others as alone, with no random numbers, clock or callback in common."""
        shares_state = any(self.option(model, name) for name in (*_CALLBACKS, "max_time"))
        return not (
            shares_state or self.needs_generate(model) or (self.option(model, "do_sample") and self.seed is None)
        )

    def reads_the_prompt(self, model: Any) -> bool:
        return any(self.option(model, name) for name in _READ_THE_PROMPT)


class Sampler:
    """For the reply number `number` to the prompt `ids`."""

    def __init__(self, model: Any, sampling: Sampling, ids: Ids, number: int, device: torch.device) -> None:
        self._sampling, self._counts = sampling, Counter[int]()
        self._ids = _history(model, sampling, ids)[None].to(device)
        processors = LogitsProcessorList(sampling.options.get("logits_processor") or [])
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.logit_bias:
            processors.append(_Penalties(sampling, self._counts))
        self.constraint = sampling.grammar and Constraint(sampling.grammar)
        processors += [self.constraint] if self.constraint else []
        # generate() checks and merges the options as usual, and hands a custom loop what it has built from them.
        self._processors, self._criteria, self._samples = model.generate(
            self._ids,
            attention_mask=torch.ones_like(self._ids),
            custom_generate=_parts_of_the_loop,
            **sampling.keywords(logits_processor=processors, stop_strings=None, max_length=None),
        )
        if stops := sampling.option(model, "stop_strings"):  # A custom loop is not given the tokenizer for these.
            self._criteria.append(StopStringCriteria(sampling.options["tokenizer"], stops))
        seed = sampling.seed if self._samples else None
        self._generator = None if seed is None else torch.Generator(device).manual_seed((seed + number) % 2**64)

    def choose(self, logits: Tensor) -> tuple[int, bool]:
        """The token for float32 `logits` [vocabulary], and whether a stopping criterion ends the reply with it."""
        scores = self._processors(self._ids, logits[None].clone())
        if self._samples:
            chosen = torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        self._ids = torch.cat([self._ids, chosen], 1)
        self._counts[token := int(chosen)] += 1
        if self.constraint:
            self.constraint.accept(token)
        return token, bool(self._criteria(self._ids, None)) or bool(self.constraint and self.constraint.is_complete)


class _Penalties:
    """score += bias - presence * [count > 0] - frequency * count, where `counts` are those of the reply so far."""

    def __init__(self, sampling: Sampling, counts: Counter[int]) -> None:
        self._sampling, self._counts = sampling, counts

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        own, changes = self._sampling, dict(self._sampling.logit_bias)
        for token, count in self._counts.items():
            changes[token] = changes.get(token, 0) - own.presence_penalty - own.frequency_penalty * count
        tokens = torch.tensor([*changes], dtype=torch.long, device=scores.device)
        return scores.index_add(1, tokens, scores.new_tensor([[*changes.values()]]))


def _history(model: Any, sampling: Sampling, ids: Ids) -> Tensor:
    """The fewest ids for which the processors give what they would give for the whole prompt."""
    if len(ids) <= _LAST_TOKENS or sampling.reads_the_prompt(model):
        return as_tensor(ids[:])
    is_penalised = sampling.option(model, "repetition_penalty") not in (None, 1)
    is_penalised |= sampling.option(model, "encoder_repetition_penalty") not in (None, 1)
    distinct: Any = np.flatnonzero(np.bincount(ids[:])) if is_penalised else []
    return as_tensor(int_array(distinct) + ids[-_LAST_TOKENS:])


def _parts_of_the_loop(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any
) -> tuple[Any, Any, bool]:
    return logits_processor, stopping_criteria, bool(generation_config.do_sample)
