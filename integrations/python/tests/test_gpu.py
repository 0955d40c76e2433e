"""What only a GPU that PyTorch drives can show: streams, waits and its allocator."""

import pytest
import torch

import lanefuse
import plain_attention as plain
from conftest import DEVICES

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="LANEFUSE_TEST_DEVICES does not list cuda")


def keep_the_stream_busy():
    """For about a second. Returns an event that follows that work."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_work_is_ordered_by_a_side_stream(dtype):
    def late(*tensors):
        keep_the_stream_busy()
        return lanefuse.flash_attn_func(*(tensor + 0 for tensor in tensors))

    with torch.cuda.stream(torch.cuda.Stream()):
        plain.assert_as_exact(late, plain.attention, torch.randn(3, 2, 300, 4, 128, dtype=dtype, device="cuda"))


def test_a_training_step_never_waits():
    qkv = torch.nn.Parameter(torch.randn(300, 3, 4, 64, dtype=torch.bfloat16, device="cuda"))
    bounds, optimizer = torch.tensor([0, 100, 300], dtype=torch.int32, device="cuda"), lanefuse.optim.AdamW([qkv])

    def step():
        optimizer.zero_grad()
        lanefuse.flash_attn_varlen_qkvpacked_func(qkv, bounds, 200, causal=True).sum().backward()
        optimizer.step()

    # The first step loads the kernels.
    step()
    busy = keep_the_stream_busy()
    step()
    assert not busy.query()


def test_wrong_offsets_give_nans():
    bounds = torch.tensor([0, 9, 4], dtype=torch.int32, device="cuda")
    assert lanefuse.flash_attn_varlen_qkvpacked_func(torch.zeros(9, 3, 1, 8, device="cuda"), bounds, 9).isnan().all()


def test_a_tensor_on_the_host_is_refused():
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match="the key is on cpu"):
        lanefuse.flash_attn_func(x.cuda(), x, x)
