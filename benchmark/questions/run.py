"""Put every question to every method, skipping what the journal already holds."""

import random
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from tqdm import tqdm

from benchmark.bm25 import LexicalIndex, Span
from benchmark.provenance import describe_config, describe_environment
from benchmark.questions import product
from benchmark.questions.embedding import EmbeddingIndex, Encoder, FusedIndex
from benchmark.questions.journal import Journal
from benchmark.questions.measures import Retrieval, answer_scores, evidence_recall, support_scores
from benchmark.questions.windows import Index, WindowRetriever
from benchmark.recall.answering import GREEDY
from benchmark.replies import Reply, is_cut_in_reasoning
from benchmark.setups import Setup, model_settings
from infllm_plus import ConfigError, Document, InputError, load_model, patch_model
from infllm_plus.document import Answer
from infllm_plus.files.escaping import printable_name
from infllm_plus.files.json_files import digest
from infllm_plus.question_sets.forms import Entry
from infllm_plus.question_sets.texts import Question, Text, join_entries
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS
from infllm_plus.text.tokens import encode_text

# Gives what was retrieved, if the method retrieves, and the reply, if answers are wanted.
Asker = Callable[[Question], tuple[Retrieval | None, Reply | None]]


@dataclass(frozen=True)
class Job:
    """One text. `scope` is its tokens that no config has in view anyway; all evidence of `questions` lies there."""

    number: int
    text: Text
    content: product.Content
    scope: Span
    questions: list[Question]


