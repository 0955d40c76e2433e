"""Attention with autograd, which all the package's interfaces to it share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import _memory, _native
from ._memory import view

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
MAX_HEAD_SIZE = 512


class Packing(NamedTuple):
    """Where packed sequences start, and the most queries and keys that one has."""

    query_offsets: Tensor
    key_offsets: Tensor
    max_queries: int
    max_keys: int


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    window: tuple[int, int],
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    packing: Packing | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the natural log sums.

    Tensors are [batch, tokens, heads, size], without the batch if they are packed. `window` is how many keys a query
    sees to its left and to its right, and a negative number means all.
    """
    key_size, value_size = _check_inputs(query, key, value, packing is not None)
    if sinks is not None:
        _check_beside(query, "sinks", sinks, FLOATS)
        sinks = sinks.float().contiguous()
    if packing is not None:
        _check_packing(query, packing)
    # The kernels take one size for all three, which is a multiple of 8. Zeros change no product.
    size = (max(key_size, value_size) + 7) // 8 * 8
    if key_size != size:
        query, key = pad(query, (0, size - key_size)), pad(key, (0, size - key_size))
    if value_size != size:
        value = pad(value, (0, size - value_size))
    bounds = (None, None, 0, 0) if packing is None else packing
    scale = key_size**-0.5 if scale is None else float(scale)
    settings = (*bounds, scale, *window, float(soft_cap))
    if forward_ad._current_level >= 0:
        _refuse_tangents(query, key, value, sinks)
    if _needs_dispatcher(query, key, value):
        out, log_sums = torch.ops.lanefuse.attention_forward(query, key, value, sinks, *settings)
    elif torch._C._are_functorch_transforms_active():
        raise NotImplementedError("lanefuse's attention does not run under torch.func's transforms, such as vmap")
    elif _needs_autograd(query, key, value, sinks):
        out, log_sums = _Attention.apply(query, key, value, sinks, settings)
    else:
        out, log_sums = _forward(query, key, value, sinks, *settings)
    return out if value_size == size else out[..., :value_size], log_sums


def autocast(*tensors: Tensor) -> list[Tensor]:
    """Under torch.autocast, converts the tensors as PyTorch does for its own attention."""
    kind = tensors[0].device.type
    if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return list(tensors)
    return [tensor.to(torch.get_autocast_dtype(kind)) if tensor.dtype in FLOATS else tensor for tensor in tensors]


def check_tensor(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise NotImplementedError(f"{name} must be a dense tensor, but is nested or sparse")


def refuse_dropout(name: str, probability: float) -> None:
    if probability != 0:
        raise NotImplementedError(f"lanefuse has no attention dropout, so {name} must be 0, but is {probability}")


def _refuse_tangents(*tensors: Tensor | None) -> None:
    if any(tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("lanefuse's attention has no derivative in forward mode")


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, is_packed: bool) -> tuple[int, int]:
    """Checks what the native module cannot see, and what must hold before the heads are padded.

    Returns the head sizes of the key and of the value.
    """
    check_tensor("the query", query)
    check_tensor("the key", key)
    check_tensor("the value", value)
    dtype, device, sizes = query.dtype, query.device, []
    if dtype not in FLOATS:
        raise TypeError(f"the query must be bfloat16, float16 or float32, but is {dtype}")
    for name, tensor in (("the query", query), ("the key", key), ("the value", value)):
        shape = tensor.shape
        if tensor.dtype != dtype:
            raise TypeError(f"{name} is {tensor.dtype}, but the query is {dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the query is on {device}")
        if len(shape) != (3 if is_packed else 4):
            raise ValueError(f"{name} must be [{'' if is_packed else 'batch, '}tokens, heads, size], but is {[*shape]}")
        if not 0 < shape[-1] <= MAX_HEAD_SIZE:
            raise NotImplementedError(f"the head size must be from 1 to {MAX_HEAD_SIZE}, but is {shape[-1]}")
        sizes.append(shape[-1])
    if sizes[0] != sizes[1]:
        raise ValueError(f"the query's head size is {sizes[0]}, but the key's is {sizes[1]}")
    return sizes[1], sizes[2]


def _check_packing(query: Tensor, packing: Packing) -> None:
    _check_beside(query, "cu_seqlens_q", packing.query_offsets, (torch.int32,))
    _check_beside(query, "cu_seqlens_k", packing.key_offsets, (torch.int32,))
    if packing.max_queries < 0 or packing.max_keys < 0:
        raise ValueError(f"max_seqlen must not be negative, but is {min(packing.max_queries, packing.max_keys)}")


def _check_beside(query: Tensor, name: str, tensor: Tensor, types: tuple[torch.dtype, ...]) -> None:
    check_tensor(name, tensor)
    if tensor.dtype not in types:
        raise TypeError(f"{name} must be {' or '.join(str(dtype) for dtype in types)}, but is {tensor.dtype}")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on {tensor.device}, but the query is on {query.device}")


# Both passes take these arguments, flat, because that is what an operator of PyTorch's can take.
_SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? query_offsets, Tensor? key_offsets, "
    "SymInt max_queries, SymInt max_keys, float scale, SymInt left, SymInt right, float soft_cap"
)


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    max_queries: int,
    max_keys: int,
    scale: float,
    left: int,
    right: int,
    soft_cap: float,
) -> "_native._Arguments":
    return (
        (view(query), view(key), view(value)),
        None if sinks is None else view(sinks),
        None if query_offsets is None else ((view(query_offsets), view(key_offsets)), max_queries, max_keys),
        scale,
        (None if left < 0 else left, None if right < 0 else right),
        None if soft_cap <= 0 else soft_cap,
    )


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _size = query.shape
    out = torch.empty_like(query, memory_format=torch.contiguous_format)
    return out, query.new_empty(*batch, heads, tokens, dtype=torch.float32)


