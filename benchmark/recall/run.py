"""Run every method on every text, skipping what the journal already holds."""

import hashlib
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from tqdm import tqdm

from benchmark.prediction.answering import length_limit
from benchmark.provenance import describe_config, describe_environment, describe_heads
from benchmark.recall.answering import Answerer, Reply
from benchmark.recall.journal import Journal
from benchmark.recall.perplexity import SHORTEST_PROMPT, score_text
from benchmark.recall.tasks import PERPLEXITY, PROMPT_TASKS
from benchmark.recall.texts import Probe, Text, TextBuilder
from benchmark.setups import TYPES, Setup, model_settings, read_haystack
from infllm_plus.config import derive_sizes
from infllm_plus.engine.patch import patch_of, require_patch
from infllm_plus.errors import InputError
from infllm_plus.files.escaping import printable_name
from infllm_plus.hf.patch import patch_model, unpatch_model
from infllm_plus.index.sentences import spelling_of
from infllm_plus.loading import load_model
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS
from infllm_plus.text.tokens import leading_ids

TEXT_OPTIONS = ("seed", "questions_per_text", "ceiling_filler", "fork_steps", "score_last")


class Run:
    def __init__(self, options: Namespace, setups: Sequence[Setup], journal: Journal) -> None:
        self.options, self.setups, self.journal = options, setups, journal
        self.tasks = [task for task in options.tasks if task != PERPLEXITY]
        self.sharing = [task for task in self.tasks if options.shared_text and task not in PROMPT_TASKS]
        config, haystack = setups[0].config, read_haystack(options.haystack)
        self.settings = {
            **model_settings(setups),
            **{key: getattr(options, key) for key in TEXT_OPTIONS},
            "shared_text": self.sharing,
            "max_reasoning_tokens": options.max_reasoning_tokens,
            "haystack_sha256": hashlib.sha256(haystack.encode()).hexdigest(),
        }
        self.methods = {s.label: describe_config(s.config) if s.method in (*TYPES, "bm25") else {} for s in setups}
        journal.check(self.settings, self.methods)

        if options.threads:
            torch.set_num_threads(options.threads)
        self.model, self.tokenizer = load_model(config)
        self.trained_window = require_patch(self.model).trained_window
        self.builder = TextBuilder(
            self.tokenizer, config.conv_type, haystack, options.seed, config.chat_template_kwargs
        )
        budget = options.max_reasoning_tokens or DEFAULT_REASONING_TOKENS
        self.answerer = Answerer(
            self.model, self.tokenizer, config.conv_type, options.batch_size, options.fork_steps, budget
        )

    def execute(self) -> None:
        # Every text is built first, so that a bad option is refused before the hours of reading.
        jobs = [(setup, None, text) for setup in self.setups if setup.method == "ceiling" for text in self._ceilings()]
        readers = [setup for setup in self.setups if setup.method != "ceiling"]
        lengths = self.options.lengths if readers else []
        jobs += [(setup, length, text) for length in lengths for text in self._texts(length) for setup in readers]
        if PERPLEXITY in self.options.tasks:
            self.builder.require_haystack(max(lengths))
        probes = [probe for _, _, text in jobs for probe in text.token_spans]
        self.journal.check_questions({(probe.task, probe.index): probe.question.text for probe in probes})
        environment = describe_environment(self.model)
        self.journal.begin(self.settings, self.methods, dtype=str(self.model.dtype), **environment)
        for job in jobs:
            self._ask(*job)
        if PERPLEXITY in self.options.tasks:
            for length in lengths:
                for setup in readers:
                    self._score(setup, length)

    def _probes(self, task: str) -> list[list[Probe]]:
        """One list for each text. A text is always full, so a rerun with more questions finds the same texts."""
        size = self.options.questions_per_text
        return [self.builder.probes(task, range(n, n + size)) for n in range(0, self.options.questions, size)]

    def _texts(self, length: int) -> list[Text]:
        sharing = [self._probes(task) for task in self.sharing]
        groups: list[list[Probe]] = [sum(parts, []) for parts in zip(*sharing, strict=True)]
        groups += [probes for task in self.tasks if task not in self.sharing for probes in self._probes(task)]
        return [text for probes in groups for text in self.builder.long_text(probes, length).prompts()]

    def _ceilings(self) -> Iterator[Text]:
        for task in self.tasks:
            for probes in self._probes(task):
                text = self.builder.short_text(probes, self.options.ceiling_filler)
                if (needed := len(text.ids) + text.question_room) > self.trained_window:
                    raise InputError(
                        f"The ceiling of {task} needs {needed} tokens, and the model was trained on "
                        f"{self.trained_window}. Lower --questions_per_text or --ceiling_filler."
                    )
                yield from text.prompts()

    def _ask(self, setup: Setup, length: int | None, text: Text) -> None:
        probes = [
            probe
            for probe in text.token_spans
            if probe.index < self.options.questions
            and not self.journal.has(setup.label, probe.task, length, probe.index)
            and not (setup.via_ask and probe.task in PROMPT_TASKS)
        ]
        if not probes:
            return
        name = f"{setup.label}, {', '.join(dict.fromkeys(probe.task for probe in probes))}, {len(text.ids)} tokens"
        name = printable_name(name)
        started, points = time.perf_counter(), 0.0
        for reply in tqdm(self._replies(setup, length, text, probes), name, len(probes), leave=False, disable=None):
            probe, score = reply.probe, reply.probe.question.score(reply.text)
            points += score
            self.journal.add(
                kind="reply",
                method=setup.label,
                task=probe.task,
                length=length,
                index=probe.index,
                depth=text.token_spans[probe][0][0] / len(text.ids),
                question=probe.question.text,
                answers=probe.question.answers,
                reply=reply.text,
                score=score,
                **describe_heads(self.model),
                selected=reply.selected,
                reasoning_cut=reply.reasoning_cut,
            )
        tqdm.write(f"{name}: {points:.3g} of {len(probes)} in {time.perf_counter() - started:.0f} s")

    def _replies(self, setup: Setup, length: int | None, text: Text, probes: list[Probe]) -> Iterator[Reply]:
        self._switch_to(setup)
        if setup.method == "bm25":
            from benchmark.recall.bm25 import answer_by_bm25

            return answer_by_bm25(self.answerer, text, probes, derive_sizes(setup.config, self.trained_window))
        if setup.method == "unpatched":
            return self.answerer.unpatched(text.ids, probes)
        if setup.method == "ceiling":
            return self.answerer.on_forks(text, probes)
        limit = length_limit(setup.config.max_len, setup.method, self.trained_window)
        text = text.truncated(limit, setup.config.truncation)
        if setup.via_ask:
            return self.answerer.by_document(text, probes, setup.only_searches)

        def keep_notes(notes: list) -> None:
            self.journal.add(kind="reading", method=setup.label, task="reading", length=length, index=0, notes=notes)

        return self.answerer.on_forks(text, probes, keep_notes if self.options.by_position else None)

    def _score(self, setup: Setup, length: int) -> None:
        if not setup.has_likelihood or self.journal.has(setup.label, PERPLEXITY, length, 0):
            return
        self._switch_to(setup)
        ids = (leading_ids(self.tokenizer) + self.builder.haystack_ids)[:length]
        first_scored = max(SHORTEST_PROMPT, length - (self.options.score_last or length))
        losses, continuation = score_text(self.model, ids, first_scored, self.options.continuation)
        self.journal.add(
            kind="losses",
            method=setup.label,
            task=PERPLEXITY,
            length=length,
            index=0,
            losses=[round(loss, 5) for loss in losses],
            ending=self.tokenizer.decode(ids[-32:]),
            continuation=self.tokenizer.decode(continuation),
        )
        tqdm.write(f"{printable_name(setup.label)}, {PERPLEXITY}, {length} tokens: loss {fmean(losses):.3f}")

    def _switch_to(self, setup: Setup) -> None:
        if setup.method in TYPES:
            patch = require_patch(patch_model(self.model, setup.patch_config(self.trained_window)))
            # Unpatching forgets the tokenizer, and a result must not depend on which setup ran before it.
            patch.setup = replace(patch.setup, spelling=spelling_of(self.tokenizer))
        elif setup.method == "ceiling":
            # This equals the unpatched model, and answers a batch without copying its cache at every token.
            patch_model(self.model, type="origin", allow_unlisted=setup.config.allow_unlisted)
        elif patch_of(self.model):
            unpatch_model(self.model)
