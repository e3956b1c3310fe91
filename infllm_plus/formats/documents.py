"""Saved documents of every format.

1. The text, its token ids, and the keys and values. The fields of `_ADDED_FIELDS` came one by one.
2. Under `reread`, the ids and the index stand in place of keys and values.
3. The setting `calibrated_layers` is gone. The identity names the adapters at work. A source may have a slide, a sheet
   and a row, and the path and checksum of its file; `Source` has defaults for these. `summaries` holds those of
   the pieces that whole-text questions have read.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from infllm_plus.formats.settings import upgrade_settings
from infllm_plus.methods.setup import Setup

FORMAT_VERSION = 3

# Fields of the manifest that an older save may lack, each with the value that means what that save meant.
_ADDED_FIELDS: dict[str, Any] = {"system": None, "options": {}, "configured_options": None, "read_at": None}
_ADDED_FIELDS |= {"summaries": {}}


def upgrade_manifest(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a manifest of any format, with every field that `Document.save` writes today."""
    identity = content["identity"]
    settings = {"kv_dtype": None} | identity["settings"]  # The first saves always kept the model's own dtype.
    remembered = upgrade_settings(identity.get("remembered", {}), identity["model"]["name"])
    identity = {"adapters": None} | identity | {"settings": settings, "remembered": remembered}  # None is "not known".
    return {**_ADDED_FIELDS, **content, "identity": identity}


def upgrade_tensors(tensors: Mapping[str, Tensor], setup: Setup) -> dict[str, Tensor]:
    """The tensors that `MemoryCache.export_state` gave in any release, as it gives them today.

    Under `question_first`, format 1 kept the initial tokens' queries as `LAYER.opening.START`, already rotated to
    the distance `n_local - 1`. Today they are `LAYER.initial_queries.START`, and unrotated.
    """
    upgraded = dict(tensors)
    for name in (name for name in tensors if ".opening." in name):
        layer, start = name.split(".opening.")
        queries, rope = upgraded.pop(name), setup.layers[int(layer)].rope_for(setup.sizes.span)
        cos, sin = rope.table(setup.sizes.n_local - 1, 1, queries.device)
        scale = rope.magnitude**3  # The stored queries carry the magnitude twice, and this table carries it once.
        upgraded[f"{layer}.initial_queries.{start}"] = rope.rotate(queries, (cos / scale, -sin / scale))
    return upgraded
