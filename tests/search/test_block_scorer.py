"""The hook for a user's own block scoring, against the naive model."""

import hashlib
import json

import pytest
import torch

from benchmark import pred
from benchmark.recall.__main__ import main as recall
from infllm_plus import (
    ConfigError,
    Document,
    InputError,
    MemoryCache,
    NotFiniteError,
    load_config,
    load_model,
    patch_model,
)
from infllm_plus.config.scorers import VARIABLE, _run
from infllm_plus.document import identity, storage
from infllm_plus.question_sets.facts import default_haystack
from infllm_plus.search import scorer as hook
from tests.support.naive import NaiveModel
from tests.support.runs import assert_close, feed, in_calls, naive_in_calls, patched
from tests.support.tiny import TINY, random_ids, save_tiny_checkpoint, tiny_model

SCORERS = """
import torch
from os import getcwd
calls = []
def earliest(queries, keys, layer):
    calls.append(layer)
    return -1.0 - torch.arange(sum(map(len, keys)))
BLOCK_SCORERS = {"earliest": earliest}
"""


class NaiveMeanKey(NaiveModel):
    """A scorer's blocks come with their neighbours, are never repositioned, and keep their best score in a renewal."""

    def _mean_key(self, start, end):
        total = 0
        for layer in self.host.layers:
            queries = layer.rotate(layer.queries[:, start:end], self.sizes.n_local - 1)
            logits = queries @ layer.rotate(layer.keys, 0).mT * layer.scaling
            total = total + torch.stack([logits[..., b].mean(-1) for b in self._evicted()], -1).softmax(-1).sum(0)
        return total.amax(0)

    def _question_scores(self, start, end, fading):
        return self._mean_key(start, end)

    def _renewed_scores(self, first_asking):
        scores, asked = self._mean_key(first_asking, self.seen), self.prompt_scores
        return torch.cat([scores[: len(asked)].maximum(asked), scores[len(asked) :]])

    def _top_block(self, fading):
        return None

    def _best_blocks(self, scores):
        runs = [(best, best - 1, best + 1) for best in super()._best_blocks(scores)]
        return list(dict.fromkeys(block for run in runs for block in run if 0 <= block < len(scores)))


def mean_key(queries, keys, layer):
    return torch.cat([torch.einsum("hgqf,bhf->bhgq", queries, tile.mean(2)) for tile in keys]).softmax(0).sum((1, 2))


@pytest.fixture
def scorers(tmp_path, monkeypatch):
    (path := tmp_path / "scorers.py").write_text(SCORERS)
    monkeypatch.setenv(VARIABLE, str(path))
    return path


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = save_tiny_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=256)
    return {"path": str(folder), "dtype": "float32", **TINY}


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_scorer_gives_the_scores_and_logits_of_its_definition(family):
    options = {"retrieval_layers": (0, 1), "renew_every": 4, "renew_queries": 2, "renew_early": False}
    ids, calls = random_ids(170), [160] + [1] * 10
    naive = NaiveMeanKey(tiny_model(family), **TINY, **options)
    cache = MemoryCache(model := patched(family=family, block_scorer=mean_key, **options))
    with cache.trace() as trace:
        assert_close(in_calls(model, ids, calls, cache), naive_in_calls(naive, ids, calls))
    assert len(trace) == 3
    for record, (_, blocks), scores in zip(trace, naive.selections, naive.scores, strict=True):
        assert_close(torch.tensor(record.scores), scores[blocks])


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_tiles_are_bounded_copies_that_can_be_read_twice(monkeypatch, kv_dtype):
    monkeypatch.setattr(hook, "TOKENS_IN_A_TILE", 16)
    seen = set()

    def overwriting(queries, keys, layer):
        scores = mean_key(queries, keys, layer)
        seen.update((layer, tile.zero_().dtype, *tile.shape) for tile in keys)
        queries.zero_()
        return scores

    ids = random_ids(204)
    expected = patched(block_scorer=mean_key, kv_dtype=kv_dtype)(ids).logits
    assert torch.equal(patched(block_scorer=overwriting, kv_dtype=kv_dtype)(ids).logits, expected)
    assert seen and seen <= {(1, torch.float32, blocks, 2, 8, 16) for blocks in (1, 2)}


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda scores: scores.T, ConfigError, r"\[8, 15\] in layer 1.*here \[15\] or \[15, 8\]"),
        (lambda scores: scores[1:, 0], ConfigError, r"\[14\] in layer 1"),
        (lambda scores: None, ConfigError, "returned NoneType"),
        (lambda scores: scores * torch.nan, NotFiniteError, "block_scorer returned NaN"),
        (lambda scores: scores - torch.inf, NotFiniteError, "block_scorer returned NaN or infinity"),
    ],
)
def test_bad_scores_are_refused(spoil, error, message):
    with pytest.raises(error, match=message):
        patched(block_scorer=lambda *given: spoil(mean_key(*given)))(random_ids(170))


