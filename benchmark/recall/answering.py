"""Ways to put many questions to one text. Each yields its replies as they come."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from statistics import fmean
from typing import Any

import torch

from benchmark.recall.milestones import Milestones
from benchmark.recall.reading import SharedReading, fork_point, read
from benchmark.recall.texts import Probe, Span, Text
from benchmark.replies import generate_replies, is_cut_in_reasoning
from infllm_plus.config import Sizes
from infllm_plus.document.content import Content
from infllm_plus.document.document import Document
from infllm_plus.document.reading import UNREAD_TOKENS
from infllm_plus.engine.patch import require_patch
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS, ReplyParser
from infllm_plus.text.templates import stop_ids
from infllm_plus.text.tokens import int_array

GREEDY: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Reply:
    """`selected` is the share of the question's statements that retrieval brought back, of those that it had to."""

    probe: Probe
    text: str
    selected: float | None = None
    reasoning_cut: bool = False


@dataclass(frozen=True)
class Answerer:
    model: Any
    tokenizer: Any
    conv_type: str | None
    batch_size: int
    fork_steps: int
    reasoning_tokens: int = DEFAULT_REASONING_TOKENS
    reading: SharedReading = field(default_factory=SharedReading)

    def on_forks(
        self, text: Text, probes: Sequence[Probe], keep_notes: Callable[[list], None] | None = None
    ) -> Iterator[Reply]:
        """Read the text once with the patched model, and answer in batches."""
        ids, patch = text.ids, require_patch(self.model)
        point = fork_point(self.model, len(ids), self.fork_steps)
        if keep_notes:
            self.reading.forget()
            cache = read(self.model, ids[:point], milestones := Milestones(point))
            keep_notes(milestones.notes)
        else:
            cache = self.reading.read(self.model, ids[:point], shared=point)
        for batch in self._batches(probes):
            fork = cache.fork()
            fork.batch_repeat_interleave(len(batch))
            with fork.trace() as trace:
                replies = self._generate(ids[:point], ids[point:], batch, fork)
            for row, (probe, reply) in enumerate(zip(batch, replies, strict=True)):
                records = [record for record in trace if record.row == row]
                selected = selected_share(records, text.token_spans[probe], len(ids) + len(probe.ids), patch.sizes)
                yield replace(reply, selected=selected)

    def unpatched(self, ids: list[int], probes: Sequence[Probe]) -> Iterator[Reply]:
        """One at a time: a stock cache is copied whole at every token, so a batch gains nothing on a CPU."""
        self.reading.forget()
        cache = read(self.model, ids)
        for probe in probes:
            yield from self._generate(ids, [], [probe], copy.deepcopy(cache))

    def by_document(self, text: Text, probes: Sequence[Probe], only_searches: bool = False) -> Iterator[Reply]:
        """The document is made of the same tokens that `generate()` gets, so one reading serves both.

        With `only_searches` nothing is generated, and the passages stand for the reply.
        """
        point, sizes = fork_point(self.model, len(text.ids), self.fork_steps), require_patch(self.model).sizes
        cache = self.reading.read(self.model, text.ids[:-UNREAD_TOKENS], shared=point)
        content = Content(text.body, (), int_array(text.ids), int_array(text.starts))
        document = Document(self.model, self.tokenizer, content, cache)
        for probe in probes:
            question, prefix, spans = probe.question.text, probe.question.answer_prefix, text.character_spans[probe]
            if only_searches:
                passages = document.search(question, sizes.topk * sizes.block_size)
                reply = Reply(probe, "\n".join(passage.text for passage in passages))
            else:
                limits = {"max_reasoning_tokens": self.reasoning_tokens, **GREEDY}
                answer = document.ask(question, probe.max_new_tokens, prefix, **limits)
                passages = answer.passages
                reply = Reply(probe, answer.text.removeprefix(prefix), None, is_cut_in_reasoning(answer))
            found = [(passage.start, passage.end) for passage in passages]
            yield replace(reply, selected=covered_share(spans, found) if spans else None)

    def _batches(self, probes: Sequence[Probe]) -> Iterator[list[Probe]]:
        for _, group in groupby(probes, key=lambda probe: probe.max_new_tokens):
            alike = list(group)
            for start in range(0, len(alike), self.batch_size):
                yield alike[start : start + self.batch_size]

    def _generate(self, cached: list[int], rest: list[int], batch: list[Probe], cache: Any) -> list[Reply]:
        stops = stop_ids(self.model, self.tokenizer, self.conv_type)
        pad = stops[0] if stops else 0
        width = len(cached) + len(rest) + max(len(probe.ids) for probe in batch)
        ids = torch.full((len(batch), width), pad, device="cpu")
        mask = torch.zeros_like(ids)
        ids[:, : len(cached)], mask[:, : len(cached)] = torch.tensor(cached, device="cpu"), 1
        for row, probe in enumerate(batch):
            tail = [*rest, *probe.ids]
            ids[row, -len(tail) :], mask[row, -len(tail) :] = torch.tensor(tail, device="cpu"), 1
        limit = batch[0].max_new_tokens
        parsers = [
            ReplyParser(
                self.tokenizer,
                probe.cue,
                end_ids=stops,
                max_new_tokens=limit,
                max_reasoning_tokens=self.reasoning_tokens,
            )
            for probe in batch
        ]
        generate_replies(
            self.model,
            ids.to(self.model.device),
            parsers,
            limit,
            attention_mask=mask.to(self.model.device),
            eos_token_id=stops or None,
            pad_token_id=pad,
            **GREEDY,
            **{CACHE_ARGUMENT: cache},
        )
        return [
            Reply(probe, reply.text, None, is_cut_in_reasoning(reply))
            for probe, reply in zip(batch, parsers, strict=True)
        ]


def selected_share(records: Sequence[Any], spans: Sequence[Span], prompt_tokens: int, sizes: Sizes) -> float | None:
    """By the prompt's last selection, averaged over the layers where each selects for itself."""
    records = [record for record in records if record.position < prompt_tokens]
    if not records:
        return None
    position = max(record.position for record in records)
    evicted_end = sizes.block_start(sizes.evicted_blocks(position))
    evicted = [(max(start, sizes.n_init), min(end, evicted_end)) for start, end in spans]
    evicted = [(start, end) for start, end in evicted if start < end]
    if not evicted:
        return None
    return fmean(covered_share(evicted, record.ranges) for record in records if record.position == position)


def covered_share(spans: Sequence[Span], ranges: Sequence[Span]) -> float:
    """The share of `spans` that lie wholly within the union of `ranges`."""

    def is_covered(start: int, end: int) -> bool:
        for low, high in sorted(ranges):
            if low <= start < high:
                start = high
        return start >= end

    return fmean(is_covered(*span) for span in spans)
