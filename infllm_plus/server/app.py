"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from infllm_plus.document import Document
from infllm_plus.document.document import prefixes_of
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import UnsupportedModelError
from infllm_plus.generation.prefixes import Prefixes
from infllm_plus.generation.worker import Worker
from infllm_plus.hf.cache import MemoryCache
from infllm_plus.models.parallel import count_ranks
from infllm_plus.server.bodies import Body, ChatBody, CompletionBody, parse_body
from infllm_plus.server.completions import Wire
from infllm_plus.server.errors import ApiError, failure
from infllm_plus.server.exchange import Exchange
from infllm_plus.server.guard import Guard, error_response, json_response, read_body
from infllm_plus.server.job import Job, Jobs
from infllm_plus.server.limits import Limits
from infllm_plus.server.metrics import Metrics
from infllm_plus.server.names import KnownNames
from infllm_plus.server.prompts import Prompts
from infllm_plus.server.responses import OWN_NAMES, ResponsesBody, ResponsesWire
from infllm_plus.server.spellings import Spellings


def make_app(
    model: Any,
    tokenizer: Any,
    name: str,
    limits: Limits,
    api_key: str | None = None,
    document: Document | None = None,
    system: str | None = None,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
) -> FastAPI:
    """For a patched model, which nothing else may use meanwhile. It starts `app.state.worker`, to be stopped later."""
    patch = require_patch(model)
    if count_ranks(patch.model) > 1:
        raise UnsupportedModelError("The server runs in one process. Use device_map in place of tensor parallelism.")
    make_jobs = Jobs(model, tokenizer, Prompts(model, tokenizer, document, system, limits), limits).of
    spellings = Spellings(tokenizer)
    prefixes = prefixes_of(document, limits.caches) if document else Prefixes(MemoryCache(model), most=limits.caches)
    app = FastAPI(openapi_url=None)
    app.state.limits = limits
    app.state.worker = worker = Worker(model, tokenizer, prefixes, limits.running, failure)
    metrics = Metrics(worker, patch.setup.allocator)
    app.add_middleware(Guard, api_key=api_key, limits=limits, metrics=metrics)
    app.add_middleware(KnownNames, hosts=hosts, origins=origins)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "infllm-plus"}
    card["max_model_len"] = limits.prompt_tokens
    watchers: set[asyncio.Task] = set()

    def check_name(asked: str | None) -> None:
        if asked not in (None, name):
            raise ApiError(f"This server has only the model {name}. Ask for that.", "model", 404, "model_not_found")

    async def answer(request: Request, kind: type[Body]) -> Response:
        exchange = Exchange(worker, metrics, watchers)

        def prepare(data: bytearray) -> tuple[list[Job], Wire, bool]:
            asked: Any = parse_body(data, kind, limits.prompt_tokens)
            check_name(asked.model)
            body = asked.as_chat() if kind is ResponsesBody else asked
            parts = (body, jobs := make_jobs(body, exchange.emit), name, spellings)
            return jobs, ResponsesWire(asked, *parts) if kind is ResponsesBody else Wire(*parts), body.stream

        try:
            return await exchange.respond(request, *await run_in_threadpool(prepare, await read_body(request, limits)))
        except Exception as error:
            refusal = failure(error)
            if kind is ResponsesBody:
                refusal.param = OWN_NAMES.get(refusal.param or "", refusal.param)
            metrics.failures.inc(refusal.status >= 500)
            return error_response(refusal)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody)

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await answer(request, ResponsesBody)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{asked:path}")
    async def get_model(asked: str) -> Response:
        check_name(asked)
        return json_response(card)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        routes = "POST /v1/chat/completions, /v1/responses or /v1/completions, or GET /v1/models, /health or /metrics"
        return error_response(ApiError(f"{error.detail}. Use {routes}.", status=error.status_code))

    return app
