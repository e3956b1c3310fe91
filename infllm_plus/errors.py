"""Errors that a user can cause. Each message names the cause and the remedy."""


class InfLLMError(Exception):
    """Base of every error that this package raises on purpose."""


class ConfigError(InfLLMError, ValueError):
    """A setting, or the file that holds it, is wrong."""


class InputError(InfLLMError, ValueError):
    """A prompt, mask, file or generation option cannot be used."""


class UnsupportedModelError(InfLLMError, ValueError):
    """The model or checkpoint cannot be loaded or patched."""


class CacheError(InfLLMError, ValueError):
    """The cache is foreign or damaged, or cannot do what was asked."""


class BackendError(InfLLMError, RuntimeError):
    """The requested backend does not work on this device."""


class MissingDependencyError(InfLLMError, ImportError):
    """An optional package is needed."""


class MemoryBudgetError(InfLLMError, MemoryError):
    """The job does not fit the memory that is available."""


class NotFiniteError(InfLLMError, FloatingPointError):
    """The model computed NaN or infinity."""


def first_line(error: BaseException) -> str:
    """Of another library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]
