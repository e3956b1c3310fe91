"""Giving a patched model its retrieval heads: from the disk if it has had them before, and otherwise by calibration."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from infllm_plus.engine.patch import Patch
from infllm_plus.engine.reader import ModelReader
from infllm_plus.index.calibration import Calibration
from infllm_plus.index.heads import Head, HeadGrade, best_heads
from infllm_plus.index.remembered import recall_heads, remember_heads
from infllm_plus.index.rerank_heads import RERANK_HEADS, RerankCalibration
from infllm_plus.index.retriever import Retriever
from infllm_plus.methods.setup import Setup
from infllm_plus.models.fingerprint import weight_samples
from infllm_plus.models.placement import input_device


def find_heads(patch: Patch, setup: Setup, chunk: int, progress: bool = True) -> None:
    """Set the heads that `setup` needs and lacks. `chunk` is the most tokens in one pass."""
    retriever = setup.retriever
    if not retriever.needs_calibration:
        return
    weights = _fingerprint(patch, retriever)
    if retriever.needs_heads:
        retriever.heads = _retrieval_heads(patch, setup, weights, chunk, progress)
    if retriever.needs_calibration:
        retriever.rerank_heads = _rerank_heads(patch, retriever, weights, chunk, progress)


def _retrieval_heads(patch: Patch, setup: Setup, weights: str, chunk: int, progress: bool) -> tuple[Head, ...]:
    named = setup.retriever.known_heads
    if heads := _recalled(patch, setup.retriever, key := _digest([weights, sorted(named or setup.retriever.ropes)])):
        return heads
    grades, make_head = calibrate(patch, setup, chunk, progress)
    if not (is_finite := _check_finite(map(sum, grades))):
        grades = [t if math.isfinite(sum(t)) else t._replace(as_word_head=0, as_context_head=0) for t in grades]
    heads = tuple(map(make_head, [t for t in grades if t[:2] in named] if named else best_heads(grades)))
    # A second record serves a config that names these same heads, which then needs no calibration.
    for own in {key, _digest([weights, [(head.layer, head.number) for head in heads]])} if is_finite else ():
        remember_heads(own, heads)
    return heads


def _rerank_heads(patch: Patch, retriever: Retriever, weights: str, chunk: int, progress: bool) -> tuple[Head, ...]:
    if heads := _recalled(patch, retriever, key := _digest([weights, "rerank", sorted(retriever.rerank_ropes)])):
        return heads
    calibration = RerankCalibration(retriever, patch.decoder.config.vocab_size)
    _run(calibration, patch, retriever, chunk, progress)
    shares = calibration.shares(patch.decoder.config.num_attention_heads, input_device(patch.decoder))
    best = sorted(shares, key=lambda head: -shares[head] if math.isfinite(shares[head]) else 0)[:RERANK_HEADS]
    heads = tuple(Head(*head) for head in sorted(best))
    if _check_finite(shares.values()):
        remember_heads(key, heads)
    return heads


@torch.no_grad()
def calibrate(
    patch: Patch, setup: Setup, chunk: int, progress: bool
) -> tuple[Sequence[HeadGrade], Callable[[HeadGrade], Head]]:
    """Try every head of the layers that may hold one. Returns the grades, and a function from grade to `Head`."""
    config, device = patch.decoder.config, input_device(patch.decoder)
    calibration = Calibration(setup.retriever, config.vocab_size)
    _run(calibration, patch, setup.retriever, chunk, progress)
    return calibration.grades(config.num_attention_heads, device), lambda grade: calibration.head(grade, device)


def _run(
    calibration: Calibration | RerankCalibration, patch: Patch, retriever: Retriever, chunk: int, progress: bool
) -> None:
    shows = progress and retriever.own_heads.start == 0
    with tqdm(total=calibration.tokens, desc="Preparing this model (once)", unit="token", disable=not shows) as bar:
        for tokens in calibration.run(ModelReader(patch, chunk)):
            bar.update(tokens)


def _recalled(patch: Patch, retriever: Retriever, key: str) -> tuple[Head, ...] | None:
    """Calibration sums over the ranks of a split model, so all must take part if one must."""
    heads = recall_heads(key)
    missing = torch.tensor([float(heads is None)], device=input_device(patch.decoder))
    return None if retriever.sum_over_ranks(missing).item() else heads


def _check_finite(results: Iterable[float]) -> bool:
    if not (is_finite := all(map(math.isfinite, results))):
        warnings.warn(
            "The model computed NaN or infinity on random tokens, so its best retrieval heads may be missed. "
            "Check its weights, or set dtype to a wider one.",
            stacklevel=1,
        )
    return is_finite


def _fingerprint(patch: Patch, retriever: Retriever) -> str:
    """A digest of the weights and settings that calibration depends on, apart from the candidate heads."""
    digest, config = hashlib.sha256(), retriever.config
    for sample in weight_samples(patch.model):
        digest.update(sample)
    model = {key: value for key, value in patch.decoder.config.to_dict().items() if not key.startswith("_")}
    return _digest([digest.hexdigest(), model, config.base, config.distance_scale, retriever.own_heads])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:32]
