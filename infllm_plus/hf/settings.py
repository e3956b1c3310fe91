"""The settings in force."""

from dataclasses import asdict, replace

from torch import nn

from infllm_plus.config import Config
from infllm_plus.engine.patch import require_patch


def settings_of(model: nn.Module) -> Config:
    """The settings of a patched model, with every size filled in, and the retrieval heads once a text has needed them.

    Patching with them gives the same output. To change a size in them, also pass `span=None`.
    """
    patch = require_patch(model)
    span, heads = patch.sizes.span if patch.setup.method.is_bounded else None, patch.setup.retriever.head_names
    return replace(patch.config, **asdict(patch.sizes), span=span, retrieval_heads=heads)
