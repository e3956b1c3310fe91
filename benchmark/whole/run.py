"""Put every case to every method, skipping what the journal already holds."""

import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from itertools import chain

import torch
from tqdm import tqdm

from benchmark.bm25 import LexicalIndex
from benchmark.provenance import describe_config, describe_environment
from benchmark.questions.windows import WindowRetriever
from benchmark.setups import read_haystack
from benchmark.whole import cases, people
from benchmark.whole.journal import Journal
from benchmark.whole.texts import tokenize, unread_document
from infllm_plus import Config, Document, load_model, patch_model
from infllm_plus.config import load_config
from infllm_plus.document import Answer
from infllm_plus.document.answering import Answering
from infllm_plus.engine.patch import require_patch
from infllm_plus.files.json_files import digest, field, read_rows
from infllm_plus.generation import Loop, chat_prompt
from infllm_plus.text.messages import turns
from infllm_plus.text.prompt import PromptFormat

_SHORT_ANSWER_TOKENS = 48
_BM25_WINDOW, _BM25_TOKENS = 96, 256
_QUESTION_TOKENS = 64  # Of the model's window, kept free for the question and the template.


class Run:
    def __init__(self, options: Namespace, config: Config, journal: Journal) -> None:
        self.options, self.config, self.journal = options, config, journal
        self.haystack = read_haystack(options.haystack)
        self.settings = {name: vars(options)[name] for name in ("seed", "records", "list_spacing", "answer_tokens")}
        if {"list", "mentions"} & {*options.tasks}:
            self.settings["haystack"] = digest(self.haystack)
        if "support" in options.tasks:
            self.settings["cut_every"] = options.cut_every
        self.methods = {"whole": describe_config(config)}
        journal.check(self.settings, self.methods)
        if options.threads:
            torch.set_num_threads(options.threads)
        self.model, self.tokenizer = load_model(config)

    def execute(self) -> None:
        options, tokenizer, limit = self.options, self.tokenizer, self.options.limit
        self.journal.begin(self.settings, self.methods, **describe_environment(self.model))
        self._clock = time.process_time()
        asked = {
            "summaries": cases.summaries(options.data_dir, limit),
            "list": cases.planted_lists(
                tokenizer, self.haystack, options.list_tokens, options.list_spacing, options.seed
            ),
            "mentions": cases.mentions(tokenizer, self.haystack, options.mention_tokens, limit),
            "records": cases.records(options.data_dir, options.records, options.seed, limit),
        }
        for task in options.tasks:
            if task in asked:
                self._ask(task, asked[task])
            else:
                self._route() if task == "routing" else self._check_support()

    def _ask(self, task: str, asked: Iterable[cases.Case]) -> None:
        for case in asked:
            for method in self.options.methods:
                if not self.journal.has(task, case.set, method, case.name):
                    self._clock = time.process_time()
                    reply = self._answer(method, case.text, case.question).text
                    self._add(task, case.set, method, case.name, case.question, reply, case.score(reply))

    def _answer(self, method: str, text: str, question: str) -> Answer:
        limit = self.options.answer_tokens
        if method == "whole":
            return unread_document(self.model, self.tokenizer, text).ask(question, limit)
        if method == "passages":
            return Document.read(self.model, self.tokenizer, text).ask(question, limit, scope="passages")
        # The middle is cut out, as LongBench does it, and the rest is read with full attention.
        half = (require_patch(self.model).trained_window - limit - _QUESTION_TOKENS) // 2
        if len(starts := tokenize(self.model, self.tokenizer, text).starts) > 2 * half:
            text = text[: starts[half]] + text[starts[-half] :]
        patch_model(self.model, load_config(self.config, type="origin"))
        try:
            return Document.read(self.model, self.tokenizer, text).ask(question, limit, scope="passages")
        finally:
            patch_model(self.model, self.config)

    def _route(self) -> None:
        for name, measure, text, questions in tqdm(chain(self._whole_requests(), self._local_questions()), "Routing"):
            if left := [own for own in questions if not self.journal.has("routing", name, "whole", own[0])]:
                document = unread_document(self.model, self.tokenizer, text)
                self._clock = time.process_time()
            for number, question in left:
                scope = document.scope_of(question)
                self._add("routing", name, "whole", number, question, scope, {measure: float(scope == "whole")})

    def _whole_requests(self) -> Iterator[tuple[str, str, str, list[tuple[str, str]]]]:
        """Each is the set's name, the measure, a text, and numbered questions about it."""
        summaries = list(cases.summaries(self.options.data_dir, self.options.limit))
        for case in summaries:
            yield f"{case.set} (whole)", "whole_caught", case.text, [(case.name, case.question)]
        path = self.options.requests
        requests = [field(row, place, ["request"]) for place, row in read_rows(path)][: self.options.limit]
        yield path.name, "whole_caught", summaries[0].text, [(own, own) for own in requests]

    def _local_questions(self) -> Iterator[tuple[str, str, str, list[tuple[str, str]]]]:
        for name in people.SETS:
            texts = people.texts_of(self.options.data_dir, name, self.tokenizer)
            for text in texts:
                wanted = [own for own in text.questions if not self.options.limit or own.index < self.options.limit]
                yield name, "local_misrouted", text.body, [(str(own.index), own.text) for own in wanted]

    def _check_support(self) -> None:
        method = "bm25" if self.options.bm25 else "passages"
        for name in people.WITH_SHORT_ANSWERS:
            texts = people.texts_of(self.options.data_dir, name, self.tokenizer)
            sample = people.with_and_without_evidence(
                texts, self.options.seed, self.options.limit, self.options.cut_every
            )
            left = (own for own in sample if not self.journal.has("support", name, method, str(own.question.index)))
            for asked, answer in tqdm(self._from_bm25(left) if self.options.bm25 else self._from_search(left), name):
                scores, question = people.score_support(asked, answer), asked.question
                self._add("support", name, method, str(question.index), question.text, answer.text, scores)

    def _from_search(self, sample: Iterable[people.Asked]) -> Iterator[tuple[people.Asked, Answer]]:
        """Each cut text is a document of its own, so this suits a type that reads nothing ahead."""
        for asked in sample:
            document = Document.read(self.model, self.tokenizer, asked.text, progress=False)
            yield asked, document.ask(asked.question.text, _SHORT_ANSWER_TOKENS, scope="passages")

    def _from_bm25(self, sample: Iterable[people.Asked]) -> Iterator[tuple[people.Asked, Answer]]:
        """The passages stand in for the document, and the questions share batches."""
        form = PromptFormat(self.tokenizer, self.config.conv_type, None, self.config.chat_template_kwargs)
        waiting = {}

        def requests() -> Iterator:
            for asked in sample:
                whole, question = tokenize(self.model, self.tokenizer, asked.text), asked.question.text
                retriever = WindowRetriever(whole, (0, len(whole.ids)), _BM25_WINDOW, LexicalIndex)
                content = tokenize(self.model, self.tokenizer, retriever.retrieve(question, (), _BM25_TOKENS)[1])
                prompt = chat_prompt(form, require_patch(self.model).sizes, turns(question), content)
                answering = Answering(self.model, content, prompt, {"max_new_tokens": _SHORT_ANSWER_TOKENS})
                waiting[answering.request] = asked, answering
                yield answering.request

        for request in Loop(self.model, self.tokenizer).generate(requests()):
            asked, answering = waiting.pop(request)
            yield asked, answering.answer()

    def _add(self, task: str, name: str, method: str, case: str, question: str, reply: str, scores: dict) -> None:
        started, self._clock = self._clock, time.process_time()
        key = {"task": task, "set": name, "method": method, "case": case}
        seconds = round(self._clock - started, 4)
        self.journal.add(kind="case", **key, question=question, reply=reply, scores=scores, cpu_seconds=seconds)
