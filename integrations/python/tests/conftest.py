"""The tests run on each device in LANEFUSE_TEST_DEVICES: cpu (the default), cuda, or one such as sim:gfx1151.

PyTorch calls an AMD GPU cuda too. The simulated GPUs are not in the wheel, but in the module that ci/test builds.
"""

import os

import pytest
import torch

from lanefuse import _memory, _native

DEVICES = os.environ.get("LANEFUSE_TEST_DEVICES", "cpu").split(",")


def run_cpu_tensors_on(name, monkeypatch):
    """A simulated GPU's memory is the host's, so it can work on PyTorch's CPU tensors and with their allocator.

    No stream orders PyTorch's work on the CPU. So each native call is waited for, with its scratch memory held.
    """
    blocks = []

    def allocate(size):
        blocks.append(torch.full([size], 0xFF, dtype=torch.uint8))
        return blocks[-1].data_ptr(), blocks[-1]

    gpu = _native.Device(name)
    guest = gpu.on_stream(0, allocate)

    def waiting(device, function):
        def call(*arguments):
            function(*arguments)
            device.synchronize()
            blocks.clear()

        return call

    native_optimizer = _native.Optimizer

    class Optimizer:
        """It uploads a table, and the simulator copies only into memory of its own."""

        def __init__(self, _guest, *arguments, **options):
            self.step = waiting(gpu, native_optimizer(gpu, *arguments, **options).step)

    monkeypatch.setattr(_memory, "current", lambda _: guest)
    monkeypatch.setattr(_native, "attention_forward", waiting(guest, _native.attention_forward))
    monkeypatch.setattr(_native, "attention_backward", waiting(guest, _native.attention_backward))
    monkeypatch.setattr(_native, "Optimizer", Optimizer)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Where PyTorch keeps the tensors."""
    if request.param.startswith("sim:"):
        run_cpu_tensors_on(request.param, monkeypatch)
        return "cpu"
    return request.param


@pytest.fixture(params=[name for name in DEVICES if not name.startswith("sim:")])
def real_device(request):
    """For tests that are too slow for the simulator, or that learn nothing there."""
    return request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