class Run:
    def __init__(self, options: Namespace, setups: Sequence[Setup], entries: Sequence[Entry], journal: Journal) -> None:
        self.options, self.setups, self.entries, self.journal = options, setups, entries, journal
        budget = options.max_reasoning_tokens or DEFAULT_REASONING_TOKENS
        self.limits = {"max_new_tokens": options.answer_tokens, "max_reasoning_tokens": budget}
        content = digest([(entry.paragraphs, entry.questions) for entry in entries])
        self.settings = {
            **model_settings(setups),
            "budgets": options.budgets,
            "max_reasoning_tokens": options.max_reasoning_tokens,
            "answer_tokens": options.answer_tokens if options.answers else None,
            f"set {options.name}": {"sha256": content, "max_tokens": options.max_tokens},
        }
        described: dict[str, dict] = {
            "bm25": {"language": options.language},
            "embedding": {"model": options.embedding_model, "prefixes": options.embedding_prefixes},
            "gold": {},
        }
        described["fusion"] = described["bm25"] | described["embedding"]
        self.methods = {name: own for name, own in described.items() if name in options.methods}
        self.methods |= {self._label(setup, way): describe_config(setup.config) for setup, way in self._ours}
        journal.check(self.settings, self.methods)

        if options.threads:
            torch.set_num_threads(options.threads)
        self.config = setups[0].config
        self.model, self.tokenizer = load_model(self.config)
        self.sizes = [product.sizes_of(self.model, setup.config) for setup in setups]
        self._check_budgets()
        self.selected_tokens = self.sizes[0].topk * self.sizes[0].block_size
        # The window is a block longer just before an eviction, and generate() selects a step before the end.
        self.in_view = (
            max(sizes.n_init for sizes in self.sizes),
            max(sizes.n_local + sizes.block_size + sizes.exc_block_size for sizes in self.sizes),
        )
        self.settings |= {"tokens_in_view": self.in_view, "selected_tokens": self.selected_tokens}
        journal.check(self.settings, self.methods)

    def execute(self) -> None:
        jobs = self._jobs()  # All first, so that bad input is refused before the hours of reading.
        environment = describe_environment(self.model)
        self.journal.begin(self.settings, self.methods, dtype=str(self.model.dtype), **environment)
        for job in jobs:
            for method in (method for method in ("bm25", "embedding", "fusion") if method in self.methods):
                for window in self.options.bm25_windows if method == "bm25" else self.options.embedding_windows:
                    self._measure(job, method, window, partial(self._baseline, job, method, window))
            if "gold" in self.methods:
                self._measure(job, "gold", None, partial(self._gold, job))
            reader = product.Reader(self.model, self.tokenizer, job.content, self.options.budgets)
            for setup, way in self._ours:
                self._measure(job, self._label(setup, way), None, partial(self._patched, reader, setup, way))

    @property
    def _ours(self) -> list[tuple[Setup, str]]:
        return [(setup, way) for setup in self.setups for way in ("ask", "generate") if way in self.options.methods]

    @staticmethod
    def _label(setup: Setup, way: str) -> str:
        return f"{setup.label} via {way}"

    def _check_budgets(self) -> None:
        for setup, sizes in zip(self.setups, self.sizes, strict=True):
            is_searched = setup.method == "reread" and "generate" not in self.options.methods  # At any budget.
            for budget in () if is_searched else self.options.budgets:
                if budget % sizes.block_size or budget > sizes.topk * sizes.block_size:
                    raise ConfigError(
                        f"{setup.label} selects {sizes.topk} blocks of {sizes.block_size} tokens, so it has no "
                        f"selection of {budget}. Give --budgets that are whole blocks and no more than that."
                    )

    def _jobs(self) -> list[Job]:
        options, jobs = self.options, []
        texts = join_entries(self.entries, self._count_tokens, options.max_tokens)[: options.texts]
        for number, text in enumerate(texts):
            content = product.tokenize(self.tokenizer, self.config, text.body)
            if (tokens := len(content.ids)) <= (span := max(sizes.span + sizes.block_size for sizes in self.sizes)):
                raise InputError(
                    f"Text {number + 1} has {tokens:,} tokens, and nothing need be selected from {span:,} or fewer. "
                    "Take more --entries, raise --max_tokens, or use a config with smaller sizes."
                )
            scope = (self.in_view[0], tokens - self.in_view[1])
            low, high = product.in_characters(content, scope)
            hidden = [q for q in text.questions if all(low <= start and end <= high for start, end in q.evidence)]
            # The order does not depend on --questions, so a rerun with more of them adds to the same sample.
            random.Random(options.seed).shuffle(hidden)
            jobs.append(Job(number, text, content, scope, hidden[: options.questions]))
            tqdm.write(
                f"{printable_name(options.name)}, text {number + 1}: {tokens:,} tokens, "
                f"{len(text.questions)} questions, of which "
                f"{len(text.questions) - len(hidden)} have evidence that is in view anyway and are left out"
            )
        if not any(job.questions for job in jobs):
            raise InputError("No question has all its evidence out of view. Take more --entries.")
        return jobs

    def _count_tokens(self, text: str) -> int:
        return len(encode_text(self.tokenizer, text))

    def _measure(self, job: Job, method: str, window: int | None, prepare: Callable[[], tuple[Asker, dict]]) -> None:
        key = {"set": self.options.name, "method": method, "window": window, "text": job.number}
        if not (questions := [q for q in job.questions if not self.journal.has(*key.values(), q.index)]):
            return
        ask, costs = prepare()
        if costs:
            self.journal.add(kind="reading", **key, index=None, tokens=len(job.content.ids), **costs)
        for question in tqdm(questions, f"{method}, text {job.number + 1}", leave=False, disable=None):
            started = time.perf_counter()
            found, reply = ask(question)
            seconds = time.perf_counter() - started
            scores = {} if reply is None else answer_scores(reply.text, question.answers)
            if isinstance(reply, Answer) and method.endswith("via ask"):
                scores |= support_scores(reply, question, job.text.body)
            self.journal.add(
                kind="question",
                **key,
                index=question.index,
                question=question.text,
                answers=question.answers,
                reply=reply and reply.text,
                reasoning_cut=reply is not None and is_cut_in_reasoning(reply),
                scores=(_evidence_scores(question, found) if found else {}) | scores,
                first_passage_characters=len(range(*found.first_passage)) if found else None,
                seconds=seconds,
            )

    def _patched(self, reader: product.Reader, setup: Setup, way: str) -> tuple[Asker, dict]:
        def ask(question: Question) -> tuple[Retrieval, Reply | None]:
            limits = self.limits if self.options.answers else {"max_new_tokens": 1}
            found, reply = reader.ask(question.text, self.options.answers, **limits)
            return found, reply if self.options.answers else None

        return ask, reader.read(setup.config, via_ask=way == "ask")

    def _baseline(self, job: Job, method: str, window: int) -> tuple[Asker, dict]:
        def ask(question: Question) -> tuple[Retrieval, Reply | None]:
            found, excerpt = retriever.retrieve(question.text, self.options.budgets, self.selected_tokens)
            return found, self._answer_from(excerpt, question) if self.options.answers else None

        make_index: Callable[[list[str]], Index]
        if method == "bm25":
            make_index = partial(LexicalIndex, language=self.options.language)
        elif method == "fusion":
            make_index = partial(FusedIndex, encoder=self._encoder, language=self.options.language)
        else:
            make_index = partial(EmbeddingIndex, encoder=self._encoder)
        started = time.perf_counter()
        retriever = WindowRetriever(job.content, job.scope, window, make_index)
        seconds, nbytes = time.perf_counter() - started, retriever.index.nbytes
        return ask, {"seconds": seconds, "stored_bytes": nbytes, "index_bytes": nbytes}

    def _gold(self, job: Job) -> tuple[Asker, dict]:
        return lambda question: (None, self._answer_from(job.text.gold_passage(question), question)), {}

    def _answer_from(self, excerpt: str, question: Question) -> Reply:
        """With full attention, and in the prompt that a long text gets."""
        kept = {key: getattr(self.config, key) for key in ("conv_type", "chat_template_kwargs", "allow_unlisted")}
        patch_model(self.model, type="origin", **kept)
        document = Document.read(self.model, self.tokenizer, excerpt, progress=False)
        return document.ask(question.text, **self.limits, **GREEDY)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.options.embedding_model, self.options.embedding_prefixes, self.model.device)


def _evidence_scores(question: Question, found: Retrieval) -> dict[str, float]:
    scores = {f"recall@{budget}": evidence_recall(question.evidence, own) for budget, own in found.selected.items()}
    if len(question.evidence) > 1:
        scores |= {f"all@{budget}": float(scores[f"recall@{budget}"] == 1) for budget in found.selected}
    return scores | {"first_passage": float(evidence_recall(question.evidence, [found.first_passage]) > 0)}
