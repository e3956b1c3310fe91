"""Training-free long context for Hugging Face models, in bounded device memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from infllm_plus.config import Config, load_config
from infllm_plus.config.versions import VERSION
from infllm_plus.errors import (
    BackendError,
    CacheError,
    ConfigError,
    InfLLMError,
    InputError,
    MemoryBudgetError,
    MissingDependencyError,
    NotFiniteError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from infllm_plus.document import Chat, Document
    from infllm_plus.hf.cache import MemoryCache
    from infllm_plus.hf.patch import patch_model, unpatch_model
    from infllm_plus.hf.settings import settings_of
    from infllm_plus.loading import load_model, plan_memory

__version__ = VERSION

__all__ = [
    "BackendError",
    "CacheError",
    "Chat",
    "Config",
    "ConfigError",
    "Document",
    "InfLLMError",
    "InputError",
    "MemoryBudgetError",
    "MemoryCache",
    "MissingDependencyError",
    "NotFiniteError",
    "UnsupportedModelError",
    "load_config",
    "load_model",
    "patch_model",
    "plan_memory",
    "settings_of",
    "unpatch_model",
]

# These import torch, which `infllm-plus --help` should not wait for.
_LAZY_MODULES = {
    "Chat": "infllm_plus.document",
    "Document": "infllm_plus.document",
    "MemoryCache": "infllm_plus.hf.cache",
    "load_model": "infllm_plus.loading",
    "patch_model": "infllm_plus.hf.patch",
    "plan_memory": "infllm_plus.loading",
    "settings_of": "infllm_plus.hf.settings",
    "unpatch_model": "infllm_plus.hf.patch",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
