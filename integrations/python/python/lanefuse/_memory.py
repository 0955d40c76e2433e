"""PyTorch's devices, streams and tensors, as the native module takes them."""

import os
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from . import _native

View = tuple[int, str, Sequence[int], Sequence[int]]

# Offsets are int32 in PyTorch. A negative one becomes a huge u32, which the kernels reject.
TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.int32: "u32", torch.uint8: "u8"}
TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
# Other subclasses may keep their values anywhere.
PLAIN_TENSORS = frozenset([Tensor, torch.nn.Parameter])


def view(tensor: Tensor) -> View:
    """The tensor must stay alive until the native call returns. PyTorch's allocator orders its reuse after that."""
    if tensor.is_neg():
        raise NotImplementedError("lanefuse cannot read a lazily negated view; call resolve_neg() on it")
    if tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0:
        raise ValueError(f"a tensor of {list(tensor.shape)} has no memory; its storage may have been freed")
    return tensor.data_ptr(), TYPE_NAMES[tensor.dtype], tensor.shape, tensor.stride()


def current(device: torch.device) -> _native.Device:
    """The device on PyTorch's current stream, with PyTorch's allocator."""
    if _first_process() != os.getpid():
        raise RuntimeError("lanefuse's threads and GPUs do not survive a fork; start this process with 'spawn'")
    if device.type == "cpu":
        return _open("cpu")
    if device.type != "cuda":
        raise NotImplementedError(f"lanefuse runs on the devices cuda and cpu, but not on {device}")
    # Triton asks in this way too: torch.cuda.current_stream() takes several microseconds to wrap the same handle.
    return _on_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@cache
def _first_process() -> int:
    return os.getpid()


@cache
def _open(name: str) -> _native.Device:
    return _native.Device(name)


@cache
def _on_stream(index: int, stream: int) -> _native.Device:
    device = torch.device("cuda", index)

    def allocate(size: int) -> tuple[int, Tensor]:
        block = torch.empty(size, dtype=torch.uint8, device=device)
        return block.data_ptr(), block

    # PyTorch's build for ROCm calls an AMD GPU cuda too.
    return _open(f"{'hip' if torch.version.hip else 'cuda'}:{index}").on_stream(stream, allocate)
