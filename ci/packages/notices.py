#!/usr/bin/env python3
"""Prints the licences of what is linked into a package: each crate's terms, and then each text once."""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

NOTICE = re.compile(r"(licen[cs]e|copying|copyright|notice)([-_].*|\.md|\.txt)?", re.IGNORECASE)


def cargo(*arguments: str) -> str:
    return subprocess.run(["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


def linked_crates(package: str, triple: str) -> list[dict[str, Any]]:
    tree = cargo("tree", f"--package={package}", f"--target={triple}", "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = json.loads(cargo("metadata", "--format-version=1", f"--filter-platform={triple}"))["packages"]
    return [crate for crate in crates if crate["source"] and (crate["name"], f"v{crate['version']}") in linked]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="a crate of the workspace")
    parser.add_argument("triple", help="the target that it is built for")
    parser.add_argument("others", nargs="*", metavar="NAME=FILE", help="the notice of something that is not a crate")
    arguments = parser.parse_args()

    lines = ["lanefuse is linked with Rust's standard library (MIT OR Apache-2.0), and with the following.\n"]
    owners = defaultdict(set)
    for crate in linked_crates(arguments.package, arguments.triple):
        if not crate["license"]:
            sys.exit(f"{crate['name']} names no licence, so check whether it may be shipped")
        lines.append(f"{crate['name']} {crate['version']}: {crate['license']}, {crate['repository'] or 'crates.io'}")
        # Crates keep the notices of the C code that they bundle in its own folder.
        for path in Path(crate["manifest_path"]).parent.rglob("*"):
            if NOTICE.fullmatch(path.name) and path.is_file():
                owners[path.read_text("utf-8").strip()].add(crate["name"])
    for name, file in (other.split("=", 1) for other in arguments.others):
        lines.append(f"{name}: see below")
        owners[Path(file).read_text("utf-8").strip()].add(name)
    for names, text in sorted((sorted(names), text) for text, names in owners.items()):
        lines += ["", "=" * 80, ", ".join(names), "=" * 80, text]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
