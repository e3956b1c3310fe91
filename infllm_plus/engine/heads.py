"""Giving a patched model its retrieval heads: from the disk if it has had them before, and otherwise by calibration."""

import hashlib
import json
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm.auto import tqdm

from infllm_plus.engine.patch import Patch
from infllm_plus.engine.reader import ModelReader
from infllm_plus.index.calibration import Calibration
from infllm_plus.index.heads import Head, HeadGrade, best_heads
from infllm_plus.index.remembered import recall_heads, remember_heads
from infllm_plus.index.retriever import Retriever
from infllm_plus.methods.setup import Setup
from infllm_plus.models.fingerprint import weight_samples
from infllm_plus.models.placement import input_device


def find_heads(patch: Patch, setup: Setup, chunk: int, progress: bool = True) -> None:
    """Set the heads of `setup`, unless it has them or needs none. `chunk` is the most tokens in one pass."""
    retriever = setup.retriever
    if not retriever.needs_calibration:
        return
    weights, named = _fingerprint(patch, retriever), retriever.known_heads
    key = _digest([weights, sorted(named or retriever.ropes)])
    heads = recall_heads(key)
    # Calibration sums over ranks, so all must take part if one must.
    missing = torch.tensor([float(heads is None)], device=input_device(patch.decoder))
    if retriever.sum_over_ranks(missing).item():
        grades, make_head = calibrate(patch, setup, chunk, progress)
        is_finite = all(math.isfinite(grade.as_word_head + grade.as_context_head) for grade in grades)
        if not is_finite:
            warnings.warn(
                "The model computed NaN or infinity on random tokens, so its best retrieval heads may be missed. "
                "Check its weights, or set dtype to a wider one.",
                stacklevel=1,
            )
            grades = [t if math.isfinite(sum(t)) else t._replace(as_word_head=0, as_context_head=0) for t in grades]
        heads = tuple(map(make_head, [t for t in grades if t[:2] in named] if named else best_heads(grades)))
        # A second record serves a config that names these same heads, which then needs no calibration.
        for own in {key, _digest([weights, [(head.layer, head.number) for head in heads]])} if is_finite else ():
            remember_heads(own, heads)
    retriever.heads = heads


@torch.no_grad()
def calibrate(
    patch: Patch, setup: Setup, chunk: int, progress: bool
) -> tuple[Sequence[HeadGrade], Callable[[HeadGrade], Head]]:
    """Try every head of the layers that may hold one. Returns the grades, and a function from grade to `Head`."""
    config, device = patch.decoder.config, input_device(patch.decoder)
    calibration = Calibration(setup.retriever, config.vocab_size)
    shows = progress and setup.retriever.own_heads.start == 0
    with tqdm(total=calibration.tokens, desc="Finding retrieval heads", unit="token", disable=not shows) as bar:
        for tokens in calibration.run(ModelReader(patch, chunk)):
            bar.update(tokens)
    return calibration.grades(config.num_attention_heads, device), lambda grade: calibration.head(grade, device)


def _fingerprint(patch: Patch, retriever: Retriever) -> str:
    """A digest of the weights and settings that calibration depends on, apart from the candidate heads."""
    digest, config = hashlib.sha256(), retriever.config
    for sample in weight_samples(patch.model):
        digest.update(sample)
    model = {key: value for key, value in patch.decoder.config.to_dict().items() if not key.startswith("_")}
    return _digest([digest.hexdigest(), model, config.base, config.distance_scale, retriever.own_heads])


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()[:32]
