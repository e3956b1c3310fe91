"""Each contender as a function from a prompt's ids to greedy tokens. Each imports its library in its own process."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

FLOAT32, INT8, LLAMA_CPP, CTRANSLATE2 = "float32", "8bit", "llama.cpp", "ctranslate2"
# What each peer needs: the name to import, and the name to install.
PACKAGES = {LLAMA_CPP: {"llama_cpp": "llama-cpp-python", "gguf": "gguf"}, CTRANSLATE2: {"ctranslate2": "ctranslate2"}}


class Job(NamedTuple):
    """Exactly `tokens` are generated. An answer may be drafted, and with `may_end` it stops at an end token."""

    ids: list[int]
    tokens: int
    is_answer: bool = False
    may_end: bool = False


@dataclass
class Generated:
    """For each token, the seconds since the job began. CPU time is that of all the process's threads."""

    tokens: list[int] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    cpu: list[float] = field(default_factory=list)


OnToken = Callable[[int], None]
Generate = Callable[[Job, OnToken], None]


@dataclass
class Engine:
    """It is sent to a child process empty, and loads at its first job. `folder` holds a peer's converted weights."""

    name: str
    model: str
    folder: Path
    threads: int
    context: int
    _generate: Generate | None = None

    def __call__(self, job: Job) -> Generated:
        self._generate = self._generate or _LOADERS[self.name](self)
        result, wall, cpu = Generated(), time.perf_counter(), time.process_time()

        def on_token(token: int) -> None:
            result.tokens.append(token)
            result.wall.append(time.perf_counter() - wall)
            result.cpu.append(time.process_time() - cpu)

        self._generate(job, on_token)
        return result


def peer_versions(names: Sequence[str]) -> dict[str, str]:
    return {package: version(package) for name in names for package in PACKAGES.get(name, {}).values()}


def _ours(engine: Engine) -> Generate:
    """Through the loop that `ask` and the server use, with its sampler and the text of each token."""
    import torch
    from transformers.utils.logging import disable_progress_bar

    from infllm_plus import load_model
    from infllm_plus.engine.patch import require_patch
    from infllm_plus.generation.loop import Loop
    from infllm_plus.generation.prompt import plain_prompt
    from infllm_plus.generation.request import make_request
    from infllm_plus.text.tokens import int_array

    disable_progress_bar()
    torch.set_num_threads(engine.threads)
    precision = {"quantization": INT8} if engine.name == INT8 else {"dtype": FLOAT32}
    model, tokenizer = load_model(path=engine.model, type="reread", device_map="cpu", **precision)

    def generate(job: Job, on_token: OnToken) -> None:
        loop = Loop(model, tokenizer)
        loop.drafts &= job.is_answer
        options = {"max_new_tokens": job.tokens} | ({} if job.may_end else {"min_new_tokens": job.tokens})
        request = make_request(model, plain_prompt(tokenizer, require_patch(model).sizes, int_array(job.ids)), options)
        parser: Any = request.replies[0].parser
        feed = parser.feed

        def note_and_feed(ids: list[int]) -> Any:  # A listener would get only the text.
            on_token(*ids)
            return feed(ids)

        parser.feed = note_and_feed
        for done in loop.generate([request]):
            done.result()

    return generate


def _llama_cpp(engine: Engine) -> Generate:
    import llama_cpp
    import numpy as np

    from benchmark.speed.peers.gguf_file import write_gguf

    if not (file := engine.folder / "q8_0.gguf").exists():
        write_gguf(engine.model, file)
    threads: dict[str, Any] = {"n_threads": engine.threads, "n_threads_batch": engine.threads}
    model = llama_cpp.Llama(str(file), n_ctx=engine.context, flash_attn=True, verbose=False, **threads)

    def generate(job: Job, on_token: OnToken) -> None:
        model.reset()
        ids = job.ids
        for _ in range(job.tokens):
            model.eval(ids)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            ids = [int(logits.argmax())]
            on_token(ids[0])

    return generate


def _ctranslate2(engine: Engine) -> Generate:
    import ctranslate2
    from transformers import AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if not (folder := engine.folder / "ctranslate2").exists():
        ctranslate2.converters.TransformersConverter(engine.model).convert(str(folder), quantization="int8")
    model = ctranslate2.Generator(str(folder), compute_type="int8", intra_threads=engine.threads)
    tokenizer = AutoTokenizer.from_pretrained(engine.model)

    def generate(job: Job, on_token: OnToken) -> None:
        model.generate_batch(
            [tokenizer.convert_ids_to_tokens(job.ids)],
            min_length=job.tokens,
            max_length=job.tokens,
            include_prompt_in_result=False,  # Otherwise it reads the prompt one token at a time.
            callback=lambda step: on_token(step.token_id),
        )

    return generate


_LOADERS = {FLOAT32: _ours, INT8: _ours, LLAMA_CPP: _llama_cpp, CTRANSLATE2: _ctranslate2}
