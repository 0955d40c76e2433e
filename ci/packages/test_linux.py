"""The Linux archive.

LANEFUSE_PREFIX   a command that gives its arguments a HIP device: an emulator, or `env` on a machine with a card
"""

import dataclasses
import os
import re
import shlex
import subprocess

import pytest

from program import ROOT, TRAIN

GLIBC = (2, 34)
PREFIX = shlex.split(os.environ.get("LANEFUSE_PREFIX", ""))


def test_it_needs_only_the_c_library_that_the_manual_names(binary):
    listing = subprocess.check_output([os.environ["LANEFUSE_OBJDUMP"], "--private-headers", binary], text=True)
    needed = set(re.findall(r"NEEDED +(\S+)", listing))
    assert needed <= {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "ld-linux-x86-64.so.2"}
    assert max((int(major), int(minor)) for major, minor in re.findall(r"GLIBC_(\d+)\.(\d+)", listing)) <= GLIBC


def test_no_kernel_of_any_target_spills(lanefuse):
    lanefuse.run("kernels", "--gfx=all", "--dump=objects")
    subprocess.run([ROOT / "ci/check_code_objects.py", lanefuse.folder / "objects"], check=True)


@pytest.mark.parametrize("device", ["sim:gfx1151", "hip"])
def test_a_gpu_trains_as_the_cpu_does(lanefuse, device):
    def losses(program, device):
        report = program.json(*TRAIN, f"--device={device}", "--dtype=bf16", "--max-steps=3", f"--output-dir={device}")
        return [entry["loss"] for entry in report["log_history"]]

    on_gpu = lanefuse
    if device == "hip":
        if not PREFIX:
            pytest.skip("LANEFUSE_PREFIX is not set")
        # The prefix may need a compiler, which the binary under it still does not get.
        launcher = [*PREFIX, "env", f"PATH={lanefuse.environment['PATH']}"]
        on_gpu = dataclasses.replace(lanefuse, launcher=launcher, environment=os.environ)
    expected = losses(lanefuse, "cpu")
    assert expected[2] < 0.8 * expected[0]
    assert losses(on_gpu, device) == pytest.approx(expected, rel=0.02)
