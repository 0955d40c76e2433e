"""The HIP path without PyTorch's build for ROCm. LANEFUSE_PREFIX is an emulator that gives a command a HIP device."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

PREFIX = shlex.split(os.environ.get("LANEFUSE_PREFIX", ""))


@pytest.mark.skipif(not PREFIX, reason="LANEFUSE_PREFIX is not set")
def test_raw_pointers_of_a_runtime_that_the_process_loaded_first():
    assert subprocess.run([*PREFIX, sys.executable, Path(__file__).with_name("raw_hip.py")]).returncode == 0
