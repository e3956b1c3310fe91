"""`Document.search`: the search that `ask` starts with, over the whole text and with no answer after it."""

from array import array
from bisect import bisect_right
from numbers import Integral
from typing import Any

import torch

from infllm_plus.document.content import Content
from infllm_plus.document.passages import Extent, Passage, cut_passages
from infllm_plus.document.reading import fork_at
from infllm_plus.engine.admission import admit
from infllm_plus.engine.engine import Engine
from infllm_plus.engine.patch import Patch, require_patch
from infllm_plus.engine.sequence import Sequence
from infllm_plus.errors import ConfigError, InputError
from infllm_plus.generation.prompt import question_prompt
from infllm_plus.hf.cache import MemoryCache, open_cache
from infllm_plus.index.sentences import spelling_of
from infllm_plus.methods.step import Call, SearchOnly
from infllm_plus.methods.view import frame_at
from infllm_plus.plan.shape import Workload
from infllm_plus.search.pack import Segment
from infllm_plus.text.prompt import PromptFormat


def check_can_search(patch: Patch, tokens: int) -> None:
    if not isinstance(tokens, Integral) or isinstance(tokens, bool) or tokens < 1:
        raise InputError(f"tokens is {tokens!r}. Give the passages a budget of at least 1 token, as a whole number.")
    if not patch.setup.method.selects_by_heads:
        raise ConfigError(
            f"type {patch.config.type} makes no single selection for a question, so it cannot search. "
            "Read the document with type inf-llm-plus or reread."
        )
    if not patch.sizes.topk:
        raise ConfigError("topk is 0, so nothing is selected and there is nothing to search with. Raise it.")
    if patch.config.block_scorer is not None:
        raise ConfigError("A block_scorer scores only evicted blocks, so it cannot search a whole text. Leave it out.")


def search_segments(
    model: Any,
    cache: MemoryCache,
    content: Content,
    form: PromptFormat,
    question: str,
    tokens: int,
    as_ask: bool = False,
) -> list[Segment]:
    """The best sentences, best first, as ranges of the document's tokens. `cache` is left as it is.

    With `as_ask` it leaves out the text's opening and end, as `ask` does under `reread`, which has them in view anyway.
    """
    patch = require_patch(model)
    prompt = question_prompt(form, patch.sizes, question, content, "", is_bounded=True)
    kept, asked = prompt.ids.kept, prompt.ids.rest
    # The tokens of the template's opening all stand at the text's first character.
    within = range(bisect_right(content.starts, content.starts[0]) - 1, kept)
    if as_ask:
        within = frame_at(patch.setup, len(prompt.ids), range(0), prompt.marks).hidden
    if not within:  # The text's only token has merged with the question's first.
        return [Segment(within.start, min(len(content.ids), within.start + tokens), 0.0)]
    state = open_cache(fork_at(cache, model, kept), patch, patch.decoder)[1]
    sequence = state.sequences[0] if state.sequences else Sequence(state.setup)
    start, end, wanted = sequence.length, kept + len(asked), SearchOnly(within, int(tokens), [])
    spelling = spelling_of(form.tokenizer)
    call = Call(start, end, end, question_tokens=len(asked), spelling=spelling, marks=prompt.marks, search_only=wanted)
    _run(patch, sequence, call, content.ids[start:kept] + asked)
    return wanted.found


def passages_of(content: Content, segments: list[Segment]) -> list[Passage]:
    """Neighbours are joined. Nothing is widened, since that would exceed the budget."""
    at = content.character_at
    extents = [Extent(at(start), at(stop), score, selected=True) for start, stop, score in segments]
    return cut_passages(content.text, extents, content.sources, widens=False)


def _run(patch: Patch, sequence: Sequence, call: Call, ids: array) -> None:
    work = Workload(((call.start, call.stop),), question=call.question_tokens or 0, logits=0)
    engine = Engine(patch, admit(patch, sequence.setup, work, [sequence]))
    engine.prepare(sequence, call)
    engine.add(sequence, call, torch.tensor(ids, device="cpu"))
    while engine.scheduler.running:
        engine.step()
    if sequence.error is not None:
        raise sequence.error
