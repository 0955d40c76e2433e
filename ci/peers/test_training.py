"""Training follows transformers' Trainer, and peft, at every step. Needs no network.

The bf16 tests run on the simulated families, or as these variables say:

    LANEFUSE_DEVICES  the values of --device, with spaces between them
    LANEFUSE_PATH     the value of --path
    LANEFUSE_PREFIX   a command to run the binary under, such as an emulator; `-k smallest` suits a slow one
"""

import functools
import json
import os
import shlex
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

import reference
import tiny
from programs import lanefuse

DEVICES = (os.environ.get("LANEFUSE_DEVICES") or "sim:gfx1031 sim:gfx1151 sim:gfx1201 sim:gfx942").split()
PATH = os.environ.get("LANEFUSE_PATH") or "auto"
PREFIX = shlex.split(os.environ.get("LANEFUSE_PREFIX", ""))

F32_TOLERANCE, BF16_TOLERANCE = 0.002, 0.02
MAX_GRAD_NORM = 0.5
CHECKPOINTING = ["gradient_checkpointing", "no_gradient_checkpointing"]
LORA = {"lora_r": 8, "lora_alpha": 24}
METHODS = {
    "full": {},
    "lora": LORA,
    "both_ends": LORA | {"modules_to_save": "embed_tokens,lm_head"},
    "head": LORA | {"modules_to_save": "lm_head"},
    "experts": LORA | {"lora_r": 3, "lora_targets": "all-linear,experts"},
    # peft takes these for the routed experts too, and doubles the rank of their gates and ups.
    "old_names": LORA | {"lora_targets": "gate,up,down"},
}
# 8-bit AdamW approximates AdamW, so that is what it is held to.
PEER_OPTIMISERS = {"adamw": "adamw_torch", "adamw_8bit": "adamw_torch", "adafactor": "adafactor"}


class Case(NamedTuple):
    shape: str
    saved_as: str
    optim: str
    method: str

    def __str__(self):
        return "-".join(self)

    @property
    def is_brief(self):
        """For the models that take long on a simulator or an emulator."""
        return self.shape == "smallest" or (
            self.shape in tiny.HYBRID_FAMILIES + tiny.VARIANTS and self.saved_as == "bf16"
        )

    @property
    def rows(self):
        if self.is_brief:
            return tiny.SHORT if self.shape == "smallest" else tiny.SHORT[:3]
        return tiny.RAGGED

    @property
    def arguments(self):
        """In the names that both sides share. Of the nine ragged rows, an epoch's last window gets only one."""
        common = {
            "learning_rate": 1e-3 if self.method == "full" else 3e-3,
            "lr_scheduler_type": "cosine",
            "weight_decay": 0.5,
            "max_grad_norm": MAX_GRAD_NORM,
            "gradient_accumulation_steps": 2,
            "logging_steps": 1,
            "save_strategy": "no",
        }
        if self.is_brief:
            return common | {"per_device_train_batch_size": 1, "num_train_epochs": 1}
        return common | {"per_device_train_batch_size": 2, "num_train_epochs": 2, "warmup_steps": 2}

    def train(self, base, folder, prefix=(), **options):
        """Runs lanefuse, and returns its output folder."""
        data, output = tiny.write_rows(folder / "rows.jsonl", self.rows), folder / "output"
        options = self.arguments | METHODS[self.method] | options
        lanefuse(
            "train", prefix, model=base, data=data, output_dir=output, optim=self.optim, no_shuffle=True, **options
        )
        return output


# Every family meets every type of file, both exact optimisers and both methods.
CASES = [
    Case(shape, list(tiny.DTYPES)[(row + column) % 3], optim, method)
    for row, shape in enumerate(tiny.FAMILIES)
    for column, (optim, method) in enumerate(
        [("adamw", "full"), ("adafactor", "full"), ("adamw", "lora"), ("adafactor", "lora")]
    )
]
HYBRID_CASES = [
    *(Case(shape, "f32", "adamw", method) for shape in tiny.HYBRID_FAMILIES for method in ("full", "lora")),
    Case("qwen3_window", "f32", "adamw", "full"),
    Case("mistral_window", "f32", "adamw", "lora"),
    Case("ministral3", "f32", "adamw", "full"),
    Case("phi4", "f32", "adafactor", "full"),
    Case("phi4_mini", "f32", "adamw", "lora"),
    Case("qwen3next", "f32", "adafactor", "full"),
    Case("qwen3next", "f32", "adamw", "lora"),
    Case("qwen3moe_mixed", "f32", "adamw", "lora"),
    Case("qwen35moe", "f32", "adafactor", "full"),
    Case("gemma4_experts", "f32", "adamw", "full"),
    Case("gemma4_experts", "f32", "adamw", "lora"),
    Case("gpt_oss", "f32", "adamw", "full"),
    Case("gpt_oss", "f32", "adamw", "lora"),
    Case("qwen3", "f32", "adamw", "both_ends"),
    Case("llama", "f32", "adafactor", "head"),
    Case("qwen35moe", "f32", "adamw", "experts"),
    Case("qwen3moe_mixed", "f32", "adafactor", "old_names"),
]
# With checkpointing, these take their shared keys and their layers' inputs from the first pass.
SHARING_CASES = [Case("gemma4_sharing", "f32", "adamw", method) for method in ("full", "lora")]
EIGHT_BIT_CASES = [Case("llama", "f32", "adamw_8bit", "full"), Case("qwen3", "bf16", "adamw_8bit", "lora")]
BF16_CASES = [
    Case("llama", "bf16", "adafactor", "full"),
    Case("qwen2", "f16", "adamw", "lora"),
    Case("qwen2", "bf16", "adamw", "full"),
    Case("qwen3", "f32", "adafactor", "lora"),
    Case("qwen3", "bf16", "adamw_8bit", "full"),
    Case("smallest", "bf16", "adamw", "full"),
    Case("smallest", "bf16", "adafactor", "lora"),
]


