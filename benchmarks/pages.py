"""Fills in the generated parts of Markdown pages."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
CPU_PAGE = ROOT / "benchmarks" / "cpu" / "README.md"
MODELLED_PAGE = ROOT / "benchmarks" / "modelled" / "README.md"


def filled(page: Path, parts: Mapping[str, Iterable[str]]) -> str:
    """The page with each part's lines between its `<!-- name -->` and `<!-- /name -->`.

    A part whose markers are missing gets a new section at the end.
    """
    text = page.read_text(encoding="utf-8")
    for name, lines in parts.items():
        if f"<!-- {name} -->" not in text:
            text += f"\n### {name}\n\n<!-- {name} -->\n<!-- /{name} -->\n"
        before, _, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*)(?=<!-- /{name} -->)", text)
        text = before + "".join(f"{line}\n" for line in lines) + after
    return text


def write(pages: Mapping[Path, str]) -> None:
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")


def stale(pages: Mapping[Path, str]) -> list[str]:
    return [str(path) for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
