"""Two NCCL ranks that share one NVIDIA card follow one process. Nothing leaves this machine.

These need a PyTorch for CUDA, whose NCCL they use.
"""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from test_ranks import ENDLESS, METHODS, TOLERANCE, Runs, deviation, finish, latest_step, tensors

NCCL = pytest.importorskip("nvidia.nccl", reason="it needs an NVIDIA GPU, and a PyTorch for it")
# NCCL refuses two ranks on one card, unless it takes them for two machines that are joined by sockets.
ENVIRONMENT = {f"NCCL_{name}_DISABLE": "1" for name in ["P2P", "SHM", "IB"]} | {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "LD_LIBRARY_PATH": f"{Path(next(iter(NCCL.__path__))) / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}",
}
AS_OWN_MACHINE = ["sh", "-c", 'NCCL_HOSTID=rank$RANK exec "$@"', "-"]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    return Runs(tiny_model("qwen3", "f32"), tmp_path_factory.mktemp("alone"))


def free_port():
    """The port before the one that the ranks will meet at."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1] - 1)


def start(command):
    """Sets a launcher's variables. No launcher watches the ranks, so each has to notice the other's end itself."""
    shared = os.environ | ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    places = [{"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    return [subprocess.Popen([*AS_OWN_MACHINE, *command], env=shared | place, **PIPES) for place in places]


def together(runs, output, **options):
    first, second = map(finish, start(runs.command(output, 2, device="cuda:0", **options)))
    assert (first[0], *second) == (0, 0, "", ""), first[2]
    assert "2 ranks; the collectives are those of NCCL" in first[2]
    return json.loads(first[1])


@pytest.mark.parametrize("method", METHODS)
def test_two_ranks_follow_one_process(runs, tmp_path, record_property, method):
    ours = together(runs, tmp_path, **METHODS[method])
    record_property("deviation", worst := deviation(ours, runs.alone(device="cuda:0", **METHODS[method])))
    assert worst < TOLERANCE


def test_torchrun_starts_ranks_that_give_the_same_bits_again(runs, tmp_path):
    together(runs, tmp_path / "a", dtype="bf16")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*torchrun, *AS_OWN_MACHINE, *runs.command(tmp_path / "b", 2, device="cuda:0", dtype="bf16")]
    status, _, log = finish(subprocess.Popen(command, env=os.environ | ENVIRONMENT, **PIPES))
    assert status == 0, log
    assert tensors(tmp_path / "a/checkpoint-4") == tensors(tmp_path / "b/checkpoint-4")


@pytest.mark.parametrize("method", ["full", "sharded_full"])
def test_a_rank_outlives_the_other_only_until_the_time_out(runs, tmp_path, record_property, method):
    output, chance = tmp_path / "out", random.Random(0)
    options = ENDLESS | METHODS[method] | {"resume_from_checkpoint": True}
    for killed in range(2):
        step = latest_step(output)
        ranks = start(runs.command(output, 2, device="cuda:0", ddp_timeout=20, **options))
        while latest_step(output) <= step:
            assert ranks[0].poll() is None, ranks[0].communicate()
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.1))
        ranks[killed].send_signal(signal.SIGKILL)
        started = time.monotonic()
        status, _, log = finish(ranks[1 - killed], timeout=40)
        record_property(f"seconds_after_rank_{killed}", time.monotonic() - started)
        assert status == 1
        assert "another rank has died" in log
    steps = latest_step(output) + 1
    for name in ["out", "unbroken"]:
        together(runs, tmp_path / name, **options | {"max_steps": steps, "save_steps": steps})
    assert tensors(output / f"checkpoint-{steps}") == tensors(tmp_path / f"unbroken/checkpoint-{steps}")
