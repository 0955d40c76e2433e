"""The optimisers, against those of torch.optim."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch

import lanefuse

SHAPES = [(33, 70), (129,), (), (2, 3, 5, 9), (1, 40)]
NAMES = ["AdamW", "Adafactor"]
EIGHT_BIT = partial(lanefuse.optim.AdamW, eight_bit=True)


def weights(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES]
    return [torch.nn.Parameter(weight) for weight in (*made, made[0].clone().t())]


def train(optimizer, steps, scheduler=None):
    """The second weight has no gradient in every third step. Returns the weights."""
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for weight in parameters:
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape, generator=generator))
        if step % 3 == 0:
            parameters[1].grad = None
        optimizer.step()
        if scheduler:
            scheduler.step()
    return parameters


def saved_and_loaded(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


@pytest.mark.parametrize("name", NAMES)
def test_the_defaults_are_pytorchs(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (lanefuse.optim, torch.optim))
    assert [(p.name, p.kind, p.default) for p in ours.values() if p.name != "eight_bit"] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.05, "betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.3}),
        ("Adafactor", {"lr": 0.6, "beta2_decay": -0.5, "eps": (None, 2.0), "d": 1.1, "weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("scheduler", [torch.optim.lr_scheduler.CosineAnnealingLR, None])
def test_groups_and_schedulers_follow_pytorchs(device, name, options, scheduler):
    def run(module):
        parameters = weights(device)
        optimizer = getattr(module, name)([{"params": parameters[:3]}, {"params": parameters[3:]} | options])
        return train(optimizer, range(8), scheduler and scheduler(optimizer, 10))

    torch.testing.assert_close(run(lanefuse.optim), run(torch.optim), rtol=2e-5, atol=2e-5)


def test_a_scheduler_may_change_the_betas_at_each_step(device):
    def run(module):
        optimizer = module.AdamW(weights(device))
        return train(optimizer, range(8), torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10))

    torch.testing.assert_close(run(lanefuse.optim), run(torch.optim), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [lanefuse.optim.AdamW, EIGHT_BIT, lanefuse.optim.Adafactor], ids=[*NAMES, "8-bit"])
def test_resuming_gives_the_same_bits(device, make, dtype):
    first = make(weights(device, dtype), lr=0.1)
    parameters = copy.deepcopy(train(first, range(4)))
    resumed = make(parameters)
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    copied = copy.deepcopy(first)
    expected = train(first, range(4, 8))
    for optimizer in (resumed, copied):
        torch.testing.assert_close(train(optimizer, range(4, 8)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("modules", [(torch.optim, lanefuse.optim), (lanefuse.optim, torch.optim)], ids=["in", "out"])
def test_state_moves_between_pytorchs_class_and_ours(device, name, modules):
    first = getattr(modules[0], name)(weights(device), lr=0.05)
    resumed = getattr(modules[1], name)(copy.deepcopy(train(first, range(4))))
    resumed.load_state_dict(saved_and_loaded(first.state_dict()))
    torch.testing.assert_close(train(resumed, range(4, 8)), train(first, range(4, 8)), rtol=2e-5, atol=2e-5)


def test_eight_bits_take_a_quarter_and_stay_close(device):
    start, optimizer = weights(device)[0], EIGHT_BIT(weights(device))
    found, expected = (train(o, range(10))[0] - start for o in (optimizer, torch.optim.AdamW(weights(device))))
    assert (found - expected).norm() < 0.125 * expected.norm()
    state = optimizer.state_dict()["state"][0]
    assert sum(tensor.nbytes for tensor in state.values() if torch.is_tensor(tensor)) < 2.04 * start.numel()


def test_updates_too_small_for_bf16_add_up(device):
    weight = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16, device=device))
    optimizer = lanefuse.optim.AdamW([weight], lr=5e-4, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for _ in range(40):
        optimizer.step()
    assert weight.float().mean().item() == pytest.approx(1 - 40 * 5e-4, abs=1e-3)


def test_state_of_another_kind_is_refused_and_nothing_is_lost():
    optimizer, other = lanefuse.optim.AdamW(weights("cpu")), lanefuse.optim.AdamW(weights("cpu")[::-1])
    train(optimizer, [1]), train(other, [1, 2])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"the state of a weight of \[33, 70\]"):
        optimizer.load_state_dict(other.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"])


def test_a_step_that_is_refused_changes_no_weight():
    good, bad = torch.ones(3), torch.ones(3, dtype=torch.float16)
    good.grad, bad.grad = good.clone(), bad.clone()
    with pytest.raises(TypeError):
        lanefuse.optim.AdamW([{"params": [good]}, {"params": [bad]}]).step()
    assert good.tolist() == [1, 1, 1]


def test_autograd_notices_a_step_before_the_backward_pass():
    weight = torch.nn.Parameter(torch.ones(3))
    loss, weight.grad = weight.square().sum(), torch.ones(3)
    lanefuse.optim.AdamW([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