def test_a_name_in_yaml_picks_from_the_users_file(scorers, tmp_path):
    (tmp_path / "mine.yaml").write_text("model:\n  block_scorer: earliest\n")
    cache = MemoryCache(model := patch_model(tiny_model(), tmp_path / "mine.yaml", **TINY))
    with cache.trace() as trace:
        feed(model, cache, random_ids(170))
    assert list(trace[0].ranges) == [(4, 12), (12, 20), (20, 28)]
    for name in ("latest", "getcwd", "os.getcwd", f"{scorers}:earliest"):
        with pytest.raises(ConfigError, match="choose from: earliest"):
            load_config(block_scorer=name)


def test_a_config_alone_loads_no_code(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nscore = print")
    for value in ("theirs.score", "theirs:score", tmp_path / "theirs.py", "!!python/name:theirs.score ''", "[3]"):
        (tmp_path / "theirs.yaml").write_text(f"block_scorer: {value}\n")
        with pytest.raises(ConfigError):
            load_config(tmp_path / "theirs.yaml")
    monkeypatch.setenv(VARIABLE, str(tmp_path / "theirs.py"))
    load_config("smollm2")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "No such file"), ("def (", "SyntaxError"), ("", "no scorers"), ("BLOCK_SCORERS = {'a': 1}", "no scorers")],
)
def test_a_bad_file_of_scorers_is_named(scorers, source, message):
    scorers.unlink() if source is None else scorers.write_text(source)
    with pytest.raises(ConfigError, match=message):
        load_config(block_scorer="a")


def test_a_saved_document_serves_any_scorer_and_chooses_no_code(scorers, settings, tmp_path):
    Document.read(*load_model(settings), default_haystack()[:400]).save(tmp_path / "saved")
    answer = Document.load(tmp_path / "saved", *load_model(settings, block_scorer="earliest")).ask("Why?", 2)
    assert answer.passages[0].selected and answer.passages[0].score < 0

    saved = storage.read_manifest(tmp_path / "saved")["identity"]
    wanted = {"block_scorer": "earliest", "trust_remote_code": True}
    for edit in (wanted, {"model": wanted}, {f"model.{key}": value for key, value in wanted.items()}):
        config = load_config(identity.config_of(saved | {"settings": saved["settings"] | edit}))
        assert config.block_scorer is None and not config.trust_remote_code


@pytest.mark.parametrize("benchmark", ["pred", "recall"])
def test_benchmarks_run_and_record_a_scorer_and_do_not_resume_under_an_edit(scorers, settings, tmp_path, benchmark):
    sizes = {"n_local": 96, "block_size": 16, "exc_block_size": 64}
    (tmp_path / "mine.yaml").write_text(json.dumps(settings | sizes | {"block_scorer": "earliest"}))
    (data := tmp_path / "longbench").mkdir()
    (data / "dataset2prompt.json").write_text(json.dumps({"hotpotqa": "{context}|{input}"}))
    (data / "dataset2maxlen.json").write_text(json.dumps({"hotpotqa": 2}))
    (data / "hotpotqa.jsonl").write_text(json.dumps({"context": "ab " * 150, "input": "?", "answers": ["a"]}))
    main, record, options = {
        "pred": (pred.main, "run.json", ["--datasets=hotpotqa", f"--data_dir={tmp_path}"]),
        "recall": (recall, "recall.jsonl", ["--methods=config", "--lengths=600", "--questions=1"]),
    }[benchmark]
    options += [f"--config_path={tmp_path / 'mine.yaml'}", f"--output_dir_path={tmp_path / 'out'}"]

    main(options)
    assert _run(str(scorers)).scorers["earliest"].__globals__["calls"]
    written = (tmp_path / "out" / record).read_text()
    assert '"earliest"' in written and hashlib.sha256(scorers.read_bytes()).hexdigest() in written

    scorers.write_text(SCORERS.replace("-1.0 -", ""))
    _run.cache_clear()  # As in a new process.
    with pytest.raises((ConfigError, InputError), match="block_scorer_sha256"):
        main(options)
