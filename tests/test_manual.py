"""The manual's examples run, and whatever a page or a comment refers to exists."""

import functools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
FOLDERS = (
    ".ci",
    "benchmarks",
    "csrc",
    "docs",
    "examples",
    "kernels",
    "pypto_ops",
    "scripts",
    "tests",
)
PATHS = sorted([*ROOT.iterdir(), *(p for each in FOLDERS for p in (ROOT / each).rglob("*"))])
PAGES = [path for path in PATHS if path.suffix == ".md"]
SOURCE_SUFFIXES = {".py", ".pyi", ".cpp", ".h", ".hpp", ".toml", ".txt", ".sh", ""}
SOURCES = [path for path in PATHS if path.suffix in SOURCE_SUFFIXES and path.is_file()]
FOLDER_NAMES = {part for path in PATHS for part in path.relative_to(ROOT).parts[:-1]}
# Folders of PyPTO's repository, which begin like ours.
FOREIGN = "docs/zh/", "docs/api/"
# The other pages of docs/ show fragments of programs, or have tests of their own.
RUNNABLE = [
    ROOT / "README.md",
    *(ROOT / "docs" / f"{task}.md" for task in ("serving", "fine-tuning")),
    *sorted((ROOT / "docs" / "ops").glob("*.md")),
]


def name(page):
    return str(page.relative_to(ROOT))


@functools.cache
def blocks(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inlines(page):
    return [token for block in blocks(page) for token in block.children or ()]


def examples(page):
    return [block.content for block in blocks(page) if block.info == "python"]


def anchors(page):
    """The anchors that GitHub makes for a page's headings. A repeated one gets a number."""
    seen = Counter()
    for opening, heading in zip(blocks(page), blocks(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(t.content for t in heading.children if t.type in ("text", "code_inline"))
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def has(target, anchor):
    return target.exists() and (
        not anchor or (target.suffix == ".md" and anchor in anchors(target))
    )


def broken_links(page):
    for token in inlines(page):
        if link := token.attrs.get("href") or token.attrs.get("src"):
            url = urlsplit(unquote(link))
            if not url.scheme and not has(page.parent / (url.path or page.name), url.fragment):
                yield link


def is_ours(path):
    """Whether a path begins with a folder of this repository, at any depth."""
    return path.partition("/")[0] in FOLDER_NAMES and not path.startswith(FOREIGN)


def ending_with(path):
    return [each for each in PATHS if each.as_posix().endswith("/" + path.rstrip("/"))]


def missing_paths(page):
    spans = " ".join(token.content for token in inlines(page) if token.type == "code_inline")
    paths = [word for word in spans.split() if re.fullmatch(r"[\w.-]+(/[\w.-]*)+", word)]
    return [path for path in paths if is_ours(path) and not ending_with(path)]


def missing_pages(source):
    text = source.read_text(encoding="utf-8", errors="replace")
    for path, anchor in re.findall(r"(?<![\w/.{}-])([\w./-]*\w\.md)\b(?:#([\w-]+))?", text):
        if path.startswith("."):
            candidates = [source.parent / path]
        elif "/" not in path or is_ours(path):
            candidates = ending_with(path)
        else:
            continue
        if not any(has(page, anchor) for page in candidates):
            yield f"{path}#{anchor}".rstrip("#")


@pytest.mark.parametrize("page", [page for page in RUNNABLE if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec(compile("\n".join(examples(page)), name(page), "exec"), scope)
    assert "torch" in scope


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_paths_exist(page):
    assert [*broken_links(page), *missing_paths(page)] == []


def test_pages_that_the_source_names_exist():
    others = [source for source in SOURCES if source != Path(__file__)]
    assert [(name(source), page) for source in others for page in missing_pages(source)] == []


def test_the_checks_find_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b_c`, d\n## Again\n## Again\n```sh\n# comment\n```\n"
        "[good](#a-b_c-d) [good](page.md#again-1) [good](https://example.org/#x) `[code](#x)`\n"
        "[bad](#comment) [bad](#again-2) ![bad](gone.svg)\n"
        "`pytest tests/conftest.py` `sim/_cache.py` `and/or` `pytest tests/gone.py` `sim/gone/`\n"
    )
    assert list(broken_links(page)) == ["#comment", "#again-2", "gone.svg"]
    assert missing_paths(page) == ["tests/gone.py", "sim/gone/"]
    source = tmp_path / "source.py"
    source.write_text("# ./page.md#again, docs/ascend.md, docs/gone.md, ascend.md#gone, other/x.md")
    assert list(missing_pages(source)) == ["docs/gone.md", "ascend.md#gone"]
