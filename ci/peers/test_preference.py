"""DPO follows TRL's DPOTrainer at every step, and a run from peft's adapter follows transformers' Trainer."""

import functools
import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

import reference
import tiny
from programs import lanefuse
from test_training import DEVICES, LORA, PATH, PREFIX

F32_TOLERANCE, BF16_TOLERANCE = 0.005, 0.02
# The last turns are the chosen and the rejected reply. The longest pair is cut.
EXCHANGES = [
    ("Sky?", "Blue by day.", "Green."),
    ("Count.", "One, two.", "Go on.", "Three, four.", "Three, five, six."),
    ("Two and two?", "4", "It falls."),
    ("Say café.", "Café, naïvely.", "No"),
    (
        "Rain?",
        "It falls when the drops in a cloud grow too heavy for the rising air to hold them up, "
        "as any child who has been out in it knows.",
        "It rises.",
    ),
    ("Who purrs?", "The cat does.", "The dog does."),
    ("Ice?", "Frozen water.", "Hot"),
    ("Hi", "Hello", "So long"),
]
ARGUMENTS = {
    "beta": 0.05,
    "max_length": 64,
    "lr_scheduler_type": "cosine",
    "weight_decay": 0.1,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 3,
    "logging_steps": 1,
    "save_strategy": "no",
}
RATES = {"full": 2e-4, "lora": 1e-3, "adapter": 3e-3}
WARMUP_RATIO = 0.2


def pair(layout, exchange):
    *prompt, chosen, rejected = exchange
    replies = {"chosen": chosen, "rejected": rejected}
    if "conversational" in layout:
        start = tiny.conversation(*prompt)
        replies = {side: [{"role": "assistant", "content": text}] for side, text in replies.items()}
    else:
        start, replies = " ".join(prompt), {side: f" {text}" for side, text in replies.items()}
    return (
        {side: start + reply for side, reply in replies.items()}
        if "implicit" in layout
        else {"prompt": start, **replies}
    )


def peft_adapter(base, folder, dropout):
    """As if it had been trained, and with options that no flag has."""
    torch.manual_seed(0)
    targets = {"target_modules": ["q_proj", "v_proj", "down_proj"], "rank_pattern": {"v_proj": 2}}
    config = LoraConfig(r=4, lora_alpha=2, lora_dropout=dropout, use_rslora=True, init_lora_weights=False, **targets)
    get_peft_model(reference.load(base), config).save_pretrained(folder)
    return folder


def train(base, rows, folder, prefix=(), evaluates=False, **options):
    data = folder / "pairs.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = ARGUMENTS | {"objective": "dpo", "no_shuffle": True, "warmup_ratio": WARMUP_RATIO} | options
    evaluation = {"eval_data": data} if evaluates else {}
    return lanefuse("train", prefix, model=base, data=data, output_dir=folder / "output", **options, **evaluation)


@pytest.fixture(scope="session")
def peer(tiny_model, tmp_path_factory):
    @functools.cache
    def run(method, layout):
        """The model, the rows, lanefuse's options for the same run, and TRL's log."""
        base, folder = tiny_model("smallest", "bf16"), tmp_path_factory.mktemp("trl")
        rows, options, adapter = [pair(layout, exchange) for exchange in EXCHANGES], {}, None
        if method == "lora":
            # A step at rate 0 leaves the adapter as lanefuse drew it.
            options, adapter = LORA, folder / "output"
            train(base, rows, folder, max_steps=1, learning_rate=0, **options)
        elif method == "adapter":
            adapter = peft_adapter(base, folder / "adapter", dropout=0.3)
            options = {"adapter": adapter}
        arguments = DPOConfig(
            **ARGUMENTS,
            output_dir=str(folder / "peer"),
            learning_rate=RATES[method],
            warmup_steps=WARMUP_RATIO,
            eval_strategy="epoch",
            eval_on_start=True,
            optim="adamw_torch",
            train_sampling_strategy="sequential",
            use_cpu=True,
            bf16=False,
            pad_to_multiple_of=None,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = DPOTrainer(
            reference.load(base, adapter),
            ref_model=None if adapter else reference.load(base),
            args=arguments,
            train_dataset=Dataset.from_list(rows),
            eval_dataset=Dataset.from_list(rows),
            processing_class=AutoTokenizer.from_pretrained(base),
        )
        trainer.train()
        return base, rows, options | {"learning_rate": RATES[method]}, trainer.state.log_history

    return run


def column(log, name):
    return {entry["step"]: entry[name] for entry in log if name in entry}


@pytest.fixture
def assert_follows(record_property):
    def check(ours, theirs, names, tolerance):
        for name in names:
            found, expected = column(ours, name), column(theirs, name)
            record_property(name, max(abs(found[step] / value - 1) for step, value in expected.items()))
            assert found == pytest.approx(expected, rel=tolerance), name
        assert column(ours, "learning_rate") == pytest.approx(column(theirs, "learning_rate"), rel=1e-9)

    return check


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("full", "conversational"),
        ("lora", "conversational implicit"),
        ("adapter", "standard"),
        ("full", "standard implicit"),
    ],
)
def test_dpo_in_f32(method, layout, peer, assert_follows, tmp_path):
    base, rows, options, theirs = peer(method, layout)
    summary = train(base, rows, tmp_path, evaluates=True, dtype="f32", **options)
    ours = summary["log_history"]
    assert summary["data"]["rows_cut"] == 1
    assert column(theirs, "loss")[6] < 0.6, "the model must move away from its reference"
    assert_follows(ours, theirs, ["loss", "grad_norm", "eval_loss"], F32_TOLERANCE)
    for name in "chosen", "rejected", "margins", "accuracies":
        # Until the first update the rewards are 0, or rounding errors, whose order means nothing.
        for key in f"rewards/{name}", f"eval_rewards/{name}":
            found, expected = (column([entry for entry in log if entry["step"] > 2], key) for log in (ours, theirs))
            assert found
            assert found == pytest.approx(expected, rel=F32_TOLERANCE, abs=1e-5), key


@pytest.mark.parametrize("device", [DEVICES[0], *(pytest.param(name, marks=pytest.mark.long) for name in DEVICES[1:])])
@pytest.mark.parametrize(("method", "layout"), [("full", "conversational"), ("lora", "conversational implicit")])
def test_dpo_in_bf16(method, layout, device, peer, assert_follows, tmp_path):
    base, rows, options, theirs = peer(method, layout)
    ours = train(base, rows, tmp_path, PREFIX, device=device, path=PATH, dtype="bf16", **options)["log_history"]
    assert_follows(ours, theirs, ["loss", "grad_norm"], BF16_TOLERANCE)


def test_fine_tuning_goes_on_from_pefts_adapter(tiny_model, assert_follows, tmp_path):
    base, output = tiny_model("smallest", "bf16"), tmp_path / "output"
    adapter, data = peft_adapter(base, tmp_path / "adapter", dropout=0), tiny.write_rows(tmp_path / "rows", tiny.RAGGED)
    arguments = {"learning_rate": 3e-3, "per_device_train_batch_size": 3, "logging_steps": 1, "num_train_epochs": 2}
    ours = lanefuse("train", model=base, adapter=adapter, data=data, output_dir=output, no_shuffle=True, **arguments)
    theirs = reference.train(base, adapter, tiny.RAGGED, arguments, tmp_path / "peer")
    assert_follows(ours["log_history"], theirs, ["loss", "grad_norm"], F32_TOLERANCE)

    tokens = torch.tensor([reference.chat_prompt(base, "Sky?")])
    found, expected = (reference.load(base, folder)(tokens).logits for folder in (output, tmp_path / "peer"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
