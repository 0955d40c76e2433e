"""The Linux wheel's native module, with a stand-in for the HIP runtime."""

import re
import subprocess
import sys
import zipfile

from program import ROOT

OPEN_THE_GPU = "import ctypes, _native; ctypes.CDLL('./libamdhip64.so'); _native.Device('hip:0')"


def test_it_has_kernels_for_every_target(given, tmp_path):
    with zipfile.ZipFile(given) as wheel:
        (tmp_path / "_native.abi3.so").write_bytes(wheel.read("lanefuse/_native.abi3.so"))

    def opens(target):
        source = ROOT / "cli/tests/cli/hip.c"
        subprocess.check_call(["cc", "-shared", "-fPIC", f'-DGFX="{target}"', source, "-olibamdhip64.so"], cwd=tmp_path)
        return subprocess.call([sys.executable, "-c", OPEN_THE_GPU], cwd=tmp_path) == 0

    listed = set(re.findall(r'"(gfx\w+)"', (ROOT / "src/targets.rs").read_text()))
    assert set(filter(opens, listed | {"gfx803"})) == listed
