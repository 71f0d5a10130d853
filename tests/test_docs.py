"""Every relative link and anchor in the README, the security policy and the manual leads somewhere.

The messages that the troubleshooting page quotes are in the source.
"""

import ast
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
INDEX = ROOT / "docs/README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them: a heading that repeats gets a number."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    words = (re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{word}-{n}" if n else word for word, count in Counter(words).items() for n in range(count)}


def links(page):
    """Yield each relative link with its file and anchor."""
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        parts = urlsplit(link)
        if not parts.scheme:
            yield link, (page.parent / unquote(parts.path)).resolve() if parts.path else page, parts.fragment


def broken(page):
    return [
        link
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target))
    ]


@pytest.mark.parametrize(
    "page", [README, ROOT / "SECURITY.md", *MANUAL], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    assert broken(page) == []


def test_the_readme_links_the_index_and_the_index_every_page():
    assert INDEX.resolve() in {target for _, target, _ in links(README)}
    assert {page.resolve() for page in MANUAL if page != INDEX} <= {target for _, target, _ in links(INDEX)}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "# The `--json` flag\n```sh\n# comment\n[code](b.md)\n```\n"
        "[good](a.md#the---json-flag) [`file`](b.md) [anchor](#comment) [outside](https://example.com/b.md)\n"
    )
    assert broken(page) == ["b.md", "#comment"]


def test_the_messages_in_the_troubleshooting_tables_are_in_the_source():
    files = [file for package in ROOT.glob("*/__init__.py") for file in package.parent.rglob("*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant)).lower()
    cells = re.findall(r"^\| ([^|]+) \|", prose(ROOT / "docs/troubleshooting.md"), re.MULTILINE)
    quoted = [part.strip() for each in re.findall(r"`([^`]+)`", " ".join(cells)) for part in each.split("…")]
    assert len(quoted) > 20
    assert [part for part in quoted if part.lower() not in source] == []
