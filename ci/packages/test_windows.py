"""What only Windows needs, under Wine."""

import contextlib
import dataclasses
import http.server
import json
import os
import pty
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest

import wine
from program import ANSWER, ASK, MODEL, OUTPUT, PATIENCE_SECONDS, ROOT, TRAIN, wait_until

HERE = Path(__file__).parent
SYSTEM_DLLS = {
    "advapi32",
    "bcrypt",
    "bcryptprimitives",
    "cfgmgr32",
    "crypt32",
    "gdi32",
    "kernel32",
    "ktmw32",  # The Kernel Transaction Manager, a part of Windows since Vista.
    "msvcrt",
    "ntdll",
    "oleaut32",
    "pdh",
    "powrprof",
    "psapi",
    "shell32",
    "user32",
    "userenv",
    "ws2_32",
}
EXPORT = ["export", "--model", MODEL, "--output", "modèle.gguf", "--overwrite"]


def build_hip(path, gfx, *flags):
    wine.build(ROOT / "cli/tests/cli/hip.c", path, f'-DGFX="{gfx}"', *flags)


def with_variables(program, **variables):
    return dataclasses.replace(program, environment={**program.environment, **variables})


def hip_target(program):
    return program.json("kernels", "--device=hip")["targets"][0]["target"]


@pytest.fixture
def system32(installed):
    """Where the display driver puts its libraries."""
    folder = wine.system32(Path(installed.environment["WINEPREFIX"]))
    yield folder
    for library in folder.glob("amdhip64*.dll"):
        library.unlink()


