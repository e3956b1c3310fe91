"""The socket, and uvicorn on it. It imports no torch, so a port that is taken is refused before a model loads."""

import asyncio
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from infllm_plus.errors import InputError

if TYPE_CHECKING:
    from fastapi import FastAPI


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so clients are turned away while the model loads. Port 0 takes any that is free."""
    bound = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers share the port.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # The kernel would otherwise take megabytes of a stream, and so hide for long that its client has stalled.
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 << 10)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        if bound is not None:
            bound.close()
        raise InputError(f"Cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port.") from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if bound.family == socket.AF_INET6 else f"http://{host}:{port}"


def serve(app: "FastAPI", bound: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, which give running requests some time to finish. A second Ctrl-C does not wait."""
    server = _server(app)
    # uvicorn passes the signal on to this handler when it has finished. The default one would end with a failure.
    previous = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        _listen(bound)
        print(f"Listening on {url_of(bound)}", file=sys.stderr, flush=True)
        server.run([bound])
    finally:
        signal.signal(signal.SIGTERM, previous)
        app.state.worker.stop()


@contextmanager
def serving_in_a_thread(app: "FastAPI") -> Iterator[str]:
    """On a free loopback port. It yields the URL."""
    with bind("127.0.0.1", 0) as bound:
        _listen(bound)
        server = _server(app)
        (thread := threading.Thread(target=server.run, args=([bound],), daemon=True)).start()
        try:
            yield url_of(bound)
        finally:
            server.should_exit = True
            thread.join()
            app.state.worker.stop()


def _listen(bound: socket.socket) -> None:
    try:
        bound.listen()
    except OSError as error:  # Another server took the port while the model was loading.
        raise InputError(f"Cannot listen on {url_of(bound)}: {error}. Choose another --port.") from None


def _server(app: "FastAPI") -> uvicorn.Server:
    """With no access log, since a careless client may put its key or its prompt in a URL."""
    limits = app.state.limits

    class Impatient(H11Protocol):
        """Drops a client that has read nothing for `stall_seconds`. Its request then ends as if it had left."""

        _timer: asyncio.TimerHandle | None = None

        def pause_writing(self) -> None:
            super().pause_writing()
            self._check(sys.maxsize)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._timer:
                self._timer.cancel()

        def _check(self, unsent_before: int) -> None:
            if (unsent := self.transport.get_write_buffer_size()) >= unsent_before:
                self.transport.abort()  # close() would wait for the buffer to empty.
            elif unsent:
                self._timer = self.loop.call_later(limits.stall_seconds, self._check, unsent)

    options: dict = {"http": Impatient, "timeout_graceful_shutdown": limits.shutdown_seconds}
    return uvicorn.Server(uvicorn.Config(app, access_log=False, log_config=None, lifespan="off", ws="none", **options))
