"""What every wheel holds, and what it must not."""

import os
import re
import zipfile

import pytest

from program import ROOT
from test_archive import test_it_is_small_and_has_its_checksum  # noqa: F401 (pytest runs it on the wheel)


@pytest.fixture(scope="module")
def files(given):
    with zipfile.ZipFile(given) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def file_named(files, pattern):
    (content,) = (content for name, content in files.items() if re.fullmatch(pattern, name))
    return content


def test_it_holds_the_licences(files):
    for name in ["LICENSE-MIT", "LICENSE-APACHE"]:
        assert file_named(files, f".*/{name}") == (ROOT / name).read_bytes()
    assert all(text in files["lanefuse/THIRD-PARTY-NOTICES.txt"] for text in [b"\npyo3 ", b"Zstandard"])


def test_its_module_links_no_pytorch(files):
    module = file_named(files, r"lanefuse/_native.*\.(so|pyd)")
    assert re.findall(rb"(?:libtorch|libc10|torch_cpu|c10)\w*\.(?:so|dll)", module) == []


def test_no_file_names_a_folder_of_the_build_machine(files):
    folders = [os.fsencode(folder) for folder in os.environ["LANEFUSE_BUILD_FOLDERS"].split(":") if "/" in folder[1:]]
    assert folders
    for name, content in files.items():
        assert re.findall(b"(?:%b)[!-~]{0,80}" % b"|".join(map(re.escape, folders)), content) == [], name
