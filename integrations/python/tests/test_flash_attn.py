"""The functions with flash-attn's signatures, against plain PyTorch."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import lanefuse
import plain_attention as plain
from plain_attention import assert_as_exact, results

HALVES = [torch.float16, torch.bfloat16]
TYPES = [*HALVES, torch.float32]


def random(device, dtype, *shapes):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def inputs(device, dtype, queries=37, keys=37, heads=4, key_heads=2, size=40):
    return random(device, dtype, (2, queries, heads, size), *[(2, keys, key_heads, size)] * 2)


def offsets(device, lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def one_by_one(query_lengths, key_lengths, **options):
    def attend(q, k, v, *sinks):
        sequences = zip(q.split(query_lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
        return torch.cat([plain.attention(q[None], k[None], v[None], *sinks, **options)[0] for q, k, v in sequences])

    return attend


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("size", [40, 59, 111, 128, 256, 512])
def test_head_sizes(device, dtype, size):
    ours, expected = (partial(attend, causal=True) for attend in (lanefuse.flash_attn_func, plain.attention))
    assert_as_exact(ours, expected, inputs(device, dtype, 70, 70, heads=2, key_heads=1, size=size))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("queries", "keys"), [(67, 67), (1, 90), (19, 131), (83, 30)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window_size": (9, 20)},
        {"window_size": (-1, 3)},
        {"window_size": (12, 5), "causal": True},
        {"softcap": 1.5, "softmax_scale": 0.3},
    ],
    ids=str,
)
def test_masks_and_unequal_lengths(device, dtype, queries, keys, options):
    ours, expected = (partial(attend, **options) for attend in (lanefuse.flash_attn_func, plain.attention))
    assert_as_exact(ours, expected, inputs(device, dtype, queries, keys))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (7, 2), "softcap": 2.0}], ids=str)
def test_ragged_lengths(device, dtype, options):
    queries, keys = [5, 0, 70, 1, 9], [40, 3, 70, 17, 0]
    bounds = (offsets(device, queries), offsets(device, keys), 70, 70)
    assert_as_exact(
        lambda q, k, v: lanefuse.flash_attn_varlen_func(q, k, v, *bounds, **options),
        one_by_one(queries, keys, **options),
        random(device, dtype, (85, 6, 59), (130, 2, 59), (130, 2, 59)),
    )


@pytest.mark.parametrize("dtype", TYPES)
def test_sinks_and_their_gradient(device, dtype):
    assert_as_exact(
        lambda q, k, v, sinks: lanefuse.flash_attn_func(q, k, v, causal=True, sinks=sinks),
        partial(plain.attention, causal=True),
        [*inputs(device, dtype, heads=16), *random(device, dtype, [16])],
    )


def test_sinks_alone_may_need_a_gradient(device):
    tensors = inputs(device, torch.float32)
    assert_as_exact(
        lambda sinks: lanefuse.flash_attn_func(*tensors, sinks=sinks),
        lambda sinks: plain.attention(*(tensor.to(sinks.dtype) for tensor in tensors), sinks),
        random(device, torch.float32, [4]),
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "rearrange",
    [
        pytest.param(lambda x: x.transpose(1, 2)[..., :40], id="heads first"),
        pytest.param(lambda x: x[..., 1:41], id="misaligned"),
        pytest.param(lambda x: x[..., ::2], id="every second element"),
        pytest.param(lambda x: x[:1].expand(3, -1, -1, -1), id="broadcast"),
    ],
)
def test_strided_inputs(device, dtype, rearrange):
    def on_views(attend):
        return lambda *tensors: attend(*map(rearrange, tensors))

    tensors = random(device, dtype, *[(2, 9, 6, 80)] * 3)
    assert_as_exact(on_views(lanefuse.flash_attn_func), on_views(plain.attention), tensors)


def test_the_gradient_of_a_sum_is_a_broadcast_tensor(device):
    tensors = [tensor.requires_grad_() for tensor in inputs(device, torch.float32)]
    found, expected = (
        torch.autograd.grad(f(*tensors).sum(), tensors) for f in (lanefuse.flash_attn_func, plain.attention)
    )
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)


def test_the_packed_forms_give_the_same_bits(device):
    qkv, bounds = torch.randn(1, 30, 3, 2, 16, device=device), offsets(device, [30])
    forms = [
        lambda x: lanefuse.flash_attn_qkvpacked_func(x, causal=True),
        lambda x: lanefuse.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], causal=True),
        lambda x: lanefuse.flash_attn_varlen_qkvpacked_func(x[0], bounds, 30, causal=True)[None],
        lambda x: lanefuse.flash_attn_varlen_kvpacked_func(
            x[0, :, 0], x[0, :, 1:], bounds, bounds, 30, 30, causal=True
        )[None],
    ]
    expected = results(lambda x: lanefuse.flash_attn_func(*x.unbind(2), causal=True), [qkv], torch.float32)
    for form in forms:
        torch.testing.assert_close(results(form, [qkv], torch.float32), expected, rtol=0, atol=0)


def test_the_log_sums_are_natural(device):
    q, k, v = inputs(device, torch.float32)
    _, log_sums, _ = lanefuse.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    torch.testing.assert_close(log_sums, plain.scores(q, k, True, (-1, -1), 0, None).logsumexp(-1))


def test_tokens_outside_all_sequences_get_zeros(device):
    bounds = torch.tensor([2, 6, 9], dtype=torch.int32, device=device)
    tensors = random(device, torch.float32, *[(12, 2, 8)] * 3)
    for result in results(lambda *x: lanefuse.flash_attn_varlen_func(*x, bounds, bounds, 4, 4), tensors, torch.float32):
        assert result.flatten(1).ne(0).any(1).tolist() == [False] * 2 + [True] * 7 + [False] * 3


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_no_tokens_give_zeros(real_device, queries, keys):
    tensors = inputs(real_device, torch.float32, queries, keys)
    found = results(lanefuse.flash_attn_func, tensors, torch.float32)
    torch.testing.assert_close(found, [torch.zeros_like(tensor) for tensor in (tensors[0], *tensors)])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_torch_compile_takes_a_whole_graph_of_any_length(real_device, backend):
    def attend(q, k, v, sinks, bounds):
        dense = lanefuse.flash_attn_func(q * 2, k, v, causal=True, window_size=(8, 0), sinks=sinks)
        ragged = lanefuse.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, q.shape[1], q.shape[1], softcap=3.0)
        return dense + ragged + lanefuse.scaled_dot_product_attention(k, k, v, is_causal=True).mean()

    torch.compiler.reset()
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (21, 35):
        tensors = [*inputs(real_device, torch.float32, tokens, tokens, size=12), torch.randn(4, device=real_device)]
        bounds = offsets(real_device, [6, tokens - 6])
        found, expected = (results(partial(f, bounds=bounds), tensors, torch.float32) for f in (compiled, attend))
        torch.testing.assert_close(found, expected)


def test_the_operators_pass_pytorchs_own_checks(real_device):
    tensors = [tensor.requires_grad_() for tensor in inputs(real_device, torch.float32, 5, 7, size=8)]
    report = torch.library.opcheck(torch.ops.lanefuse.attention_forward, (*tensors, *[None] * 3, 0, 0, 0.5, -1, 0, 0.0))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_tracer_sees_both_passes(real_device, mode):
    def both_passes(q, k, v):
        out = lanefuse.flash_attn_func(q, k, v)
        return out, torch.autograd.grad(out.square().sum(), (q, k, v))

    traced_on, others = ([x.requires_grad_() for x in inputs(real_device, torch.float32)] for _ in range(2))
    torch.testing.assert_close(make_fx(both_passes, tracing_mode=mode)(*traced_on)(*others), both_passes(*others))


def test_a_gradient_of_zeros_that_has_no_memory(real_device):
    q, k, v = inputs(real_device, torch.float32)
    (gradient,) = torch.autograd.grad(lanefuse.flash_attn_func(q.requires_grad_(), k, v).sgn().sum(), q)
    assert torch.equal(gradient, torch.zeros_like(q))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_jit_trace_holds_the_call(real_device, needs_gradient):
    examples = [tensor.requires_grad_(needs_gradient) for tensor in inputs(real_device, torch.float32)]
    traced = torch.jit.trace(lambda q, k, v: lanefuse.flash_attn_func(q, k, v), examples)
    assert_as_exact(traced, plain.attention, inputs(real_device, torch.float32))
