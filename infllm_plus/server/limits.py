"""What one server accepts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    prompt_tokens: int = 2 << 20
    new_tokens: int = 32 << 10
    running: int = 16  # Replies that are generated at once. It bounds a request's `n` too.
    requests: int = 64  # Those that run and those that wait.
    caches: int = 16  # Idle ones.
    body_seconds: float = 60
    stall_seconds: float = 30  # For which a client may leave its reply unread.
    shutdown_seconds: float = 30  # From SIGTERM until the requests that are left are cut off.
