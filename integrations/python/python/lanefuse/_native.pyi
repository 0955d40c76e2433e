from collections.abc import Callable, Sequence

__version__: str

# An address, the name of a type, a shape, and strides in elements.
_View = tuple[int, str, Sequence[int], Sequence[int]]
_Arguments = tuple[
    Sequence[_View],
    _View | None,
    tuple[Sequence[_View], int, int] | None,
    float,
    tuple[int | None, int | None],
    float | None,
]

class Device:
    def __init__(self, name: str) -> None: ...
    def on_stream(self, stream: int, allocate: Callable[[int], tuple[int, object]]) -> Device: ...
    def synchronize(self) -> None: ...

class Algorithm:
    @staticmethod
    def adamw(beta1: float, beta2: float, epsilon: float, eight_bit: bool) -> Algorithm: ...
    @staticmethod
    def adafactor(decay_rate: float, clip_threshold: float, least_rms: float) -> Algorithm: ...
    def state_layout(self, dtype: str, shape: Sequence[int]) -> list[tuple[str, int]]: ...

class Optimizer:
    def __init__(
        self,
        device: Device,
        algorithm: Algorithm,
        parameters: Sequence[tuple[_View, _View, Sequence[_View]]],
        weight_decay: float,
        seed: int,
    ) -> None: ...
    def step(self, learning_rate: float, steps_so_far: int) -> None: ...

def attention_forward(device: Device, arguments: _Arguments, results: Sequence[_View]) -> None: ...
def attention_backward(
    device: Device, arguments: _Arguments, saved: Sequence[_View], gradients: Sequence[_View], of_sinks: _View | None
) -> None: ...
