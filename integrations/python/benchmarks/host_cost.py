"""Prints what a call costs on the host, with tensors too small to keep the GPU busy."""

import time
from collections.abc import Callable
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
    trained, packed = x.clone().requires_grad_(), x[0]
    bounds = torch.tensor([0, 16], dtype=torch.int32, device="cuda")
    calls: dict[str, Callable[[], object]] = {
        "flash_attn_func": lambda: lanefuse.flash_attn_func(x, x, x, causal=True),
        "flash_attn_func, recorded by autograd": lambda: lanefuse.flash_attn_func(trained, x, x, causal=True),
        "flash_attn_varlen_func": lambda: lanefuse.flash_attn_varlen_func(
            packed, packed, packed, bounds, bounds, 16, 16
        ),
        "scaled_dot_product_attention": lambda: lanefuse.scaled_dot_product_attention(x, x, x),
        "PyTorch's scaled_dot_product_attention": lambda: functional.scaled_dot_product_attention(x, x, x),
    }
    for name, call in calls.items():
        print(f"{microseconds(call):6.1f} µs  {name}")


if __name__ == "__main__":
    main()
