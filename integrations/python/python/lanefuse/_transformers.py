"""attn_implementation="lanefuse" in transformers.

A model first asks for a mask, once for all layers of a kind, and then hands that to each layer's attention. Ours is no
matrix, but a description: a window, and the sequences into which the tokens are cut.
"""

import contextlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._attention import Packing, attention, autocast, refuse_dropout

REMEDY = "; use another attn_implementation"
NOT_A_TENSOR = "lanefuse makes no matrix of the mask, but this model needs one"
# Arguments of some models' attention that change its result.
NOT_BUILT = ("position_bias", "head_mask", "indices", "block_indices", "sinks", "cache")


@dataclass
class Mask:
    # How many keys a query sees to its left and to its right; -1 for all.
    left: int = -1
    right: int = -1
    # The sequences, over all rows of the batch one after another.
    packing: Packing | None = None
    # For padded rows: [batch, tokens] indices that move each row's padding to its front.
    query_order: Tensor | None = None
    key_order: Tensor | None = None

    # A model that treats this as a tensor computes a part of its attention itself.
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{NOT_A_TENSOR}, and asks for its {name}" + REMEDY)

    def __getitem__(self, _: object) -> NoReturn:
        raise NotImplementedError(NOT_A_TENSOR + REMEDY)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(NOT_A_TENSOR + REMEDY)


def register() -> None:
    # A transformers that is too old for these refuses the name itself.
    with contextlib.suppress(ImportError):
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register("lanefuse", forward)
        AttentionMaskInterface.register("lanefuse", torch.compiler.disable(make_mask))


