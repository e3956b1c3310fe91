"""From a question about the whole text to its `Answer`: run the plan, then word and cite what it found."""

import warnings
from bisect import bisect_right
from dataclasses import replace
from itertools import accumulate
from typing import Any

from infllm_plus.config.counts import DefaultLimit
from infllm_plus.document.answer import Answer, answer_of
from infllm_plus.document.content import Content
from infllm_plus.document.support import cite, summary_citations
from infllm_plus.errors import InputError, first_line
from infllm_plus.generation import Request, make_request
from infllm_plus.generation.sampling import Sampling
from infllm_plus.whole.counting import count
from infllm_plus.whole.listing import list_items
from infllm_plus.whole.reader import Reader, Result
from infllm_plus.whole.summary import summarise
from infllm_plus.whole.wording import request_in

# The default limit of `ask` suits one fact. Unless the caller gave a limit, these take its place.
_SUMMARY_TOKENS, _LIST_TOKENS = 512, 8192
_CITED_PIECE_TOKENS = 512
_MAY_OVERLOOK = "The model picked these out piece by piece, and may have overlooked some."


def answer_whole(
    reader: Reader,
    content: Content,
    question: str,
    plan: str,
    scope: str,
    prefix: str,
    keywords: dict[str, Any],
    sampling: Sampling = Sampling(),  # noqa: B008
) -> Answer:
    """`plan` is what `route` gave under `scope`. `keywords` are those of `Document.ask`."""
    keywords = dict(keywords)
    on_support, stream = keywords.pop("on_support", None), keywords.get("stream")
    if isinstance(limit := keywords["max_new_tokens"], DefaultLimit):
        wanted = min(_SUMMARY_TOKENS, reader.window // 3) if plan == "summary" else _LIST_TOKENS
        limit = keywords["max_new_tokens"] = DefaultLimit(max(limit, wanted))

    def request_after(notes: str) -> Request:
        prompt = reader.answer_prompt(f"{notes.strip()}\n\n{question.strip()}", prefix)
        return make_request(reader.model, prompt, keywords, sampling=sampling)

    def written_from(notes: str) -> Answer:
        parser = reader.write(request_after(notes), shows_progress=not keywords["stream"]).parser
        return answer_of(parser, question, [], len(content.text), prefix)

    request_after("")  # A bad keyword is refused now, and not after the wait.

    if plan == "summary":
        result = summarise(reader, question, limit, may_skip=scope == "auto")
    else:
        result = (list_items if plan == "list" else count)(reader, request_in(question))
    if reader.failed and not reader.has_read_any:
        raise next(iter(reader.failed.values()))

    has_schema = keywords.get("schema") is not None
    if result.declined:
        if has_schema:  # No value of the caller's form could say so.
            raise InputError(result.declined)
        if stream:
            stream(result.declined)
        return Answer(question, result.declined, [], len(content.text), scope="whole")

    is_streamed = not on_support and (result.notes is not None or has_schema)
    keywords["stream"] = stream if is_streamed else None
    if result.notes is not None:
        answer = written_from(result.notes)
        citations = summary_citations(content, reader.pieces(_CITED_PIECE_TOKENS), prefix + answer.text)
        is_supported = 2 * sum(own.passage is not None for own in citations) >= max(1, len(citations))
        answer = replace(answer, citations=citations, is_supported=is_supported)
    elif has_schema:  # Only the model can put a list or a count into the caller's form.
        room = reader.room(question, reader.window // 2, reader.form)
        found = _written_by_code(reader, content, result, question, "", room)
        answer = written_from(found.text)
        answer = replace(answer, citations=found.citations, is_supported=True, is_cut=answer.is_cut or found.is_cut)
    else:
        answer = _written_by_code(reader, content, result, question, prefix, limit)

    caveat = _caveat(reader)
    if reader.failed or (caveat and has_schema):
        warnings.warn(caveat, stacklevel=4)
    ending = f"\n\n[{caveat}]" if caveat and not has_schema else ""
    if on_support:
        on_support(answer.is_supported)
    if stream and (unsent := ending if is_streamed else answer.text + ending):
        stream(unsent)
    passages = list(dict.fromkeys(own.passage for own in answer.citations if own.passage))
    return replace(answer, text=answer.text + ending, passages=passages, scope="whole", coverage=reader.coverage)


def _written_by_code(
    reader: Reader, content: Content, result: Result, question: str, prefix: str, limit: int
) -> Answer:
    """A list keeps the lines that fit `limit`, and says how many do not. A count is never cut."""
    lines, missing = result.lines, 0
    if result.first_item is not None:
        fitting = bisect_right(list(accumulate(reader.count_tokens(line + "\n") for line, _ in lines)), limit)
        lines = lines[: max(fitting, result.first_item)]
        missing = len(result.lines) - len(lines)
    ending = f"[{missing:,} more {'item is' if missing == 1 else 'items are'} missing from this list.]"
    text = "\n" * bool(prefix) + "\n".join([line for line, _ in lines] + [ending] * bool(missing))
    text += f"\n[{_MAY_OVERLOOK}]" * (result.first_item == 0)
    citations = [cite(content, line, span) for line, span in lines]
    answer = Answer(question, text, [], len(content.text), prefix, is_cut=bool(missing))
    return replace(answer, citations=citations, is_supported=True)


def _caveat(reader: Reader) -> str:
    """What a partial answer must say, or nothing."""
    reasons = []
    if reader.skipped:
        reasons.append('Parts without the words of its focus were skipped; scope "whole" reads them too.')
    if reader.failed:
        error, count = next(iter(reader.failed.values())), len(reader.failed)
        reasons.append(f"{count:,} part{'s' * (count > 1)} failed ({type(error).__name__}: {first_line(error)}).")
    # Rounded down, so that a partial answer never claims 100%.
    return " ".join([f"This answer rests on {int(reader.coverage * 100)}% of the text.", *reasons]) if reasons else ""
