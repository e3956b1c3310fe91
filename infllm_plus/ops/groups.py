"""One softmax over several groups of keys, for a float32 model on a CPU.

It forms the probabilities [heads, queries, keys], unlike a fused kernel. So what each key received, which `inf-llm`
needs, is a sum over them and costs no second matrix product.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from infllm_plus.ops import fused
from infllm_plus.ops.partial import Attended, Band, Group, Partial, Scoring, merge

MOST_LOGITS = 1 << 19  # At once, so that they stay in the processor's cache.
FEW_TOKENS = 8


def suits(queries: Tensor, scoring: Scoring) -> bool:
    is_plain = scoring.softcap is None and scoring.slopes is None and scoring.sinks is None
    return is_plain and queries.is_cpu and queries.dtype == torch.float32


def are_few(queries: Tensor, keys: Tensor) -> bool:
    """A decoded token, or one with its draft."""
    heads, count, _ = queries.shape
    return count == 1 or (count <= FEW_TOKENS and heads * count * keys.shape[1] <= MOST_LOGITS)


def attend_alone(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The last few tokens of one group, each seeing all up to itself. Three plain ops cost less than the fused one."""
    heads, count, head_dim = queries.shape
    logits = torch.bmm(queries.reshape(keys.shape[0], -1, head_dim), keys.mT).mul_(scale)
    if count > 1:
        logits.view(heads, count, -1)[..., -count:].add_(logits.new_full((count, count), -torch.inf).triu_(1))
    return torch.bmm(logits.softmax(-1), values).view(heads, count, head_dim)


def attend(groups: Sequence[Group], scored: int) -> Attended:
    (heads, count, _), rest = groups[0].queries.shape, None
    if count > 1 and len(groups) > scored:  # With many queries, the fused kernel is faster where no mass is wanted.
        rest = merge(*(fused.attend(g.queries, g.keys, g.values, g.band, g.scoring) for g in groups[scored:]))
        groups = groups[:scored]
    width = sum(_widths(groups, rest))
    # All tiles use one buffer: the page faults of a fresh one can cost more than its products.
    room = groups[0].queries.new_empty(min(heads * count * width, max(MOST_LOGITS, heads * width)))
    return _attend_in_tiles(groups, scored, rest, room)


def _attend_in_tiles(groups: Sequence[Group], scored: int, rest: Partial | None, room: Tensor) -> Attended:
    (heads, count, _), width = groups[0].queries.shape, sum(_widths(groups, rest))
    if heads * count * width <= room.numel():
        return _attend_at_once(groups, scored, rest, room[: heads * count * width].view(heads, count, width))

    def tile(some: list[Group], *where: slice) -> Attended:
        return _attend_in_tiles(some, scored, rest and Partial(rest.output[where], rest.lse[where]), room)

    if (parts := min(group.keys.shape[0] for group in groups)) > 1:
        tiles = [
            tile([_some_heads(g, part, parts) for g in groups], _part(heads, part, parts)) for part in range(parts)
        ]
        outputs, masses = zip(*tiles, strict=True)
        return Attended(torch.cat(outputs), [torch.cat(mass) for mass in zip(*masses, strict=True)])
    halves = _part(count, 0, 2), _part(count, 1, 2)
    early, late = (tile([_some_queries(g, half) for g in groups], slice(None), half) for half in halves)
    sums = [first + second for first, second in zip(early.masses, late.masses, strict=True)]
    return Attended(torch.cat([early.output, late.output], 1), sums)


def _attend_at_once(groups: Sequence[Group], scored: int, rest: Partial | None, weights: Tensor) -> Attended:
    heads, count, head_dim = groups[0].queries.shape
    columns = weights.split_with_sizes(_widths(groups, rest), -1)
    folded = []  # The heads that share a KV head are one long run of queries, so that its keys are read once.
    for (queries, keys, _, band, scoring, _), logits in zip(groups, columns, strict=False):
        runs = keys.shape[0], heads // keys.shape[0] * count
        folded.append(logits.view(*runs, keys.shape[1]))
        folded[-1].baddbmm_(queries.reshape(*runs, head_dim), keys.mT, beta=0, alpha=scoring.scale)
        _hide(logits, band)
    if rest:
        weights[..., -1] = rest.lse
    torch.softmax(weights, -1, out=weights)
    output = (rest.output * columns[-1]).contiguous() if rest else weights.new_zeros(heads, count, head_dim)
    for group, shares in zip(groups, folded, strict=True):
        output.view(shares.shape[0], -1, head_dim).baddbmm_(shares, group.values)
    return Attended(output, [shares.sum(1) for shares in columns[:scored]])


def _widths(groups: Sequence[Group], rest: Partial | None) -> list[int]:
    """`rest`, the unscored groups, counts as one key: its logit is their log-sum-exp, its value their output."""
    return [group.keys.shape[1] for group in groups] + ([1] if rest else [])


def _hide(logits: Tensor, band: Band) -> None:
    _, count, total = logits.shape
    shared = band.seen_by_all(count, total)
    for first, stop in [(0, shared.start), (shared.stop, total)] if shared else [(0, total)]:
        if first < stop:
            hidden = band.shifted(-first).hidden(count, stop - first, logits.device)
            logits[..., first:stop].add_(torch.where(hidden, -torch.inf, 0.0))  # Far faster than masked_fill_.


def _part(length: int, part: int, parts: int) -> slice:
    return slice(length * part // parts, length * (part + 1) // parts)


def _some_heads(group: Group, part: int, parts: int) -> Group:
    queries, keys, values = (states[_part(len(states), part, parts)] for states in group[:3])
    return group._replace(queries=queries, keys=keys, values=values)


def _some_queries(group: Group, some: slice) -> Group:
    return group._replace(queries=group.queries[:, some], band=group.band.shifted(some.start))
