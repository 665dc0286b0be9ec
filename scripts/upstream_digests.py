"""Print the digests that some releases of transformers have, for the table in `upstream.py`.

python -m scripts.upstream_digests FOLDER...

Each folder holds one release, as `pip install --no-deps --target FOLDER transformers==VERSION`
leaves it. Give the oldest first. A star marks a digest that the table lacks.
"""

import argparse
import ast
from pathlib import Path
from typing import Any

from pypto_ops.patching.transformers.upstream import KNOWN, digest


def definition(file: Path, name: str) -> ast.FunctionDef | None:
    node: Any = ast.parse(file.read_text()) if file.exists() else None
    for part in name.partition(" of ")[0].split("."):
        node = next((n for n in getattr(node, "body", []) if getattr(n, "name", "") == part), None)
    return node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    folders = parser.parse_args().folders
    for name, known in KNOWN.items():
        found: dict[str, str] = {}
        for folder in folders:
            if tree := definition(folder / "transformers" / known.file, name):
                found.setdefault(digest(tree), folder.name)
        print(name)
        for each, release in found.items():
            print(f"  {each} {release}{'' if each in known.digests else ' *'}")


if __name__ == "__main__":
    main()
