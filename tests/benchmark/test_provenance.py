import json
import shutil
import subprocess

import pytest

from benchmark.recall.journal import Journal
from infllm_plus import InputError
from infllm_plus.config.versions import source_commit
from infllm_plus.loading.revision import model_revision

COMMIT = "0123456789" * 4


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The folder that holds the package."""
    monkeypatch.setattr("infllm_plus.config.versions.__file__", str(tmp_path / "infllm_plus/config/versions.py"))
    return tmp_path


def test_a_hub_model_has_the_commit_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--some--model" / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(COMMIT)
    assert [model_revision(name) for name in ("some/model", str(snapshot))] == [COMMIT, COMMIT]
    assert [model_revision(name) for name in ("some/other", "")] == [None, None]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_checkout_has_its_commit_and_says_when_it_was_edited(root):
    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.run(["git", *author, *arguments], cwd=root, check=True, capture_output=True, text=True).stdout

    (root / "a.py").write_text("1")
    for command in (["init"], ["add", "."], ["commit", "--message", "Test"], ["tag", "--message", "One", "v1"]):
        git(*command)
    assert source_commit() == (commit := git("rev-parse", "HEAD").strip())
    (root / "a.py").write_text("22")
    assert source_commit() == f"{commit}-dirty"


def test_an_installed_package_has_the_commit_of_its_git_url(root):
    (record := root / "infllm_plus-1.0.dist-info").mkdir()
    assert source_commit() is None
    (record / "direct_url.json").write_text(json.dumps({"vcs_info": {"commit_id": COMMIT}}))
    assert source_commit() == COMMIT


def test_a_journal_measures_each_result_and_refuses_other_weights(tmp_path):
    (journal := Journal(tmp_path)).begin({}, {}, model_revision=COMMIT)
    for index, own in enumerate([{}, {"seconds": 77}]):
        journal.add(kind="reading", method="ours", task="reading", length=1, index=index, notes=[], **own)
    measured, given = Journal(tmp_path).results("reading")
    assert measured["seconds"] >= 0 and measured["peak_host_bytes"] > 1 << 20 and given["seconds"] == 77
    with pytest.raises(InputError, match=f"started with revision {COMMIT}"):
        Journal(tmp_path).begin({}, {}, model_revision="other")
