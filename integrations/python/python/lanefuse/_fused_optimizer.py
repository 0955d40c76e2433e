"""What the optimisers share: PyTorch's groups and state, turned into the native module's lists of pointers."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _memory, _native
from ._memory import TYPE_NAMES, TYPES, View

Group = dict[str, Any]
# The name and the shape of each tensor of a weight's state, in the native module's order. One without a name is empty.
StateShapes = list[tuple[str | None, tuple[int, ...]]]


class FusedOptimizer(torch.optim.Optimizer):
    """Updates all weights of a group that share a device and a count of steps with one native optimiser."""

    # Options of PyTorch's optimisers that change the result and are not built.
    _NOT_BUILT: ClassVar = ("amsgrad", "maximize", "capturable", "differentiable")

    def __init__(self, params: Any, defaults: Group) -> None:
        # The native optimisers of the last step, each with all that it was made from.
        self._native: dict[int, tuple[object, _native.Optimizer]] = {}
        super().__init__(params, defaults)

    def _algorithm(self, group: Group) -> _native.Algorithm:
        """Checks the options that are this algorithm's own."""
        raise NotImplementedError

    def _state_shapes(self, group: Group, weight: Tensor) -> StateShapes:
        raise NotImplementedError

    def _checked_algorithm(self, group: Group) -> _native.Algorithm:
        for name in self._NOT_BUILT:
            if group.get(name):
                raise NotImplementedError(f"lanefuse's optimisers have no {name}")
        for name in ("lr", "weight_decay"):
            if not 0 <= group[name] < math.inf:
                raise ValueError(f"{name} must be finite and not negative, but is {group[name]}")
        return self._algorithm(group)

    def add_param_group(self, param_group: Group) -> None:
        self._checked_algorithm(self.defaults | param_group)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._native = {}
        for group in self.param_groups:
            group.update(self.defaults | group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes a state_dict of this class, or of PyTorch's class of the same name."""
        # PyTorch would convert all state to its weight's type, so the state is loaded here. Doing that in the last
        # hook before and the first one after lets the user's own hooks see it.
        loaded: dict[Tensor, Group] = {}

        def take_state(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                options = self.defaults | saved_group
                self._checked_algorithm(options)
                for weight, index in zip(group["params"], saved_group["params"], strict=False):
                    if saved["state"].get(index):
                        loaded[weight] = self._copy_of_state(options, weight, saved["state"][index])
            return saved | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _copy_of_state(self, group: Group, weight: Tensor, saved: Group) -> Group:
        state = {name: value.to(weight.device, copy=True) for name, value in saved.items() if name != "step"}
        self._check_state(group, weight, state)
        return state | {"step": int(saved["step"])}

    def _check_state(self, group: Group, weight: Tensor, state: Group) -> None:
        wanted = {name: list(shape) for name, shape in self._state_shapes(group, weight) if name}
        found = {name: list(tensor.shape) for name, tensor in state.items() if name != "step"}
        if found != wanted:
            raise ValueError(f"the state of a weight of {list(weight.shape)} must be {wanted}, but is {found}")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queues the update of every weight that has a gradient, and waits for nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            # Everything is checked before the first weight changes.
            updates = [self._prepare(*bucket) for bucket in self._buckets()]
            for update in updates:
                update()
        return loss

    def _buckets(self) -> list[tuple[Group, int, list[Tensor]]]:
        """Each with its group, and the index of its first weight among all groups'."""
        buckets, index = [], 0
        for group in self.param_groups:
            members: dict[object, list[tuple[int, Tensor]]] = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None and weight.numel() > 0:
                    members[weight.device, int(self.state[weight].get("step", 0))].append((index, weight))
                index += 1
            buckets += [(group, bucket[0][0], [weight for _, weight in bucket]) for bucket in members.values()]
        return buckets

    def _prepare(self, group: Group, first: int, weights: list[Tensor]) -> Callable[[], None]:
        algorithm, device = self._checked_algorithm(group), _memory.current(weights[0].device)
        if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise NotImplementedError("lanefuse's optimisers cannot be captured in a graph")
        for weight in weights:
            _check_weight(weight)
        # The kernels take contiguous tensors, so any other is updated in a copy.
        pairs = [(weight.contiguous(), weight.grad.contiguous()) for weight in weights]

        def sources() -> object:
            state = [tensor for weight in weights for tensor in self.state[weight].values() if torch.is_tensor(tensor)]
            tensors = [(tensor.data_ptr(), tensor.dtype, tensor.shape) for pair in (*pairs, state) for tensor in pair]
            return algorithm, device, group["weight_decay"], tensors

        # A native optimiser is a table of addresses on the device. It is made again whenever one of those has moved.
        if first not in self._native or self._native[first][0] != sources():
            states = [self._state_views(group, algorithm, weight) for weight in weights]
            parameters = [(_as_matrices(w), _as_matrices(g), s) for (w, g), s in zip(pairs, states, strict=True)]
            native = _native.Optimizer(device, algorithm, parameters, group["weight_decay"], seed=first)
            self._native[first] = sources(), native

        def update() -> None:
            steps = int(self.state[weights[0]]["step"])
            self._native[first][1].step(float(group["lr"]), steps)
            for weight, (updated, _) in zip(weights, pairs, strict=True):
                if updated is not weight:
                    weight.copy_(updated)
                # So that autograd notices if a backward pass still needs the old values.
                torch.autograd.graph.increment_version(weight)
                self.state[weight]["step"] = steps + 1

        return update

    def _state_views(self, group: Group, algorithm: _native.Algorithm, weight: Tensor) -> list[View]:
        """Makes the state if there is none, and moves any that lacks the padding which the kernels need."""
        state = self.state[weight]
        views: list[View] = []
        if state:
            self._check_state(group, weight, state)
        layout = algorithm.state_layout(TYPE_NAMES[weight.dtype], _as_matrices(weight)[2])
        for (name, shape), (type_name, length) in zip(self._state_shapes(group, weight), layout, strict=True):
            if name and not (name in state and _owns_padding(state[name], TYPES[type_name], weight.device, length)):
                padded = torch.zeros(length, dtype=TYPES[type_name], device=weight.device)
                front = padded[: math.prod(shape)].view(shape)
                state[name] = front.copy_(state[name]) if name in state else front
            views.append((state[name].data_ptr() if name else 0, type_name, (length,), (1,)))
        state.setdefault("step", 0)
        return views


def _check_weight(weight: Tensor) -> None:
    if type(weight.data) not in _memory.PLAIN_TENSORS:
        raise NotImplementedError(f"lanefuse's optimisers take plain tensors, but a weight is {type(weight).__name__}")
    if weight.dtype not in (torch.float32, torch.bfloat16):
        raise TypeError(f"lanefuse's optimisers take float32 and bfloat16 weights, but one is {weight.dtype}")
    if weight.grad.dtype != weight.dtype:
        raise TypeError(f"a weight is {weight.dtype}, but its gradient is {weight.grad.dtype}")
    if weight.layout != torch.strided or weight.grad.layout != torch.strided:
        raise NotImplementedError("lanefuse's optimisers take no sparse weights or gradients")


def _as_matrices(tensor: Tensor) -> View:
    """A contiguous tensor, with all axes before the last two as one."""
    address, type_name, shape, _ = _memory.view(tensor)
    if len(shape) < 2:
        return address, type_name, (tensor.numel(),), (1,)
    *batches, rows, columns = shape
    return address, type_name, (math.prod(batches), rows, columns), (rows * columns, columns, 1)


def _owns_padding(tensor: Tensor, dtype: torch.dtype, device: torch.device, length: int) -> bool:
    is_placed = tensor.dtype == dtype and tensor.device == device and tensor.is_contiguous()
    is_whole = tensor.storage_offset() == 0 and tensor.untyped_storage().nbytes() == length * dtype.itemsize
    return bool(is_placed and is_whole)
