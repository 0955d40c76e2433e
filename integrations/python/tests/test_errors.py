"""What is wrong or not built raises an exception that names it."""

import multiprocessing
from contextlib import nullcontext

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import lanefuse
from lanefuse import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention

X = torch.zeros(2, 6, 4, 16)
BOUNDS = torch.tensor([0, 2, 6], dtype=torch.int32)


def varlen(bounds, longest=6, **options):
    return flash_attn_varlen_func(X[0], X[0], X[0], bounds, BOUNDS, longest, 6, **options)


def step(weight, gradient=None):
    weight.grad = torch.ones_like(weight) if gradient is None else gradient
    lanefuse.optim.AdamW([weight]).step()


def gradient_penalty(attend):
    """The gradient that reaches attention is a constant here, and the scale has a second path to the penalty."""
    q, scale = X.clone().requires_grad_(), torch.ones((), requires_grad=True)
    (gradient,) = torch.autograd.grad(attend(*[q * scale] * 3).sum(), q, create_graph=True)
    torch.autograd.grad(gradient.square().sum(), scale)


def operator(q, k, v):
    return torch.ops.lanefuse.attention_forward(q, k, v, *[None] * 3, 0, 0, 0.5, -1, -1, 0.0)[0]


def freed():
    tensor = X.clone()[1:]
    tensor.untyped_storage().resize_(0)
    return tensor


class Subclass(torch.Tensor):
    pass


CASES = [
    (NotImplementedError, "dropout_p", lambda: flash_attn_func(X, X, X, dropout_p=0.1)),
    (NotImplementedError, "alibi_slopes", lambda: flash_attn_func(X, X, X, alibi_slopes=torch.ones(4))),
    (NotImplementedError, "block_table", lambda: varlen(BOUNDS, block_table=BOUNDS)),
    (NotImplementedError, "attn_mask", lambda: scaled_dot_product_attention(X, X, X, X > 0)),
    (NotImplementedError, "dropout_p", lambda: scaled_dot_product_attention(X, X, X, dropout_p=0.5)),
    (NotImplementedError, "but is 520", lambda: flash_attn_func(*torch.zeros(3, 1, 1, 1, 520))),
    (NotImplementedError, "not on meta", lambda: flash_attn_func(*[X.to("meta")] * 3)),
    (NotImplementedError, "sparse", lambda: flash_attn_func(X, X.to_sparse(), X)),
    (NotImplementedError, "no second derivative", lambda: gradient_penalty(flash_attn_func)),
    (NotImplementedError, "second derivative", lambda: gradient_penalty(operator)),
    (NotImplementedError, "a weight is Subclass", lambda: step(X.clone().as_subclass(Subclass))),
    (ValueError, "may have been freed", lambda: flash_attn_func(*[freed()] * 3)),
    (TypeError, "must be a tensor, but is NoneType", lambda: flash_attn_func(X, None, X)),
    (TypeError, "but is torch.float64", lambda: flash_attn_func(*[X.double()] * 3)),
    (TypeError, "the value is torch.float16", lambda: flash_attn_func(X, X, X.half())),
    (TypeError, "cu_seqlens_q must be torch.int32", lambda: varlen(BOUNDS.long())),
    (ValueError, "the key is on meta", lambda: flash_attn_func(X, X.to("meta"), X)),
    (ValueError, "cu_seqlens_q is on meta", lambda: varlen(BOUNDS.to("meta"))),
    (ValueError, r"must be \[batch, tokens, heads, size\]", lambda: flash_attn_func(X[0], X[0], X[0])),
    (ValueError, r"qkv must be \[batch, tokens, 3,", lambda: lanefuse.flash_attn_qkvpacked_func(X)),
    (ValueError, "the key's is 12", lambda: flash_attn_func(X, X[..., :12], X)),
    (ValueError, "among 3 key heads", lambda: flash_attn_func(X, X[:, :, :3], X[:, :, :3])),
    (ValueError, "values", lambda: flash_attn_func(X, X, X[:, :5])),
    (ValueError, "keys", lambda: flash_attn_func(X, X[:1], X[:1])),
    (ValueError, "sinks", lambda: flash_attn_func(X, X, X, sinks=torch.zeros(3))),
    (ValueError, "scale", lambda: flash_attn_func(X, X, X, softmax_scale=float("nan"))),
    (ValueError, "cap", lambda: flash_attn_func(X, X, X, softcap=float("nan"))),
    (ValueError, "offsets", lambda: varlen(BOUNDS[:2])),
    (ValueError, "must not fall", lambda: varlen(BOUNDS.flip(0))),
    (ValueError, "there are only 6", lambda: varlen(BOUNDS * 2, 12)),
    (ValueError, "maximum is 3", lambda: varlen(BOUNDS, 3)),
    (ValueError, "must not be negative", lambda: varlen(BOUNDS, -1)),
    (ValueError, "enable_gqa", lambda: scaled_dot_product_attention(X, X[:, :2], X[:, :2])),
    (NotImplementedError, "vmap", lambda: torch.vmap(flash_attn_func)(X[None], X[None], X[None])),
    (NotImplementedError, "amsgrad", lambda: lanefuse.optim.AdamW([X], amsgrad=True)),
    (NotImplementedError, "maximize", lambda: lanefuse.optim.Adafactor([{"params": [X], "maximize": True}])),
    (NotImplementedError, r"eps\[0\]", lambda: lanefuse.optim.Adafactor([X], eps=(1e-8, 1e-3))),
    (NotImplementedError, "sparse", lambda: step(torch.zeros(3), torch.ones(3).to_sparse())),
    (ValueError, "lr", lambda: lanefuse.optim.AdamW([X], lr=-1)),
    (ValueError, "betas", lambda: lanefuse.optim.AdamW([X], betas=(0.9, 1))),
    (TypeError, "one is torch.float16", lambda: step(X.half())),
]


@pytest.mark.parametrize(("kind", "words", "call"), CASES, ids=[words for _, words, _ in CASES])
def test_it_is_named(kind, words, call):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize("mode", [nullcontext, lambda: FlopCounterMode(display=False)])
def test_forward_mode_is_refused(mode):
    with mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode"):
        flash_attn_func(forward_ad.make_dual(X, X), X, X)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_process_is_refused_and_does_not_hang():
    flash_attn_func(X, X, X)
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(RuntimeError, match="'spawn'"):
        pool.apply_async(attend_to_zeros).get(timeout=60)


def attend_to_zeros():
    flash_attn_func(X, X, X)
