"""Refusals and failures, in the protocol's form."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infllm_plus.engine.recovery import is_out_of_memory
from infllm_plus.errors import InfLLMError, InputError, MemoryBudgetError, UnsupportedModelError
from infllm_plus.generation.waiting import TooLargeError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_TYPES |= {500: "server_error", 503: "server_error"}


class ApiError(InfLLMError):
    """`param` is the option at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def failure(error: Exception) -> ApiError:
    """Log a fault, and return what the client is told. Another library's message may quote a prompt, so it is left out.

    The result holds no traceback, whose frames would keep the request's memory alive.
    """
    if isinstance(error, ApiError):
        return ApiError(str(error), error.param, error.status, error.code)
    if isinstance(error, TooLargeError):
        return ApiError(str(error), code="context_length_exceeded")
    if isinstance(error, InputError):  # Such as a schema that proves too complex, or too long a system prompt.
        return ApiError(str(error))
    name, stack = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    message = str(error) if isinstance(error, InfLLMError) else f"The server failed with {name}. Its log has the stack."
    if is_out_of_memory(error):
        message = "The server ran out of memory. Try again later, or start it with lower device_memory and host_memory."
    logging.getLogger("infllm_plus").error("A request failed. %s\n%s", message, stack)
    return ApiError(message, status=503 if is_out_of_memory(error) or isinstance(error, MemoryBudgetError) else 500)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Bad input inside is the fault of the option `name`."""
    try:
        yield
    except (InputError, UnsupportedModelError) as error:
        raise ApiError(str(error), name) from None
