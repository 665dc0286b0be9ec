"""The generated parts of the manual's pages."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def filled(page: Path, parts: Mapping[str, Iterable[str]]) -> str:
    """The page with each part's lines between its `<!-- name -->` and `<!-- /name -->`.

    A part that has no place yet gets a section at the end.
    """
    text = page.read_text(encoding="utf-8")
    for name, lines in parts.items():
        if f"<!-- {name} -->" not in text:
            text += f"\n## {name}\n\n<!-- {name} -->\n<!-- /{name} -->\n"
        before, _, after = re.split(f"(?s)(?<=<!-- {name} -->\n)(.*)(?=<!-- /{name} -->)", text)
        text = before + "".join(f"{line}\n" for line in lines) + after
    return text


def write(pages: Mapping[Path, str]) -> None:
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")


def stale(pages: Mapping[Path, str]) -> list[str]:
    return [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