@contextlib.contextmanager
def held_open(program, name):
    holder = dataclasses.replace(program, binary=program.folder.parent / "hold.exe")
    wine.build(HERE / "hold.c", holder.binary, "-municode")
    with holder.start(name, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "held\n"
        yield
        process.communicate()


def test_it_imports_only_what_windows_has(binary):
    listing = subprocess.check_output([os.environ["LANEFUSE_OBJDUMP"], "--private-headers", binary], text=True)
    imported = set(re.findall(r"dll name: (\S+)\.dll", listing.lower()))
    assert "kernel32" in imported
    assert {name for name in imported if not name.startswith("api-ms-win-core-")} <= SYSTEM_DLLS


def test_the_display_drivers_newest_library_is_loaded(lanefuse, system32):
    assert "Install AMD's display driver" in lanefuse.refused("kernels", "--device=hip")
    for name, gfx in [("amdhip64.dll", "gfx1030"), ("amdhip64_6.dll", "gfx1100"), ("amdhip64_7.dll", "gfx1201")]:
        build_hip(system32 / name, gfx)
        assert hip_target(lanefuse) == gfx


def test_the_sdks_library_is_found_by_hip_path(lanefuse):
    sdk = lanefuse.folder / "HIP SDK é"
    build_hip(sdk / "bin/amdhip64_7.dll", "gfx1151")
    assert hip_target(with_variables(lanefuse, HIP_PATH=wine.windows_path(sdk))) == "gfx1151"


def test_no_library_comes_from_the_current_folder(lanefuse):
    for name in ["amdhip64_7.dll", "bin/amdhip64_7.dll", "nvcuda.dll"]:
        build_hip(lanefuse.folder / name, "gfx1151")
    for program in [lanefuse, with_variables(lanefuse, HIP_PATH="")]:
        assert "no HIP runtime was found" in program.refused("kernels", "--device=hip")
    assert "Install NVIDIA's driver" in lanefuse.refused("kernels", "--device=cuda")


def test_the_users_table_is_read_from_appdata(lanefuse, system32):
    build_hip(system32 / "amdhip64_7.dll", "gfx1151")
    (roaming,) = system32.parents[1].glob("users/*/AppData/Roaming")
    table = roaming / "lanefuse/dispatch/gfx1151-20cu.toml"
    table.parent.mkdir(parents=True)
    table.write_bytes(b'version = 1\r\n[[row]]\r\nop = "attention"\r\nvariant = "tile"\r\nsource = "estimated"\r\n')
    listing, _ = lanefuse.run("kernels", "--device=hip")
    table.unlink()
    assert re.search(r"row 1 of table C:\\users\\.+\\AppData\\Roaming\\lanefuse\\dispatch\\gfx1151-20cu.toml", listing)


def test_selftest_survives_each_fault_of_its_child_and_names_the_kernel(lanefuse, system32):
    build_hip(system32 / "amdhip64_7.dll", "gfx1151")
    output, log = lanefuse.run("selftest", "--device=hip", "--filter=column_sum", "--json", status=1)
    report = json.loads(output)
    faults = [case for case in report["cases"] if case["faulted"]]
    assert report["abandoned"] is None
    assert "amdhip64_7.dll, HIP 7.1" in output
    assert len(faults) > 1
    assert [case["kernel"] for case in faults] == re.findall(r"aborting in (\w+)", log)
    assert all("0xc000001d" in case["failures"][0] for case in faults), faults


def test_doctor_tells_a_missing_runtime_from_a_launch_that_faults(lanefuse, system32):
    def problems():
        return {finding["problem"] for finding in lanefuse.json("doctor", status=1)["findings"]}

    assert "no_card" in problems()
    build_hip(system32 / "amdhip64_7.dll", "gfx1151")
    assert "launch_failed" in problems()


def test_a_download_goes_to_the_cache_in_the_users_profile(trained, system32):
    class Hub(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(trained.folder / OUTPUT / path.rsplit("/", 1)[1])

        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            super().end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        online = with_variables(trained, HF_HUB_OFFLINE="0", HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}")
        assert online.json(*ASK, "--model=owner/tiny")["text"] == ANSWER
        hub.shutdown()
    assert trained.json(*ASK, "--model=owner/tiny")["text"] == ANSWER
    assert list(system32.parents[1].glob("users/*/.cache/huggingface/hub/models--owner--tiny/*/*/model.safetensors"))


def test_a_console_shows_any_letter(trained):
    screen, console = pty.openpty()
    ask = [*ASK, "--model", OUTPUT]
    with trained.start(*ask, stdin=console, stdout=console, stderr=console, start_new_session=True) as process:
        os.close(console)
        shown = b""
        with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while part := reader.read(4096):
                shown += part
        assert process.wait(PATIENCE_SECONDS) == 0
    # Wine's console draws with escape sequences, and moves the cursor in place of a space.
    assert ANSWER.replace(" ", "") in re.sub(r"\x1b\[[?\d;]*[A-Za-z]|\s", "", shown.decode())


def test_a_save_waits_for_a_program_that_has_the_file_open(lanefuse):
    output = lanefuse.folder / "modèle.gguf"
    output.write_text("earlier")
    with contextlib.ExitStack() as outer:
        with held_open(lanefuse, output.name):
            export = outer.enter_context(lanefuse.start(*EXPORT))
            wait_until(lambda: list(lanefuse.folder.glob(".lanefuse-partial-*")), export)
            time.sleep(2)
            assert export.poll() is None
        assert export.wait(PATIENCE_SECONDS) == 0
    assert output.read_bytes().startswith(b"GGUF")


def test_a_file_that_stays_open_is_kept_and_the_cause_is_named(lanefuse):
    output = lanefuse.folder / "modèle.gguf"
    output.write_text("earlier")
    with held_open(lanefuse, output.name):
        assert re.search("modèle.gguf.*another program has it open", lanefuse.refused(*EXPORT))
    assert output.read_text() == "earlier"
    assert not list(lanefuse.folder.glob(".*"))


def test_an_old_checkpoint_that_is_open_does_not_end_the_run(lanefuse):
    run = [*TRAIN, "--device=cpu", "--output-dir", OUTPUT, "--max-steps=4", "--save-steps=2"]
    lanefuse.run(*run)
    with held_open(lanefuse, f"{OUTPUT}/checkpoint-2/config.json"):
        _, log = lanefuse.run(*run, "--save-total-limit=1", "--resume-from-checkpoint")
    assert re.search("warning: cannot remove .*checkpoint-2", log)
