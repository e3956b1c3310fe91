"""A patched model's attention type, together with all that the type works with."""

from dataclasses import dataclass, field

from infllm_plus.methods.context import Context
from infllm_plus.methods.method import Method


@dataclass(frozen=True)
class Setup(Context):
    """`setup.method(setup)` makes a new sequence's memory. Methods and layers themselves see only the `Context`."""

    method: type[Method] = field(kw_only=True)
