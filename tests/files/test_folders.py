import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from infllm_plus import InputError
from infllm_plus.files import read_files

pytestmark = pytest.mark.filterwarnings("ignore:Skipped")

FILES = [f"{folder}{name}" for folder in ("", "src/", "src/build/", "build/", "build/x/") for name in ("a.py", "b.log")]
PATTERNS = "*.log !b.log build/ !build/ /build build/* build/** !build/a.py /a.py src/a.py **/x * !*/ !*.py ! a\\ #a.py"


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, FILES):
        path.parent.mkdir(exist_ok=True)
        path.write_text("Text.")


def names(*paths, **options):
    return sorted(Path(source.name).as_posix() for source in read_files(paths, **options)[1])


def git(*arguments):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    command = ["git", "-c", f"core.excludesFile={os.devnull}", *arguments]
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.skipif(not shutil.which("git"), reason="git is the reference")
def test_a_folder_holds_what_git_would_list():
    git("init")
    rng = random.Random(0)
    for _ in range(100):
        rules = {
            file: rng.sample(PATTERNS.split(), 2) for file in (".git/info/exclude", ".gitignore", "src/.gitignore")
        }
        for file, lines in rules.items():
            Path(file).write_text("\n".join(lines))
        listed = sorted(set(git("ls-files", "--others", "--exclude-standard")) & set(FILES))
        for top in (".", "src"):
            if expected := [name for name in listed if Path(top) in Path(name).parents]:
                assert names(top) == expected, rules


def test_what_is_skipped_is_said_once_for_each_reason():
    Path(".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\nbuild/\r\n")
    Path(".env").write_text("A secret.")
    with pytest.warns(UserWarning) as caught:
        assert names(".") == ["a.py", "src/a.py"]
    assert [str(warning.message).replace(os.sep, "/") for warning in caught] == [
        "Skipped .env: it is hidden. Name it too, to have it read.",
        "Skipped b.log, build, src/b.log, src/build: each is ignored by git. Pass --no-ignore to have it read.",
    ]
    assert names(".", ignore=False) == sorted(FILES)


def test_what_is_named_is_read_though_it_is_ignored():
    Path(".git").mkdir()
    Path(".gitignore").write_text("build/\n*.log")
    assert names("b.log", exclude="*.log") == ["b.log"]
    assert names("build/x") == ["build/x/a.py", "build/x/b.log"]


def test_patterns_choose_among_the_files():
    assert names(".", include="*.py", exclude=["build/", "./a.py"]) == ["src/a.py"]
    assert names("src", include=["build", "/a.py"]) == ["src/a.py", "src/build/a.py", "src/build/b.log"]
    assert names("src", include="src/*.*", exclude="./src/b.log") == ["src/a.py"]
    with pytest.raises(InputError, match="and 5 more: each matches no --include"):
        names(".", include="*.rs")
    with pytest.raises(InputError, match="pattern is wrong"):
        names(".", exclude="a\\")


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")
def test_a_name_cannot_command_the_terminal_or_forge_a_line():
    name, shown = "x\x1b[2J\ny\u202e", r"x\x1b[2J\x0ay\u202e"
    Path(name).mkdir()
    Path(name, "a.txt").write_text("Text.")
    Path(name, "a.bin").write_bytes(bytes(9))
    with pytest.warns(UserWarning) as caught:
        text, (source,) = read_files(name)
    with pytest.raises(InputError) as raised:
        read_files(f"{name}/absent")
    assert source.name == f"{name}/a.txt"
    assert all(shown in str(said) for said in (text, caught[0].message, raised.value))