def make_mask(
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Mask:
    mask = Mask()
    _read_pattern(mask_function, mask)
    goes_by_position = (mask.left, mask.right) != (-1, -1)
    if goes_by_position and (isinstance(q_offset, Tensor) or q_offset + q_length != kv_offset + kv_length):
        raise NotImplementedError("lanefuse needs the last query at the last key, which a static cache breaks" + REMEDY)
    if attention_mask is None:
        return mask
    is_real = attention_mask[:, kv_offset : kv_offset + kv_length]
    if is_real.shape[1] != kv_length:
        raise ValueError(f"attention_mask covers {attention_mask.shape[1]} tokens, not {kv_offset + kv_length}")
    if any(0 < side < kv_length - 1 for side in (mask.left, mask.right)) and _has_gap(is_real):
        raise NotImplementedError("lanefuse cannot slide a window over padding that lies between real tokens" + REMEDY)
    # Each row becomes two sequences, its padding and its real tokens. The host never has to learn their lengths.
    mask.key_order, key_offsets = _padding_first(is_real)
    is_real_query = is_real[:, kv_length - q_length :] if goes_by_position else is_real.new_ones(len(is_real), q_length)
    mask.query_order, query_offsets = _padding_first(is_real_query)
    mask.packing = Packing(query_offsets, key_offsets, q_length, kv_length)
    return mask


def _read_pattern(function: Callable[..., Any], mask: Mask) -> None:
    """transformers builds a mask's pattern from closures. Those that the kernels can express go into `mask`."""
    name = getattr(function, "__qualname__", repr(function)).partition(".")[0]
    is_known = getattr(function, "__module__", None) == "transformers.masking_utils"
    captured = inspect.getclosurevars(function).nonlocals if is_known else {}
    match name if is_known else None:
        case "and_masks":
            for part in captured["mask_functions"]:
                _read_pattern(part, mask)
        case "remap_positions_for_packed_sequence":
            _read_pattern(captured["mask_function"], mask)
        case "bidirectional_mask_function":
            pass
        case "causal_mask_function":
            mask.right = 0
        case "sliding_window_overlay":
            mask.left = _narrower(mask.left, captured["sliding_window"] - 1)
        case "sliding_window_bidirectional_overlay":
            mask.left, mask.right = (_narrower(side, captured["sliding_window"]) for side in (mask.left, mask.right))
        case "packed_sequence_mask_function":
            mask.packing = _packed(captured["packed_sequence_mask"])
        case _:
            raise NotImplementedError(f"lanefuse cannot express the mask {name}" + REMEDY)


def _narrower(side: int, keys: int) -> int:
    return keys if side < 0 else min(side, keys)


def _has_gap(is_real: Tensor) -> bool:
    """Whether a row has several runs of real tokens, which taking out the padding would bring closer. This waits."""
    starts_run = torch.nn.functional.pad(is_real.int(), (1, 0)).diff() > 0
    return bool((starts_run.sum(1) > 1).any())


def _padding_first(is_real: Tensor) -> tuple[Tensor, Tensor]:
    real = is_real.sum(1)
    lengths = torch.stack([is_real.shape[1] - real, real], 1).flatten()
    return is_real.to(torch.uint8).argsort(dim=1, stable=True), _offsets(lengths)


def _packed(sequence_ids: Tensor) -> Packing:
    """This waits for the GPU, as transformers has just done to find that the rows are packed."""
    rows, tokens = sequence_ids.shape
    apart = sequence_ids + tokens * torch.arange(rows, device=sequence_ids.device)[:, None]
    _, lengths = apart.flatten().unique_consecutive(return_counts=True)
    offsets, longest = _offsets(lengths), int(lengths.max())
    return Packing(offsets, offsets, longest, longest)


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size] and no weights."""
    refuse_dropout("the config's attention dropout", dropout)
    for name in NOT_BUILT:
        if others.get(name) is not None:
            raise NotImplementedError(f"lanefuse's attention takes no {name}" + REMEDY)
    if others.get("output_attentions"):
        raise NotImplementedError("lanefuse never holds the weights that output_attentions asks for" + REMEDY)
    mask = _mask_of_layer(module, attention_mask, others)
    query, key, value = (tensor.transpose(1, 2) for tensor in autocast(query, key, value))
    settings = (scaling, (mask.left, mask.right), softcap or 0.0, s_aux)
    if mask.packing is None:
        return attention(query, key, value, *settings)[0].contiguous(), None

    # A model's layers may be spread over several devices.
    query_offsets, key_offsets, max_queries, max_keys = mask.packing
    packing = Packing(query_offsets.to(query.device), key_offsets.to(query.device), max_queries, max_keys)
    pairs = ((query, mask.query_order), (key, mask.key_order), (value, mask.key_order))
    queries, keys, values = (_reorder(tensor, order).flatten(0, 1) for tensor, order in pairs)
    out = attention(queries, keys, values, *settings, packing)[0].unflatten(0, query.shape[:2])
    return _reorder(out, None if mask.query_order is None else mask.query_order.argsort(1)).contiguous(), None


def _mask_of_layer(module: torch.nn.Module, given: Mask | Tensor | None, others: dict[str, Any]) -> Mask:
    if given is None:
        is_causal, window = others.get("is_causal"), others.get("sliding_window")
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        reach = -1 if window is None else window - 1
        given = Mask(reach, 0 if is_causal else reach)
    if not isinstance(given, Mask):
        raise NotImplementedError("lanefuse takes a mask of padding, but no ready-made attention_mask" + REMEDY)
    if others.get("cu_seq_lens_q") is None:
        return given
    if given.key_order is not None:
        raise NotImplementedError("lanefuse takes cu_seq_lens_q or an attention_mask, but not both")
    offsets = [others[name].to(torch.int32) for name in ("cu_seq_lens_q", "cu_seq_lens_k")]
    packing = Packing(offsets[0], offsets[1], int(others["max_length_q"]), int(others["max_length_k"]))
    return Mask(given.left, given.right, packing)


def _reorder(tensor: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return tensor
    if order.shape != tensor.shape[:2]:
        raise ValueError(f"attention_mask is for {list(order.shape)} tokens, but there are {list(tensor.shape[:2])}")
    return tensor.gather(1, order.to(tensor.device)[:, :, None, None].expand(tensor.shape))
