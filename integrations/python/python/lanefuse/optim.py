"""Fused optimisers with the arguments, the defaults and the state of those in torch.optim.

Weights are float32 or bfloat16. The arithmetic is float32, and bfloat16 results are rounded stochastically, so that
updates too small for that type still add up. The same inputs give the same bits, in every process.
"""

import math
from typing import Any

from torch import Tensor

from . import _native
from ._fused_optimizer import FusedOptimizer, Group, StateShapes

__all__ = ["Adafactor", "AdamW"]


class AdamW(FusedOptimizer):
    """torch.optim.AdamW in one launch for each group.

    `eight_bit` keeps each moment in one byte, and can differ between groups. `foreach` and `fused` change nothing.
    `amsgrad`, `maximize`, `capturable` and `differentiable` must be False.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eight_bit: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "eight_bit": eight_bit}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, options | flags)

    def _algorithm(self, group: Group) -> _native.Algorithm:
        (beta1, beta2), eps = group["betas"], group["eps"]
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError(f"betas must be at least 0 and less than 1, but are {group['betas']}")
        if not eps > 0:
            raise ValueError(f"eps must be positive, but is {eps}")
        if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
            raise NotImplementedError("lanefuse's AdamW needs decoupled_weight_decay")
        return _native.Algorithm.adamw(beta1, beta2, eps, bool(group["eight_bit"]))

    def _state_shapes(self, group: Group, weight: Tensor) -> StateShapes:
        shape, moments = tuple(weight.shape), ("exp_avg", "exp_avg_sq")
        if not group["eight_bit"]:
            return [(moment, shape) for moment in moments]
        parts = (("codes", shape), ("exponents", (math.ceil(weight.numel() / 64),)))
        return [(f"{moment}_{part}", part_shape) for moment in moments for part, part_shape in parts]


class Adafactor(FusedOptimizer):
    """torch.optim.Adafactor in five launches for each group, with its state in float32.

    It differs in one way. PyTorch raises its estimate of the squared gradient to floors that come from `eps[0]`, which
    is by default the precision of the weight's type. This one adds 1e-30 to the squared gradient instead, as the paper
    does, so `eps[0]` must be None or 1e-30. `foreach` changes nothing, and `maximize` must be False.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d, "weight_decay": weight_decay}
        # PyTorch's class needs "foreach" in a state_dict that it loads.
        super().__init__(params, options | {"maximize": maximize, "foreach": foreach})

    def _algorithm(self, group: Group) -> _native.Algorithm:
        decay, (added, least_rms), threshold = group["beta2_decay"], group["eps"], group["d"]
        if added not in (None, 1e-30):
            raise NotImplementedError(f"lanefuse's Adafactor takes None or 1e-30 for eps[0], but it is {added}")
        if not (decay <= 0 and least_rms >= 0 and threshold >= 1):
            found = f"{decay}, {least_rms} and {threshold}"
            raise ValueError(f"beta2_decay must be at most 0, eps[1] at least 0 and d at least 1, but they are {found}")
        return _native.Algorithm.adafactor(decay, threshold, least_rms)

    def _state_shapes(self, group: Group, weight: Tensor) -> StateShapes:
        if weight.dim() < 2:
            return [(None, (0,)), ("variance", tuple(weight.shape))]
        *batches, rows, columns = weight.shape
        return [("row_var", (*batches, rows, 1)), ("col_var", (*batches, 1, columns))]
