#!/usr/bin/env python3
"""Checks that each relative link in the Markdown files leads to a file, and to a heading if it has an anchor."""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent


def prose_of(page: Path) -> str:
    """Without its code blocks, whose comments would look like headings."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page: Path) -> list[str]:
    """The anchors that GitHub gives to its headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            yield f"{page.relative_to(ROOT)} links to {link}, but there is no such file"
        elif anchor and target.suffix == ".md" and anchor not in anchors_of(target):
            yield f"{page.relative_to(ROOT)} links to {link}, but there is no such heading"


def main() -> None:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.md"]
    pages = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    sys.exit("\n".join(fault for page in pages for fault in broken_links(ROOT / page)) or None)


if __name__ == "__main__":
    main()
