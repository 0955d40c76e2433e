#!/usr/bin/env python3
"""Checks the rules of docs/architecture.md: each folder uses only those below it, and the engine spells no flag."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
# Each crate's folders, from the top floor down.
FLOORS = {
    "src": "tools verify ops runtime tensor device dispatch driver params",
    "engine/src": "api loader export train generate model data files reply text hub architecture formats system",
    "cli/src": "commands server",
}
FAMILIES = ROOT / "engine/src/architecture/families"


def code_of(file: Path) -> str:
    """Without comments, and without the unit tests at its end."""
    return re.sub(r"^\s*//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0], flags=re.MULTILINE)


def upward_imports(source: str, floors: list[str]) -> Iterator[str]:
    for folder in sorted(path for path in (ROOT / source).iterdir() if path.is_dir()):
        if folder.name not in floors:
            yield f"{folder} has no floor; add it to this script and to docs/architecture.md"
            continue
        above = floors[: floors.index(folder.name)]
        for file in (file for file in folder.rglob("*.rs") if file.name != "tests.rs"):
            paths = " ".join(re.findall(r"\bcrate::(\w+|\{[^}]*\})", code_of(file)))
            yield from (f"{file} uses {name}, which is above it" for name in above if re.search(rf"\b{name}\b", paths))


def engine_faults() -> Iterator[str]:
    families = "|".join(file.stem for file in FAMILIES.glob("*.rs") if file.stem != "mod")
    for file in (ROOT / "engine/src").rglob("*.rs"):
        code = code_of(file)
        yield from (f"{file} spells {flag}; use a Setting" for flag in re.findall(r'[ "(`](--[a-z][a-z-]*)', code))
        if file.parent != FAMILIES and re.search(rf'family(\.name)? *[!=]= *"({families})"', code):
            yield f"{file} asks which family a model is; make that a setting of the family"


def main() -> None:
    faults = [fault for source, floors in FLOORS.items() for fault in upward_imports(source, floors.split())]
    sys.exit("\n".join([*faults, *engine_faults()]) or None)


if __name__ == "__main__":
    main()