def _empty_gradients(_out: Tensor, _log_sums: Tensor, _out_gradient: Tensor, *arguments: Any) -> list[Tensor]:
    """Those of the query, the key, the value, and the sinks if there are any."""
    return [tensor.new_empty(tensor.shape) for tensor in arguments[:4] if tensor is not None]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    device = _memory.current(arguments[0].device)
    out, log_sums = _empty_results(*arguments)
    _native.attention_forward(device, _describe(*arguments), (view(out), view(log_sums)))
    return out, log_sums


def _backward(out: Tensor, log_sums: Tensor, out_gradient: Tensor, *arguments: Any) -> list[Tensor]:
    gradients = _empty_gradients(out, log_sums, out_gradient, *arguments)
    saved, views = (view(out), view(log_sums), view(out_gradient)), [view(gradient) for gradient in gradients]
    of_sinks = views[3] if len(views) > 3 else None
    _native.attention_backward(_memory.current(out.device), _describe(*arguments), saved, views[:3], of_sinks)
    return gradients


def _needs_dispatcher(*tensors: Tensor) -> bool:
    """Tracers and subclasses of Tensor cannot look into native code, so they get each pass as an operator.

    Other calls skip PyTorch's dispatcher, which would take longer than all the rest.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode():
        return True
    return not _memory.PLAIN_TENSORS.issuperset(map(type, tensors))


def _needs_autograd(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> bool:
    is_trained = query.requires_grad or key.requires_grad or value.requires_grad
    return torch.is_grad_enabled() and (is_trained or (sinks is not None and sinks.requires_grad))


_LIBRARY = torch.library.Library("lanefuse", "DEF")
_LIBRARY.define(f"attention_forward({_SCHEMA}) -> (Tensor, Tensor)")
_LIBRARY.define(f"attention_backward(Tensor out, Tensor log_sums, Tensor out_gradient, {_SCHEMA}) -> Tensor[]")
_LIBRARY.impl("attention_forward", _forward, "CompositeExplicitAutograd")
_LIBRARY.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("lanefuse::attention_forward", _empty_results, lib=_LIBRARY)
torch.library.register_fake("lanefuse::attention_backward", _empty_gradients, lib=_LIBRARY)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _gradients(backward: Any, ctx: Any, out_gradient: Tensor) -> tuple[Tensor | None, ...]:
    out, log_sums, *tensors = ctx.saved_tensors
    arguments = (*tensors, *ctx.settings)
    gradients = backward(out, log_sums, out_gradient, *arguments)
    return (*gradients, *[None] * (len(arguments) - len(gradients)))


def _refuse_second_derivative(*_: Any) -> None:
    raise NotImplementedError("lanefuse's attention has no second derivative")


torch.library.register_autograd("lanefuse::attention_backward", _refuse_second_derivative, lib=_LIBRARY)
torch.library.register_autograd(
    "lanefuse::attention_forward",
    lambda ctx, out_gradient, _: _gradients(torch.ops.lanefuse.attention_backward, ctx, out_gradient),
    setup_context=_save,
    lib=_LIBRARY,
)


class _Attention(torch.autograd.Function):
    """Each argument of `apply` takes time, so those that have no gradient come as one."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, settings: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor]:
        arguments = (query, key, value, sinks, *settings)
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, out_gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Under create_graph, the operator leaves a node that refuses. A gradient that is all zeros may have no memory.
        is_unusual = torch.is_grad_enabled() or _needs_dispatcher(out_gradient) or out_gradient.data_ptr() == 0
        return _gradients(torch.ops.lanefuse.attention_backward if is_unusual else _backward, ctx, out_gradient)[:5]
