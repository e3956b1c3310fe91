"""One softmax over several groups of keys, for a float32 model on a CPU.

Whole rows of probabilities are at hand here, so the mass that keys received needs no second product, and there is
nothing to merge.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infllm_plus.ops.partial import Attended, Band, Group

MOST_LOGITS = 1 << 20  # At once, so that they stay in the processor's cache.


def supports(groups: Sequence[Group]) -> bool:
    queries, scoring = groups[0].queries, groups[0].scoring
    is_plain = scoring.softcap is None and scoring.slopes is None and scoring.sinks is None
    return is_plain and queries.is_cpu and queries.dtype == torch.float32


def attend(groups: Sequence[Group], scored: int) -> Attended:
    heads, count, _ = groups[0].queries.shape
    if heads * count * sum(group.keys.shape[1] for group in groups) > MOST_LOGITS:
        if (parts := min(group.keys.shape[0] for group in groups)) > 1:
            results = [attend([_some_heads(group, part, parts) for group in groups], scored) for part in range(parts)]
            outputs, masses = zip(*results, strict=True)
            return Attended(torch.cat(outputs), [torch.cat(mass) for mass in zip(*masses, strict=True)])
        if count > 1:
            halves = slice(0, count // 2), slice(count // 2, count)
            early, late = (attend([_some_queries(group, half) for group in groups], scored) for half in halves)
            sums = [first + second for first, second in zip(early.masses, late.masses, strict=True)]
            return Attended(torch.cat([early.output, late.output], 1), sums)
    return _attend_at_once(groups, scored)


def _attend_at_once(groups: Sequence[Group], scored: int) -> Attended:
    like, widths = groups[0].queries, [group.keys.shape[1] for group in groups]
    heads, count, features = like.shape
    weights = like.new_empty(heads, count, sum(widths))
    columns = weights.split_with_sizes(widths, -1)
    folded = []  # The heads that share a KV head are one long run of queries, so that its keys are read once.
    for (queries, keys, _, band, scoring, _), logits in zip(groups, columns, strict=True):
        runs = keys.shape[0], heads // keys.shape[0] * count
        folded.append(logits.view(*runs, keys.shape[1]))
        folded[-1].baddbmm_(queries.reshape(*runs, features), keys.mT, beta=0, alpha=scoring.scale)
        _hide(logits, band)
    torch.softmax(weights, -1, out=weights)
    output = like.new_zeros(heads, count, features)
    for group, shares in zip(groups, folded, strict=True):
        output.view(shares.shape[0], -1, features).baddbmm_(shares, group.values)
    return Attended(output, [shares.sum(1) for shares in columns[:scored]])


def _hide(logits: Tensor, band: Band) -> None:
    _, count, total = logits.shape
    shared = band.seen_by_all(count, total)
    for first, stop in [(0, shared.start), (shared.stop, total)] if shared else [(0, total)]:
        if first < stop:
            hidden = band.shifted(-first).hidden(count, stop - first, logits.device)
            logits[..., first:stop].masked_fill_(hidden, -torch.inf)


def _some_heads(group: Group, part: int, parts: int) -> Group:
    queries, keys, values = (states.chunk(parts)[part] for states in (group.queries, group.keys, group.values))
    return group._replace(queries=queries, keys=keys, values=values)


def _some_queries(group: Group, some: slice) -> Group:
    return group._replace(queries=group.queries[:, some], band=group.band.shifted(some.start))
