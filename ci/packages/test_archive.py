"""What every archive holds, and what it must not."""

import hashlib
import os
import re

from program import ROOT

MOST_BYTES = 40_000_000


def test_it_is_small_and_has_its_checksum(given):
    assert given.stat().st_size < MOST_BYTES
    line = f"{hashlib.sha256(given.read_bytes()).hexdigest()}  {given.name}"
    assert line in given.with_name("SHA256SUMS").read_text().splitlines()


def test_it_holds_the_licences_the_manual_and_the_completions(binary):
    def read(name):
        return (binary.parent / name).read_text("utf-8")

    for name in ["README.md", "LICENSE-MIT", "LICENSE-APACHE", "docs/training.md", "examples/recipes/lora.toml"]:
        assert read(name) == (ROOT / name).read_text("utf-8")
    for name in ["lanefuse.bash", "_lanefuse", "lanefuse.fish", "lanefuse.ps1"]:
        assert "lora-dropout" in read(f"completions/{name}")
    assert all(text in read("THIRD-PARTY-NOTICES.txt") for text in ["\ntokenizers ", "\nring ", "Zstandard"])


def test_no_file_names_a_folder_of_the_build_machine(binary, lanefuse):
    # A folder that is a single word, such as /target, could be any text's.
    folders = [os.fsencode(folder) for folder in os.environ["LANEFUSE_BUILD_FOLDERS"].split(":") if "/" in folder[1:]]
    assert folders
    # The kernels are compressed in the binary, where a search would miss them.
    lanefuse.run("kernels", "--gfx=all", "--dump=objects")
    kernels = list((lanefuse.folder / "objects").rglob("*"))
    assert kernels
    for path in filter(os.path.isfile, [*binary.parent.rglob("*"), *kernels]):
        assert re.findall(b"(?:%b)[!-~]{0,80}" % b"|".join(map(re.escape, folders)), path.read_bytes()) == [], path


def test_it_has_kernels_for_every_target(installed):
    listed = set(re.findall(r'"(gfx\w+)"', (ROOT / "src/targets.rs").read_text()))
    built = {entry["target"] for entry in installed.json("kernels", "--gfx=all")["targets"] if entry["kernels"]}
    assert {target for target in built if target.startswith("gfx")} == listed
