"""Links in the manual, and the pages that messages and comments name, lead somewhere."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *ROOT.glob("docs/*.md")]
SOURCES = ("infllm_plus/**/*.py", "benchmark/**/*.py", "examples/*.py", "scripts/*.*", "configs/*.yaml")


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


def test_links_between_pages():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    assert links and [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_pages_that_the_code_names():
    texts = (path.read_text(encoding="utf-8") for pattern in SOURCES for path in ROOT.glob(pattern))
    links = {link for text in texts for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", text)}
    assert links and [link for link in links if not leads_somewhere(ROOT / "README.md", link)] == []
