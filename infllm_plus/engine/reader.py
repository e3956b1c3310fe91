"""Runs short rows of ids through the first layers of the model, with its ordinary attention, for queries and keys.

The rows lie end to end in one pass. Each layer attends, hands on its output and forgets its keys and values, so a pass
takes only the memory of its activations. index/reader.py is the interface.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from torch.nn.functional import normalize

from infllm_plus.engine.finite import NanWatch, sample
from infllm_plus.engine.patch import Patch
from infllm_plus.index.reader import EMBEDDINGS_AT_ONCE, States
from infllm_plus.memory.transfers import numbers_on
from infllm_plus.methods.origin import Origin
from infllm_plus.methods.recurrent import Mixer, State
from infllm_plus.methods.step import Call, Step
from infllm_plus.models.attention_hook import decode_with
from infllm_plus.models.placement import input_device
from infllm_plus.ops.partial import Scoring

_SAMPLED_EMBEDDINGS = 1024


@dataclass(frozen=True)
class ModelReader:
    """With a `watch`, a NaN raises an error that names its layer. Without one, it is left in the states."""

    patch: Patch
    most_tokens: int
    watch: NanWatch | None = None

    def read(
        self, rows: Sequence[Tensor], layers: Collection[int], prefix: Tensor | None = None
    ) -> list[dict[int, States]]:
        prefix = rows[0][:0] if prefix is None else prefix
        whole, shared = self._run(prefix, rows, layers, keeps_queries=True), len(prefix)

        def of_row(states: States, start: int, stop: int) -> States:
            keys = torch.cat([states.keys[:, :shared], states.keys[:, start:stop]], 1)
            return states._replace(queries=states.queries[:, start:stop], keys=keys)

        edges = pairwise(accumulate(map(len, rows), initial=shared))
        return [{layer: of_row(states, *edge) for layer, states in whole.items()} for edge in edges]

    def read_keys(self, rows: Sequence[Tensor], layers: Collection[int]) -> dict[int, Tensor]:
        whole = self._run(rows[0][:0], rows, layers, keeps_queries=False)
        return {layer: states.keys for layer, states in whole.items()}

    @torch.no_grad()
    def similar_tokens(self, tokens: Sequence[int], count: int) -> list[dict[int, float]]:
        """All embeddings share a large mean, so that is taken off first. A sample of them gives it well enough."""
        if not tokens:
            return []
        embed, device = self.patch.decoder.get_input_embeddings(), input_device(self.patch.decoder)
        vocabulary = torch.arange(self.patch.decoder.config.vocab_size, device=device)
        mean = embed(vocabulary[:: -(-len(vocabulary) // _SAMPLED_EMBEDDINGS)]).float().mean(0)
        with torch.autocast(device.type, enabled=False):
            wanted = normalize(embed(numbers_on(device, list(tokens))) - mean, dim=1)
            # Only the best so far are kept: all cosines of a long question, [tokens, vocabulary], could take gigabytes.
            values, indices = wanted[:, :0], vocabulary.new_empty(len(wanted), 0)
            for part in vocabulary.split(EMBEDDINGS_AT_ONCE):
                values = torch.cat([values, wanted @ normalize(embed(part) - mean, dim=1).T], 1)
                values, places = values.topk(min(count, values.shape[1]))
                indices = torch.cat([indices, part.expand(len(wanted), -1)], 1).gather(1, places)
        return [dict(zip(*own, strict=True)) for own in zip(indices.tolist(), values.tolist(), strict=True)]

    @torch.no_grad()
    def _run(
        self, prefix: Tensor, rows: Sequence[Tensor], layers: Collection[int], keeps_queries: bool
    ) -> dict[int, States]:
        """The states of the whole pass: the prefix, and then each row."""
        patch, device, shared = self.patch, input_device(self.patch.decoder), len(prefix)
        own_positions = (torch.arange(shared, shared + len(row), device="cpu") for row in rows)
        positions = numbers_on(device, torch.cat([torch.arange(shared, device="cpu"), *own_positions]))
        attender = _Rows(patch, shared, [len(row) for row in rows], layers, keeps_queries)
        with suppress(_DeepEnough):
            decode_with(
                patch.stock, patch.decoder, numbers_on(device, torch.cat([prefix, *rows]))[None], positions, attender
            )
        if self.watch is not None:
            last = attender.kept[max(layers)]
            # Scores are about to be made from the queries, and a NaN in those could no longer be traced.
            self.watch.add(torch.cat([last.queries, last.keys]), attender.samples, is_urgent=keeps_queries)
        return attender.kept


class _DeepEnough(Exception):
    """Ends a pass, since later layers cannot change what the earlier ones computed."""


class _Rows:
    """What the attention hook calls in each layer. The pass holds `prefix` tokens, and then rows of `lengths`."""

    def __init__(
        self, patch: Patch, prefix: int, lengths: list[int], layers: Collection[int], keeps_queries: bool
    ) -> None:
        self._patch, self._lengths, self._layers, self._keeps_queries = patch, lengths, layers, keeps_queries
        call = Call(0, 0, 0)
        self._prefix = Step(call, 0, prefix, reach=1)
        # Rows of one length attend in one launch, unless each needs the keys of the prefix.
        runs = [(length, 1) for length in lengths] if prefix else [(n, len(list(same))) for n, same in groupby(lengths)]
        self._runs = [(Step(call, prefix, length, reach=1), rows) for length, rows in runs]
        self.kept: dict[int, States] = {}
        self.samples: list[Tensor] = []

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        """From [heads, the pass's tokens, head_dim] to [tokens, heads, head_dim]."""
        self.samples.append(sample(keys, values))
        queries, keys = queries.to(values.dtype), keys.to(values.dtype)  # Norms under autocast return float32.
        scoring, own = self._patch.with_slopes(scoring, queries), self._patch.setup.layers[layer]
        if layer in self._layers:
            kept = queries if self._keeps_queries else keys[:0]
            self.kept[layer] = States(kept, keys, own.rope_for(1), scoring, own.window)
        if layer == max(self._layers):
            raise _DeepEnough

        sizes = [self._prefix.count, *(step.count * rows for step, rows in self._runs)]
        shared, *runs = zip(*(states.split(sizes, 1) for states in (queries, keys, values)), strict=True)
        start, outputs = Origin.layer_for(self._patch.setup, own), []
        with torch.autocast(queries.device.type, enabled=False):
            if self._prefix.count:
                outputs.append(start.attend(self._prefix, shared[0], shared[1], shared[2], scoring).transpose(0, 1))
            for (step, rows), states in zip(self._runs, runs, strict=True):
                own_queries, own_keys, own_values = (_rows_as_heads(part, rows) for part in states)
                output = start.fork().attend(step, own_queries, own_keys, own_values, scoring.repeated(rows))
                outputs.append(output.unflatten(0, (rows, -1)).transpose(1, 2).flatten(0, 1))
        return (outputs[0].contiguous() if len(outputs) == 1 else torch.cat(outputs)).type_as(queries)

    def mix(self, layer: int, inputs: Tensor, mixer: Mixer) -> Tensor:
        """A hybrid's recurrent layer. Each row starts from the state after the prefix."""
        self.samples.append(sample(inputs[None], inputs[None]))
        prefix, *rows = inputs.split([self._prefix.count, *self._lengths])
        state: State = {}
        if len(prefix):
            prefix, state = mixer(prefix, state)
        return torch.cat([prefix, *(mixer(row, state)[0] for row in rows)])


def _rows_as_heads(states: Tensor, rows: int) -> Tensor:
    """From [heads, rows * tokens, head_dim] to [rows * heads, tokens, head_dim]. Heads never see each other."""
    return states.unflatten(1, (rows, -1)).transpose(0, 1).flatten(0, 1)
