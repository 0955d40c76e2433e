"""scaled_dot_product_attention, against PyTorch's."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import lanefuse
from plain_attention import assert_as_exact


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(2, 3, 50, 40), (2, 3, 77, 40), (2, 3, 77, 40)], {}),
        ([(1, 1, 33, 512)] * 3, {"scale": 0.02}),
        ([(2, 3, 20, 16), (2, 3, 45, 16), (2, 3, 45, 16)], {"is_causal": True}),
        ([(2, 3, 45, 16), (2, 3, 20, 16), (2, 3, 20, 16)], {"is_causal": True}),
        ([(2, 6, 9, 16), (2, 2, 9, 16), (2, 2, 9, 16)], {"enable_gqa": True}),
        ([(2, 3, 9, 24), (2, 3, 9, 24), (2, 3, 9, 10)], {}),
        ([(2, 3, 9, 10), (2, 3, 9, 10), (2, 3, 9, 24)], {}),
        ([(9, 16), (11, 16), (11, 16)], {}),
        ([(3, 9, 16), (3, 11, 16), (3, 11, 16)], {}),
        ([(2, 2, 3, 9, 16), (1, 3, 11, 16), (2, 1, 1, 11, 16)], {}),
        ([(2, 1, 9, 16), (1, 3, 11, 16), (1, 3, 11, 16)], {}),
    ],
    ids=str,
)
def test_it_gives_pytorchs_results(device, shapes, options):
    ours, theirs = (partial(module.scaled_dot_product_attention, **options) for module in (lanefuse, functional))
    assert_as_exact(ours, theirs, [torch.randn(shape, device=device) for shape in shapes])


def test_autocast_converts_the_inputs(real_device):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=real_device)
    with torch.autocast(real_device, torch.bfloat16):
        found = lanefuse.scaled_dot_product_attention(q, k.bfloat16(), v)
    assert torch.equal(found, lanefuse.scaled_dot_product_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
