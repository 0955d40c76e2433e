"""Plays PyTorch for the native module: loads a HIP runtime of its own, and lends its memory, stream and allocator.

As in PyTorch's wheels, the runtime is a copy in a folder that the loader does not search. Run this where the first
libamdhip64.so in LD_LIBRARY_PATH works from any folder, as an emulator's does. It exits with 1 if a result is wrong.
"""

import ctypes
import os
import shutil
import tempfile
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

import plain_attention as plain
from lanefuse import _native
from lanefuse._memory import View, view

TO_DEVICE, TO_HOST = 1, 2


class Runtime:
    def __init__(self, path: Path) -> None:
        self.library, self.stream, self.allocations = ctypes.CDLL(str(path)), c_void_p(), 0
        self.call("hipStreamCreate", byref(self.stream))

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise RuntimeError(f"{name} returned {status}")

    def allocate(self, size: int) -> tuple[int, None]:
        address = c_void_p()
        self.call("hipMalloc", byref(address), c_size_t(size))
        self.allocations += 1
        return address.value or 0, None

    def upload(self, tensor: Tensor) -> View:
        address, _ = self.allocate(tensor.nbytes)
        self.call("hipMemcpy", c_void_p(address), c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes), TO_DEVICE)
        return address, *view(tensor)[1:]

    def download(self, source: View, like: Tensor) -> Tensor:
        tensor = torch.empty_like(like)
        self.call("hipStreamSynchronize", self.stream)
        self.call("hipMemcpy", c_void_p(tensor.data_ptr()), c_void_p(source[0]), c_size_t(tensor.nbytes), TO_HOST)
        return tensor


def check_attention(hip: Runtime, device: _native.Device) -> None:
    """Two ragged sequences in bf16, with a window and sinks."""

    class Ours(torch.autograd.Function):
        @staticmethod
        def forward(ctx: torch.autograd.function.FunctionCtx, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
            packing = [hip.upload(torch.tensor([0, 7, 40], dtype=torch.int32))] * 2, 33, 33
            ctx.arguments = [hip.upload(x) for x in (q, k, v)], hip.upload(sinks.float()), packing, 0.125, (9, 0), None
            ctx.results = hip.upload(q), hip.upload(torch.zeros(4, 40))
            ctx.inputs = q, k, v, sinks.float()
            _native.attention_forward(device, ctx.arguments, ctx.results)
            return hip.download(ctx.results[0], q)

        @staticmethod
        def backward(ctx: torch.autograd.function.FunctionCtx, out_gradient: Tensor) -> tuple[Tensor, ...]:
            saved, gradients = (*ctx.results, hip.upload(out_gradient)), [hip.upload(x) for x in ctx.inputs]
            before = hip.allocations
            _native.attention_backward(device, ctx.arguments, saved, gradients[:3], gradients[3])
            assert hip.allocations > before, "scratch memory must come from the caller's allocator"
            return tuple(map(hip.download, gradients, ctx.inputs))

    def expected(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
        parts = [[x[None, tokens] for x in (q, k, v)] for tokens in (slice(7), slice(7, 40))]
        return torch.cat([plain.attention(part[0], part[1], part[2], sinks, window_size=(9, 0))[0] for part in parts])

    shapes = (40, 4, 64), (40, 2, 64), (40, 2, 64), (4,)
    plain.assert_as_exact(Ours.apply, expected, [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes])


def check_optimizer(hip: Runtime, device: _native.Device, algorithm: _native.Algorithm, name: str) -> None:
    weight = torch.randn(40, 72)
    weight.grad = torch.randn(40, 72)
    views = hip.upload(weight), hip.upload(weight.grad)
    state = [hip.upload(torch.zeros(length)) for _, length in algorithm.state_layout("f32", weight.shape)]
    ours = _native.Optimizer(device, algorithm, [(*views, state)], 0.1, 0)
    theirs = getattr(torch.optim, name)([weight], lr=0.05, weight_decay=0.1)
    for step in range(2):
        ours.step(0.05, step)
        theirs.step()
    torch.testing.assert_close(hip.download(views[0], weight), weight, rtol=2e-5, atol=2e-5)


def main() -> None:
    torch.manual_seed(0)
    candidates = (Path(folder, "libamdhip64.so") for folder in os.environ["LD_LIBRARY_PATH"].split(":"))
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(next(filter(Path.exists, candidates)), Path(folder, "libamdhip64-0a1b2c3d.so"))
        hip = Runtime(copy)
        device = _native.Device("hip:0").on_stream(hip.stream.value or 0, hip.allocate)
        check_attention(hip, device)
        check_optimizer(hip, device, _native.Algorithm.adamw(0.9, 0.999, 1e-8, False), "AdamW")
        check_optimizer(hip, device, _native.Algorithm.adafactor(-0.8, 1.0, 1e-3), "Adafactor")
        runtimes = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "amdhip64" in line}
        assert runtimes == {str(copy)}, f"a second runtime was loaded: {runtimes}"


if __name__ == "__main__":
    main()
