"""Attention with the signature of PyTorch's own."""

import math

import torch
from torch import Tensor

from ._attention import attention, autocast, check_tensor, refuse_dropout


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """torch.nn.functional.scaled_dot_product_attention, without a mask or dropout.

    Tensors are [..., heads, tokens, size], and the axes before the last two are broadcast. As in PyTorch, `is_causal`
    puts the first query at the first key.
    """
    if attn_mask is not None:
        raise NotImplementedError(
            "lanefuse takes no mask, so attn_mask must be None; for padding, see flash_attn_varlen_func"
        )
    refuse_dropout("dropout_p", dropout_p)
    for name, tensor in (("the query", query), ("the key", key), ("the value", value)):
        check_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must be [..., tokens, size], but is {list(tensor.shape)}")
    query, key, value = autocast(query, key, value)
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    rank, queries, keys = max(len(query_shape), len(key_shape), len(value_shape)), query_shape[-2], key_shape[-2]
    if keys != value_shape[-2]:
        raise ValueError(f"there are {keys} keys, but {value_shape[-2]} values")
    if is_causal and keys > queries:
        key, value, keys = key[..., :queries, :], value[..., :queries, :], queries
    batch = query_shape[:-3]
    if rank != 4 or not query_shape[:-2] == key_shape[:-2] == value_shape[:-2]:
        inputs = _broadcast([query, key, value], enable_gqa)
        batch = inputs[0].shape[:-3]
        query, key, value = (tensor.reshape(math.prod(batch), *tensor.shape[-3:]) for tensor in inputs)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # The kernels put the last query at the last key. Seeing that much further to the right makes up for it.
    out, _ = attention(query, key, value, scale, (-1, queries - keys if is_causal else -1))
    out = out.transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _broadcast(inputs: list[Tensor], enable_gqa: bool) -> list[Tensor]:
    """Gives all three the same batch axes and an axis of heads, of which grouped keys and values keep fewer."""
    inputs = [tensor if tensor.dim() > 2 else tensor[None] for tensor in inputs]
    try:
        batch = torch.broadcast_shapes(*(tensor.shape[:-3] for tensor in inputs))
        key_heads = torch.broadcast_shapes(*(tensor.shape[-3:-2] for tensor in inputs[1:]))
        is_grouped = enable_gqa or key_heads == (1,)
        heads = inputs[0].shape[-3:-2] if is_grouped else torch.broadcast_shapes(inputs[0].shape[-3:-2], key_heads)
    except RuntimeError:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in inputs)
        raise ValueError(f"the shapes {shapes} cannot be broadcast; grouped queries need enable_gqa") from None
    pairs = zip(inputs, (heads, key_heads, key_heads), strict=True)
    return [tensor.expand(*batch, *own_heads, -1, -1) for tensor, own_heads in pairs]