class Expected(NamedTuple):
    log: list
    initial_weights: dict
    final_weights: dict


def weights(folder):
    """Of an adapter as they are saved, and of a model as transformers loads its text model."""
    if (folder / "adapter_model.safetensors").exists():
        return load_file(folder / "adapter_model.safetensors")
    return reference.text_weights(reference.load(folder))


@pytest.fixture(scope="session")
def peer(tiny_model, tmp_path_factory):
    @functools.cache
    def run(case):
        base, folder, adapter = tiny_model(case.shape, case.saved_as), tmp_path_factory.mktemp("peer"), None
        if case.method != "full":
            # A step at rate 0 leaves the adapter as lanefuse drew it.
            adapter = case.train(base, folder, max_steps=1, learning_rate=0)
        arguments = case.arguments | {"optim": PEER_OPTIMISERS[case.optim]}
        log = reference.train(base, adapter, case.rows, arguments, folder / "peer")
        assert all(entry["grad_norm"] > MAX_GRAD_NORM for entry in log), "clipping must bite"
        return Expected(log, weights(adapter or base), weights(folder / "peer"))

    return run


@pytest.fixture
def assert_follows(record_property):
    def check(output, expected, tolerance):
        log = json.loads((output / "trainer_state.json").read_text())["log_history"]
        assert [entry["step"] for entry in log] == [entry["step"] for entry in expected.log]
        for name, limit in ("learning_rate", 1e-9), ("loss", tolerance), ("grad_norm", tolerance):
            ours, theirs = [entry[name] for entry in log], [entry[name] for entry in expected.log]
            if name != "learning_rate":
                record_property(name, max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)))
            assert ours == pytest.approx(theirs, rel=limit), name

    return check


@pytest.mark.parametrize(
    ("case", "checkpointing"),
    [(case, way) for case in CASES + SHARING_CASES for way in CHECKPOINTING]
    + [(case, CHECKPOINTING[index // 2 % 2]) for index, case in enumerate(HYBRID_CASES)],
    ids=str,
)
def test_f32(case, checkpointing, tiny_model, peer, assert_follows, tmp_path, record_property):
    output = case.train(tiny_model(case.shape, case.saved_as), tmp_path, dtype="f32", **{checkpointing: True})
    expected, ours = peer(case), weights(output)
    assert_follows(output, expected, F32_TOLERANCE)

    # Relative to how far training moved each tensor: relative to its size, an untrained one would pass.
    assert ours.keys() == expected.final_weights.keys()
    errors = {
        name: float((ours[name] - final).norm() / (final - expected.initial_weights[name]).norm())
        for name, final in expected.final_weights.items()
    }
    record_property("weights", max(errors.values()))
    assert {name: error for name, error in errors.items() if not error <= F32_TOLERANCE} == {}


@pytest.mark.parametrize("shape", ["gemma4", "qwen35moe", *tiny.LONG_VARIANTS])
def test_lora_on_an_export(shape, tiny_model, peer, assert_follows, tmp_path):
    case, file = Case(shape, "f32", "adamw", "lora"), tmp_path / "model.gguf"
    lanefuse("export", model=tiny_model(shape, "f32"), output=file, type="f32")
    output = case.train(file, tmp_path, dtype="f32")
    assert_follows(output, peer(case), F32_TOLERANCE)
    assert weights(output).keys() == peer(case).final_weights.keys()


@pytest.mark.parametrize("shape", [*tiny.HYBRID_FAMILIES, *tiny.LONG_VARIANTS])
def test_bf16_with_large_heads_experts_or_delta_nets(shape, tiny_model, peer, assert_follows, tmp_path):
    case = Case(shape, "bf16", "adamw", "full")
    output = case.train(tiny_model(shape, "bf16"), tmp_path, PREFIX, device=DEVICES[0], path=PATH, dtype="bf16")
    assert_follows(output, peer(case), BF16_TOLERANCE)


@pytest.mark.parametrize("case", EIGHT_BIT_CASES, ids=str)
def test_8_bit_moments(case, tiny_model, peer, assert_follows, tmp_path):
    output = case.train(tiny_model(case.shape, case.saved_as), tmp_path, dtype="f32")
    assert_follows(output, peer(case), BF16_TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", BF16_CASES, ids=str)
def test_bf16(case, device, tiny_model, peer, assert_follows, tmp_path):
    checkpointing = CHECKPOINTING[BF16_CASES.index(case) % 2]
    base = tiny_model(case.shape, case.saved_as)
    output = case.train(base, tmp_path, PREFIX, device=device, path=PATH, dtype="bf16", **{checkpointing: True})
    assert_follows(output, peer(case), BF16_TOLERANCE)


@pytest.mark.parametrize("device", [DEVICES[0], *(pytest.param(one, marks=pytest.mark.long) for one in DEVICES[1:])])
@pytest.mark.parametrize(("shape", "method"), [("smallest", "both_ends"), ("qwen35moe", "experts")])
def test_bf16_with_saved_modules_or_adapted_experts(shape, method, device, tiny_model, peer, assert_follows, tmp_path):
    case = Case(shape, "bf16", "adamw", method)
    output = case.train(tiny_model(shape, "bf16"), tmp_path, PREFIX, device=device, path=PATH, dtype="bf16")
    assert_follows(output, peer(case), BF16_TOLERANCE)
