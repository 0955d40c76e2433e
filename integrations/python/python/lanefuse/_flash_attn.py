"""Attention with the signatures of the package flash-attn."""

import operator
from typing import NamedTuple, TypeAlias

from torch import SymInt, Tensor

from ._attention import Packing, attention, check_tensor, refuse_dropout

Result: TypeAlias = Tensor | tuple[Tensor, Tensor, Tensor]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """Returns softmax(softmax_scale * q @ k.T) @ v for each head.

    Args:
        q: [batch, queries, heads, size], in bfloat16, float16 or float32. The size is at most 512.
        k, v: [batch, keys, key heads, size]. The key heads must divide the heads.
        dropout_p: Must be 0.
        softmax_scale: By default 1 / sqrt(size).
        causal: Hides the keys after a query's position. The last query stands at the last key, and a query that sees
            no key gives zeros.
        window_size: How many keys a query sees before its position, and after it; -1 for all.
        softcap: If positive, each scaled product x becomes softcap * tanh(x / softcap).
        alibi_slopes: Must be None.
        deterministic: Changes nothing, since every run gives the same bits.
        return_attn_probs: Returns the output, the natural log of each softmax's denominator as float32 [batch, heads,
            queries], and an empty tensor where flash-attn has its dropout mask. No gradient flows through the logs.
        sinks: A learnt score for each head, which joins each of its softmaxes and has no value.
    """
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run((q, k, v), None, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """`flash_attn_func`, with `qkv` as [batch, tokens, 3, heads, size]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run(_unpack("qkv", qkv, 3, 5), None, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """`flash_attn_func`, with `kv` as [batch, keys, 2, key heads, size]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run((q, *_unpack("kv", kv, 2, 5)), None, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """`flash_attn_func` for sequences that follow one another in tensors of [tokens, heads, size].

    Args:
        cu_seqlens_q, cu_seqlens_k: int32, on the tensors' device. Sequence i has the tokens from element i up to
            element i + 1. Tokens outside all sequences give zeros.
        max_seqlen_q, max_seqlen_k: No sequence may be longer. On the CPU, wrong offsets or maxima raise ValueError.
            A GPU is never waited for, so there they fill the results with NaNs.
        block_table: Must be None.
    """
    if block_table is not None:
        raise NotImplementedError("lanefuse's Python package has no paged attention, so block_table must be None")
    packing = _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run((q, k, v), packing, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """`flash_attn_varlen_func`, with `qkv` as [tokens, 3, heads, size]."""
    packing = _packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run(_unpack("qkv", qkv, 3, 4), packing, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Result:
    """`flash_attn_varlen_func`, with `kv` as [keys, 2, key heads, size]."""
    packing = _packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, sinks)
    return _run((q, *_unpack("kv", kv, 2, 4)), packing, options)


class _Options(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: Tensor | None
    return_attn_probs: bool
    sinks: Tensor | None


def _run(inputs: tuple[Tensor, ...], packing: Packing | None, options: _Options) -> Result:
    refuse_dropout("dropout_p", options.dropout_p)
    if options.alibi_slopes is not None:
        raise NotImplementedError("lanefuse has no ALiBi, so alibi_slopes must be None")
    (query, key, value), (left, right) = inputs, options.window_size
    window = (left, 0 if options.causal else right)
    out, log_sums = attention(query, key, value, options.softmax_scale, window, options.softcap, options.sinks, packing)
    return (out, log_sums, out.new_empty(0)) if options.return_attn_probs else out


def _packing(query_offsets: Tensor, key_offsets: Tensor, max_queries: int, max_keys: int) -> Packing:
    check_tensor("cu_seqlens_q", query_offsets)
    check_tensor("cu_seqlens_k", key_offsets)
    return Packing(query_offsets.contiguous(), key_offsets.contiguous(), _integer(max_queries), _integer(max_keys))


def _integer(length: int) -> int:
    """Callers also pass a tensor of one integer. Converting a symbolic one would make torch.compile fix its value."""
    return length if isinstance(length, int | SymInt) else operator.index(length)


def _unpack(name: str, packed: Tensor, count: int, rank: int) -> tuple[Tensor, ...]:
    check_tensor(name, packed)
    if packed.dim() != rank or packed.shape[-3] != count:
        layout = f"[{'batch, ' if rank == 5 else ''}tokens, {count}, heads, size]"
        raise ValueError(f"{name} must be {layout}, but is {list(packed.shape)}")
    return tuple(packed.unbind(-3))
