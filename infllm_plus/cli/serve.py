"""`infllm-plus serve`: a patched model behind OpenAI's protocol."""

import argparse
import os
import re
import warnings
from importlib.util import find_spec

from infllm_plus.cli.opening import add_reading_options, open_document
from infllm_plus.config.counts import at_least
from infllm_plus.errors import InputError, MissingDependencyError
from infllm_plus.server.limits import Limits

SUMMARY = "Serve a model to OpenAI clients. Requests run together, and a text that they share is read once."
KEY_VARIABLE = "INFLLM_PLUS_API_KEY"
_PACKAGES = ("fastapi", "uvicorn", "prometheus_client")
_LIMITS = {
    "body_bytes": "in a request's body",
    "prompt_tokens": "in a prompt",
    "new_tokens": "in a reply",
    "running": "replies generated at once, and so the largest n",
    "requests": "that run or wait; the next gets a 429",
    "caches": "kept for later requests, if the memory budgets allow",
    "stall_seconds": "for which a client may leave its reply unread",
    "shutdown_seconds": "that running requests get after SIGTERM",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE}, which `ps` does not show)")
    more: dict = {"action": "append", "default": []}
    explanation = "a name that clients or a proxy use for this server, such as *.example.org; localhost and IPs work"
    add("--allow-host", type=_host, metavar="NAME", help=explanation, **more)
    add("--allow-origin", type=_origin, metavar="URL", help="a web client, such as http://localhost:3000", **more)
    add("--served-name", metavar="NAME", help="the model's name in requests (default: its path)")
    explanation = "files and folders, after any saved document; every chat is then about them"
    add("--document", nargs="+", action="extend", default=[], metavar="FILE", help=explanation)
    add_reading_options(parser)
    group = parser.add_argument_group("limits", "k is 1,024, and m is 1,024k.")
    for name, meaning in _LIMITS.items():
        flag, least, default = f"--max-{name.replace('_', '-')}", int(name != "caches"), getattr(Limits, name)
        group.add_argument(flag, type=at_least(least), default=default, metavar="N", help=f"{meaning} ({default:,})")


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise MissingDependencyError(f"The server needs the extra `serve`: pip install {' '.join(missing)}")
    key = os.environ.get(KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InputError(f"The API key must be ASCII, with no space, and not empty. Correct it, or ${KEY_VARIABLE}.")
    if not 0 <= arguments.port < 1 << 16:
        raise InputError(f"--port is {arguments.port}. Give 0 to 65535.")

    from infllm_plus.server.listening import bind, is_loopback, serve

    with bind(arguments.host, arguments.port) as bound:
        if key is None and not is_loopback(bound):
            warnings.warn(
                f"Anyone who can reach {arguments.host} may use the model, and read its document, since there is no "
                f"key. Set ${KEY_VARIABLE}.",
                stacklevel=1,
            )
        model, tokenizer, document = open_document(arguments.document, arguments)

        from infllm_plus.server.app import make_app

        limits = Limits(**{name: getattr(arguments, f"max_{name}") for name in _LIMITS})
        name = arguments.served_name or model.name_or_path
        hosts, origins = [arguments.host.lower(), *arguments.allow_host], arguments.allow_origin
        serve(make_app(model, tokenizer, name, limits, key, document, arguments.system, hosts, origins), bound)


def _host(text: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[\w.-]+", text, re.ASCII):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name such as llm.example.org, with no scheme or port")
    return text.lower()


def _origin(text: str) -> str:
    """As a browser sends it: in lower case, with no slash at its end."""
    if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", origin := text.lower().removesuffix("/")):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin such as http://localhost:3000, with no path")
    return origin
