"""The Windows wheel's native module, in conda-forge's Python for Windows under Wine, without PyTorch."""

import json
import shutil
import subprocess
import zipfile

import wine

SCRIPT = """
import array, json, sys
sys.path.insert(0, sys.argv[1])
import _native

def view(values, *shape):
    return values.buffer_info()[0], "f32", shape, (8, 8, 1)[:len(shape)] if len(shape) == 3 else (2, 1)

zeros, values = array.array("f", [0] * 16), array.array("f", [1] * 8 + [3] * 8)
out, log_sums = array.array("f", [0] * 16), array.array("f", [0] * 2)
inputs = [view(tensor, 2, 1, 8) for tensor in (zeros, zeros, values)]
cpu, results = _native.Device("cpu"), [view(out, 2, 1, 8), view(log_sums, 1, 2)]
_native.attention_forward(cpu, (inputs, None, None, 1.0, (None, 0), None), results)
try:
    _native.Device("hip:0")
except RuntimeError as error:
    print(json.dumps([list(out), str(error)]))
"""


def test_its_module_loads_computes_and_raises(given, tmp_path):
    python = tmp_path / "python"
    channel = ["--override-channels", "--channel=conda-forge", "--platform=win-64"]
    subprocess.run(
        ["micromamba", "create", "--yes", "--quiet", f"--prefix={python}", *channel, "python=3.10"], check=True
    )
    # On Linux, micromamba puts pip in a `lib` of its own, which Wine would take for Python's `Lib`.
    shutil.rmtree(python / "lib")
    with zipfile.ZipFile(given) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "home").mkdir()
    with wine.booted(tmp_path / "home") as environment:
        arguments = [wine.windows_path(tmp_path / name) for name in ("script.py", "site/lanefuse")]
        command = ["wine", python / "python.exe", *arguments]
        # Under Wine, Python starts only if all three of its streams are pipes.
        done = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    out, error = json.loads(done.stdout)
    assert out == [1] * 8 + [2] * 8
    assert "no HIP runtime was found" in error
