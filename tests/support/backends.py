"""For tests that pretend to be on another machine."""

from infllm_plus.ops import choosing


def forget_backends():
    choosing.choose_backend.cache_clear()
    choosing.try_backend.cache_clear()
