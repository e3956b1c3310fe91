"""Choosing one reply's next token, with transformers' logits processors in the order of `generate()`."""

import secrets
from array import array
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor

from infllm_plus.document.generation import as_tensor
from infllm_plus.server.bodies import Body

_LEAST_TEMPERATURE = 1e-5  # Dividing by less could overflow, and would choose the likeliest token anyway.


class Sampler:
    """`defaults` is the checkpoint's generation config. `number` tells the replies of one request apart."""

    def __init__(self, body: Body, defaults: Any, prompt: array, number: int, device: torch.device) -> None:
        def option(name: str) -> Any:
            return getattr(defaults, name) if getattr(body, name) is None else getattr(body, name)

        self._by_history = _history_processors(defaults, option("repetition_penalty"), device)
        self._ids = (as_tensor(prompt) if self._by_history else as_tensor(prompt[-1:]))[None].to(device)
        self._body, self._counts = body, Counter[int]()
        self._others = transformers.LogitsProcessorList()
        if body.logit_bias:
            biases = {(int(token),): float(bias) for token, bias in body.logit_bias.items()}
            self._others.append(transformers.SequenceBiasLogitsProcessor(biases))

        self._generator, temperature = None, 1.0 if option("temperature") is None else float(option("temperature"))
        if temperature >= _LEAST_TEMPERATURE:
            seed = secrets.randbits(64) if body.seed is None else (body.seed + number) % 2**64
            self._generator = torch.Generator(device).manual_seed(seed)
            self._others += _warpers(temperature, option("top_k"), option("top_p"), option("min_p"))

    def choose(self, logits: Tensor) -> int:
        """`logits` are [vocabulary], in float32."""
        scores = self._others(self._ids, self._penalised(self._by_history(self._ids, logits[None])))
        if self._generator is None:
            chosen = scores.argmax(-1, keepdim=True)
        else:
            chosen = torch.multinomial(scores.softmax(-1), 1, generator=self._generator)
        if self._by_history:
            self._ids = torch.cat([self._ids, chosen], 1)
        self._counts[token := int(chosen)] += 1
        return token

    def _penalised(self, scores: Tensor) -> Tensor:
        """OpenAI's two penalties, which transformers lacks. They count only the reply's own tokens."""
        presence, frequency = self._body.presence_penalty, self._body.frequency_penalty
        if not self._counts or not (presence or frequency):
            return scores
        tokens, counts = torch.tensor([[*self._counts], [*self._counts.values()]], device=scores.device)
        return scores.index_add(1, tokens, (presence + frequency * counts.float())[None], alpha=-1)


def _history_processors(defaults: Any, repetition_penalty: float | None, device: torch.device) -> Any:
    """Those that a checkpoint may set, and that `generate()` applies to a greedy reply too."""
    processors = transformers.LogitsProcessorList()
    if defaults.sequence_bias:
        processors.append(transformers.SequenceBiasLogitsProcessor(defaults.sequence_bias))
    if repetition_penalty not in (None, 1):
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty))
    if defaults.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(defaults.no_repeat_ngram_size))
    if defaults.bad_words_ids:
        processors.append(transformers.NoBadWordsLogitsProcessor(defaults.bad_words_ids, defaults.eos_token_id))
    if defaults.suppress_tokens:
        processors.append(transformers.SuppressTokensLogitsProcessor(defaults.suppress_tokens, device))
    return processors


def _warpers(temperature: float, top_k: int | None, top_p: float | None, min_p: float | None) -> list[Any]:
    warpers = [transformers.TemperatureLogitsWarper(temperature)]
    if top_k is not None and top_k > 0:
        warpers.append(transformers.TopKLogitsWarper(top_k))
    if top_p is not None and top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(top_p))
    if min_p:
        warpers.append(transformers.MinPLogitsWarper(min_p))
    return warpers
