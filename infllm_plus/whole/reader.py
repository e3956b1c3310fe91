"""What every plan works with: the text in pieces, short prompts in batches, and an account of what went unread."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any, Protocol, TextIO

import numpy as np
from tqdm.auto import tqdm

from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.files import Source
from infllm_plus.generation import Loop, Prompt, Reply, Request, chat_prompt, make_request
from infllm_plus.generation.loop import PLACES
from infllm_plus.generation.prompt import plain_prompt
from infllm_plus.generation.request import Event, Progress, scoring_request
from infllm_plus.text.messages import turns
from infllm_plus.text.prompt import PromptFormat
from infllm_plus.text.sentences import Span, pieces
from infllm_plus.text.tokens import encode_text, int_array, leading_ids

Generate = Callable[[Iterable[Request]], Iterator[Request]]  # As `Loop.generate` and `Worker.generate`.

_SMALLEST_PIECE = 32
_SLACK = 12  # Tokens. A piece has a few more on its own than inside the text, where its edges merge with others.
_LIKELIEST_TOKENS = 256  # The words that a choice is between are looked for among these.
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"


class Text(Protocol):
    """`starts[i]` is the character of `text` at which its token i starts."""

    @property
    def text(self) -> str: ...
    @property
    def starts(self) -> array: ...
    @property
    def sources(self) -> Sequence[Source]: ...
    @property
    def summaries(self) -> dict[str, str]: ...


@dataclass
class Result:
    """What a plan found: the answer's `lines`, written by code, or else `notes` from which the model is to answer.

    Each line has the span of the text that bears it out, if one does. A list may lose its last lines, back to
    the one numbered `first_item`. A plan that cannot run says why in `declined`.
    """

    lines: list[tuple[str, Span | None]] = field(default_factory=list)
    notes: str | None = None
    first_item: int | None = None
    declined: str | None = None


class Reader:
    """Serves one question. `form` is that of the answer.

    `progress` may be a stream for the bars, in place of standard error.
    `generate` runs the prompts, by default on a loop of its own. One request asks for at most `places` replies.
    """

    def __init__(
        self,
        model: Any,
        form: PromptFormat,
        content: Text,
        progress: bool | TextIO = True,
        generate: Generate | None = None,
        places: int = PLACES,
    ) -> None:
        self.model, self.form, self.content, self.text = model, form, content, content.text
        self._patch, self._progress, self._generate, self._places = require_patch(model), progress, generate, places
        self.skipped: set[Span] = set()
        self.failed: dict[Span, Exception] = {}

    @property
    def window(self) -> int:
        """The most tokens of a prompt and its reply, if each is to see all those before it."""
        method, sizes = self._patch.setup.method, self._patch.sizes
        if not method.is_bounded:
            return self._patch.trained_window
        return sizes.span if method.rereads else sizes.n_local

    @property
    def coverage(self) -> float:
        """The share of the text's characters that were neither skipped nor lost to a failure."""
        unread, reached = 0, 0
        for start, end in sorted({*self.skipped, *self.failed}):
            unread, reached = unread + max(0, end - max(start, reached)), max(reached, end)
        return 1 - unread / len(self.text)

    @property
    def has_read_any(self) -> bool:
        """Whether any word lies outside the skipped and the failed spans."""
        reached, bodies = 0, self.bodies()
        headings = zip([0, *(end for _, end in bodies)], (start for start, _ in bodies), strict=False)
        for start, end in sorted({*self.skipped, *self.failed, *headings, (len(self.text),) * 2}):
            if self.text[reached:start].strip():
                return True
            reached = max(reached, end)
        return False

    def bodies(self) -> list[Span]:
        """Each file or page, without the line that names it."""
        sources = self.content.sources
        ends = [*(source.start for source in sources), len(self.text)]
        starts = [0, *(source.body_start(self.text) for source in sources)]
        return [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]

    def files(self) -> list[Span]:
        firsts = [next(own) for _, own in groupby(self.content.sources, lambda source: source.name)]
        ends = [*(source.start for source in firsts[1:]), len(self.text)]
        return [(source.body_start(self.text), end) for source, end in zip(firsts, ends, strict=True)]

    def on_one_line(self, span: Span) -> str:
        return " ".join(self.text[slice(*span)].split())

    def count_tokens(self, text: str) -> int:
        return len(encode_text(self.form.tokenizer, text))

    def room(self, instruction: str, reply_tokens: int, form: PromptFormat | None = None) -> int:
        """The tokens that the window has left for text, beside this instruction, the template and a reply."""
        used = len(chat_prompt(form or self._plain_form, self._patch.sizes, turns(instruction)).ids) + reply_tokens
        return self.room_after(used)

    def room_after(self, used: int) -> int:
        if (room := self.window - used - _SLACK) < _SMALLEST_PIECE:
            raise InputError(
                f"A question about the whole text is answered piece by piece, but the model sees {self.window:,} "
                f"tokens at once, and this one needs {used + _SLACK + _SMALLEST_PIECE:,}. Raise span, shorten the "
                'question, lower max_new_tokens, or ask with scope "passages".'
            )
        return room

    def pieces(self, tokens: int, span: Span | None = None) -> list[Span]:
        """Those of the whole text, or of `span`, that are not blank."""
        return [own for own in pieces(self.text, self.content.starts, tokens, span) if self.text[slice(*own)].strip()]

    def halves(self, piece: Span) -> list[Span]:
        """Two or three smaller pieces in its place, or none if it is small already."""
        tokens = bisect_left(self.content.starts, piece[1]) - bisect_right(self.content.starts, piece[0])
        return self.pieces(tokens * 3 // 5, piece) if tokens > _SMALLEST_PIECE else []

    def instruction(self, text: str, prefix: str) -> Prompt:
        """`text` as a user's message. The reply starts with `prefix`, which also makes a model skip its reasoning."""
        return chat_prompt(self._plain_form, self._patch.sizes, turns(text), answer_prefix=prefix)

    def continuation(self, text: str) -> Prompt:
        """`text` with no template, to be continued. A small model follows worked examples best in this form."""
        tokenizer = self.form.tokenizer
        return plain_prompt(
            tokenizer, self._patch.sizes, int_array(leading_ids(tokenizer) + encode_text(tokenizer, text))
        )

    def first_token(self, word: str) -> int:
        """Of `word`, where it follows a space."""
        return encode_text(self.form.tokenizer, f": {word}")[self.count_tokens(":")]

    def complete(
        self,
        label: str,
        count: int,
        prompts: Iterable[Prompt],
        tokens: int,
        stops: Sequence[str] = (),
        top: int | None = None,
    ) -> Iterator[Reply | Exception]:
        """The greedy reply to each of `count` prompts, with the `top` likeliest tokens at each of its places.

        A repetition penalty would punish copying from the text.
        """
        options = {"max_new_tokens": tokens, "num_beams": 1, "repetition_penalty": 1.0}

        def requests(bar: tqdm) -> Iterator[Request]:
            for prompt in prompts:
                request = make_request(self.model, prompt, options, stops=stops)
                request.listener, request.top_logprobs = partial(_advance, bar), top
                yield request

        with self._bar(label, count) as bar, self.run(requests(bar)) as done:
            for request in done:
                yield request.error or request.replies[0]

    def choose(
        self, label: str | None, examples: str, cases: Sequence[str], words: Sequence[str]
    ) -> Iterator[np.ndarray | Exception]:
        """For each case, the log-probability that each of `words` comes next after `examples + case`, as [words].

        A batch of cases shares one reading of the examples. A word that is not among the likeliest tokens gets the
        log-probability of the last that is.
        """
        tokenizer, prompt, firsts = self.form.tokenizer, self.continuation(examples), [*map(self.first_token, words)]
        batches = (cases[first : first + self._places] for first in range(0, len(cases), self._places))
        given = ([[*encode_text(tokenizer, case), firsts[0]] for case in batch] for batch in batches)
        requests = (scoring_request(prompt, own, _LIKELIEST_TOKENS) for own in given)
        with self._bar(label, len(cases)) as bar, self.run(requests) as done:
            for request in done:
                bar.update(len(request.replies))
                for reply in request.replies:
                    top = {} if request.error else dict(reply.logprobs[-1].top)
                    yield request.error or np.array([top.get(token, min(top.values())) for token in firsts])

    def each(self, label: str | None, texts: Sequence[str]) -> Iterator[str]:
        """With a bar, for work that needs no model."""
        with self._bar(label, len(texts)) as bar:
            for text in texts:
                yield text
                bar.update()

    def answer_prompt(self, text: str, prefix: str) -> Prompt:
        """In the user's own form, with any system prompt."""
        return chat_prompt(self.form, self._patch.sizes, turns(text), answer_prefix=prefix)

    def write(self, request: Request, shows_progress: bool) -> Reply:
        """Run the request for the answer itself. Its bar counts up to its limit, so it may end early."""
        tell = request.listener
        with self._bar("Writing the answer" if shows_progress else None, request.most_tokens) as bar:
            request.listener = lambda event: (tell(event), bar.update(isinstance(event, Progress)))
            with self.run([request]) as done:
                return next(done).result()

    def run(self, requests: Iterable[Request]) -> "closing[Any]":
        """The requests as they are done. Leaving the `with` block, as Ctrl-C does, cancels the others."""
        return closing((self._generate or Loop(self.model, self.form.tokenizer).generate)(requests))  # type: ignore

    @cached_property
    def _plain_form(self) -> PromptFormat:
        """The user's system prompt and tools shape the answer. In every piece they would cost time, and mislead."""
        options = {name: value for name, value in self.form.options.items() if name not in ("tools", "documents")}
        return PromptFormat(self.form.tokenizer, self.form.conv_type, None, options, self.form.template.now)

    @contextmanager
    def _bar(self, label: str | None, total: int) -> Iterator[tqdm]:
        """Batches end in bursts, so the time left comes from the mean speed and not from the latest."""
        is_shown = self._progress and label is not None and total > 0
        place = {} if isinstance(self._progress, bool) else {"file": self._progress, "position": 0, "ascii": True}
        shape = {"bar_format": _BAR, "smoothing": 0, "leave": False, **place}
        with tqdm(desc=label, total=total, disable=not is_shown, **shape) as bar:
            yield bar


def _advance(bar: tqdm, event: Event) -> None:
    """Half of a prompt's work counts as done with its first token, so the first estimate need not wait for a batch."""
    if isinstance(event, Progress):
        bar.update(0.5 * (event.reply.parser.tokens == 1) + 0.5 * event.is_last)
