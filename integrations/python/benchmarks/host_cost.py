"""Prints what a call costs on the host, with tensors too small to keep the GPU busy."""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import torch
from torch.nn import functional

import lanefuse

CALLS, ROUNDS = 100, 30


def microseconds(call: Callable[[], object]) -> float:
    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        return (time.perf_counter() - start) / CALLS * 1e6

    return median(one_round() for _ in range(ROUNDS))


def main() -> None:
    x = torch.randn(1, 16, 4, 64, dtype=torch.bfloat16, device="cuda")
    bounds = torch.tensor([0, 16], dtype=torch.int32, device="cuda")
    calls: dict[str, tuple[Callable[..., object], torch.Tensor, tuple[object, ...]]] = {
        "flash_attn_func": (lanefuse.flash_attn_func, x, ()),
        "flash_attn_varlen_func": (lanefuse.flash_attn_varlen_func, x[0], (bounds, bounds, 16, 16)),
        "scaled_dot_product_attention": (lanefuse.scaled_dot_product_attention, x, ()),
        "PyTorch's scaled_dot_product_attention": (functional.scaled_dot_product_attention, x, ()),
    }
    for name, (attend, tensor, rest) in calls.items():
        queries = (tensor, tensor.clone().requires_grad_())
        plain, recorded = (microseconds(partial(attend, query, tensor, tensor, *rest)) for query in queries)
        print(f"{name}: {plain:.1f} µs, and {recorded:.1f} µs if autograd records it")


if __name__ == "__main__":
    main()
