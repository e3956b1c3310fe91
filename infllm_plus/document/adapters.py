"""Which of a model's PEFT adapters are at work. Switching, scaling or disabling one changes no weight."""

from typing import Any

from infllm_plus.errors import CacheError
from infllm_plus.files.escaping import printable_name

# The name of each adapter at work, with its distinct scales, as in {"legal": [8.0]}. LoRA's scale is alpha / r.
Adapters = dict[str, list[float]]


def adapter_layers(model: Any) -> list[Any]:
    """Found by a property that all of PEFT's layers have, so that PEFT need not be installed."""
    return [one for one in model.modules() if isinstance(getattr(type(one), "disable_adapters", None), property)]


def adapters_of(model: Any) -> Adapters:
    scales: dict[str, set[float]] = {}
    for layer in adapter_layers(model):
        scaling = getattr(layer, "scaling", None)
        for name in () if layer.disable_adapters else getattr(layer, "merged_adapters", None) or layer.active_adapters:
            scales.setdefault(name, set())
            if isinstance(scaling, dict) and name in scaling:
                scales[name].add(float(scaling[name]))
    return {name: sorted(own) for name, own in sorted(scales.items())}


def check_adapters(then: Adapters, now: Adapters, name: str) -> None:
    """`name` starts the message, as in "The document"."""
    if then != now:
        raise CacheError(
            f"{name} was read with {_in_words(then)}, and the model now runs with {_in_words(now)}. "
            "Set the model back, or read the document again."
        )


def _in_words(adapters: Adapters) -> str:
    parts = (f"'{name}'" + f" at scale {', '.join(map(str, own))}" * bool(own) for name, own in adapters.items())
    return printable_name("the adapter " + " and ".join(parts)) if adapters else "no adapter"
