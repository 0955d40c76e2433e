"""Attention in plain PyTorch, and the comparison that the tests hold the package to."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Attend = Callable[..., Tensor]


def scores(
    q: Tensor, k: Tensor, causal: bool, window_size: tuple[int, int], softcap: float, softmax_scale: float | None
) -> Tensor:
    """[batch, heads, queries, keys], with minus infinity where a key is hidden."""
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    products = torch.einsum("bqhd,bkhd->bhqk", q * (softmax_scale or q.shape[-1] ** -0.5), k)
    if softcap:
        products = softcap * torch.tanh(products / softcap)
    queries, keys = q.shape[1], k.shape[1]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    left, right = (queries + keys if side < 0 else side for side in window_size)
    return products.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    softmax_scale: float | None = None,
) -> Tensor:
    """flash_attn_func, with every step rounded to the inputs' type."""
    masked = scores(q, k, causal, window_size, softcap, softmax_scale)
    # The least sink takes no weight, except from a query that sees no key.
    sinks = q.new_full([q.shape[2]], torch.finfo(q.dtype).min) if sinks is None else sinks
    weights = torch.cat([masked, sinks[:, None, None].expand(*masked.shape[:3], 1)], -1).softmax(-1)[..., :-1]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(q.shape[2] // v.shape[2], 2))


def results(attend: Attend, inputs: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The output and each input's gradient. The output's own gradient is the same numbers in every type."""
    leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
    out = attend(*leaves)
    out_gradient = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(inputs[0].dtype)
    return [out, *torch.autograd.grad(out, leaves, out_gradient.to(out))]


def assert_as_exact(ours: Attend, plain: Attend, inputs: Sequence[Tensor]) -> None:
    """In 16 bits, the output may have twice the error of `plain` against f32, and a gradient three times."""
    dtype = inputs[0].dtype
    found = results(ours, inputs, dtype)
    assert all(result.dtype == dtype for result in found)
    if dtype == torch.float32:
        torch.testing.assert_close(
            found, results(plain, inputs, torch.float64), check_dtype=False, rtol=2e-5, atol=2e-5
        )
        return
    rows = zip(found, results(plain, inputs, dtype), results(plain, inputs, torch.float32), strict=True)
    for index, (result, rounded, exact) in enumerate(rows):
        assert result.shape == exact.shape
        error, plain_error = ((tensor - exact).abs().max().item() for tensor in (result, rounded))
        assert error <= (3 if index else 2) * plain_error, (
            f"result {index} is off by {error}, PyTorch's by {plain_error}"
        )
