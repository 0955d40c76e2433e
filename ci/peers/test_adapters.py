"""Adapters on a base that is quantised as it loads, with saved modules, or on routed experts. Needs no network.

test_training.py holds the training of the latter two to peft's.
"""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import reference
import tiny
from programs import greedy, lanefuse
from test_families import F32_TOLERANCE, LLAMA_CPP_TOLERANCE, dequantised, errors, llama_cpps_reply, logprobs, our_reply
from test_training import Case

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
BOTH_ENDS = ATTENTION | {"modules_to_save": ["embed_tokens", "lm_head"]}
BOTH_PARAMETERS = ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
OLD_NAMES = {"target_modules": ["gate_proj", "up_proj", "down_proj"]}
# Of these shapes qwen3 and gemma3 are tied, and gemma3 is multimodal.
PEFTS = {
    "both_ends": ("qwen3", BOTH_ENDS),
    "kept_tied": ("qwen3", BOTH_ENDS | {"ensure_weight_tying": True}),
    "head": ("qwen3", ATTENTION | {"modules_to_save": ["lm_head"]}),
    "embedding": ("gemma3", ATTENTION | {"modules_to_save": ["embed_tokens"]}),
    "untied": ("llama", BOTH_ENDS),
    "experts": ("qwen35moe", BOTH_PARAMETERS | {"rank_pattern": {"down_proj": 3}}),
    "one_parameter": ("qwen3moe", {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
    "packed_experts": ("gpt_oss", BOTH_PARAMETERS),
    "beside_dense": ("gemma4_experts", BOTH_PARAMETERS | {"target_modules": []}),
    "old_names": ("qwen3next", OLD_NAMES),
}
QUICK = ["both_ends", "kept_tied", "experts"]


def largest_error(steps, model):
    return errors(steps, logprobs(model, steps)).abs().max()


def pefts_adapter(base, adapter, options):
    torch.manual_seed(0)
    model = get_peft_model(reference.load(base), LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options))
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += weight.std() * torch.randn_like(weight)
    model.save_pretrained(adapter)
    return model.eval()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.long) for kind in PEFTS]
)
def test_pefts_adapter_works_beside_a_model_merged_and_alone(kind, tiny_model, tmp_path):
    shape, options = PEFTS[kind]
    base, adapter, file = tiny_model(shape, "f32"), tmp_path / "adapter", tmp_path / "model.gguf"
    model = pefts_adapter(base, adapter, options)
    steps = our_reply(base, "--adapter", adapter)
    assert largest_error(steps, model) <= F32_TOLERANCE < 0.1 < largest_error(steps, reference.load(base))

    lanefuse("export", model=base, adapter=adapter, output=tmp_path / "merged.gguf", type="f32")
    assert largest_error(llama_cpps_reply(tmp_path / "merged.gguf"), model) <= LLAMA_CPP_TOLERANCE

    lanefuse("export", model=base, output=file, type="f32")
    assert largest_error(our_reply(file, "--adapter", adapter), model) <= F32_TOLERANCE
    alone = {"model": base, "adapter": adapter, "adapter_only": True, "output": tmp_path / "adapter.gguf"}
    if "modules_to_save" in options:
        with pytest.raises(RuntimeError, match="leave out --adapter-only"):
            lanefuse("export", **alone)
    else:
        lanefuse("export", **alone)
        assert largest_error(llama_cpps_reply(file, lora=alone["output"]), model) <= LLAMA_CPP_TOLERANCE


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("qwen3", {"modules_to_save": "embed_tokens"}),
        ("qwen3", {"modules_to_save": "lm_head", "load_in_4bit": True}),
        ("qwen35moe", {"lora_targets": "all-linear,experts"}),
        ("gpt_oss", {"lora_targets": "all-linear,experts"}),
        ("qwen3next", {"lora_targets": "in_proj_qkvz,gate,up,down", "quantize_base": "q8_0"}),
        pytest.param("gemma3", {"modules_to_save": "embed_tokens,lm_head"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_the_merged_model_is_what_peft_makes_of_the_original_weights(shape, options, tiny_model, tmp_path):
    base, output = tiny_model(shape, "f32"), tmp_path / "output"
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT)
    lanefuse("train", model=base, data=data, output_dir=output, lora_r=3, max_steps=2, learning_rate=0.03, **options)
    merged = reference.text_weights(reference.load(output / "merged"))
    torch.testing.assert_close(merged, reference.text_weights(reference.load(base, output).merge_and_unload()))


def test_a_copy_that_peft_keeps_tied_is_trained_and_saved_as_one(tiny_model, tmp_path):
    base, start, output = tiny_model("qwen3", "f32"), tmp_path / "start", tmp_path / "output"
    pefts_adapter(base, start, PEFTS["kept_tied"][1])
    case = Case("qwen3", "f32", "adamw", "full")
    case.train(base, tmp_path, adapter=start)
    expected = reference.train(base, start, case.rows, case.arguments | {"optim": "adamw_torch"}, tmp_path / "peer")
    assert figures(log_of(output)) == pytest.approx(figures(expected), rel=0.002)
    assert reference.load(output / "merged").config.tie_word_embeddings
    ours, theirs = (logprobs(reference.load(base, folder), []) for folder in (output, tmp_path / "peer"))
    assert (ours - theirs).abs().max() <= 10 * F32_TOLERANCE


def test_lora_on_keys_that_a_layer_takes_from_another_changes_nothing(tiny_model, tmp_path):
    base, file = tiny_model("gemma4_sharing", "f32"), tmp_path / "adapter_model.safetensors"
    pefts_adapter(base, tmp_path, {"target_modules": r".*language_model.*\.k_proj"})
    expected, tensors = greedy(base, "Sky?", 8, adapter=tmp_path)["tokens"], load_file(file)
    unused = {name.replace(".0.", ".3."): value.clone() for name, value in tensors.items() if ".0." in name}
    assert len(unused.keys() - tensors.keys()) == 2
    save_file(tensors | unused, file)
    assert greedy(base, "Sky?", 8, adapter=tmp_path)["tokens"] == expected


def log_of(output):
    return json.loads((output / "trainer_state.json").read_text())["log_history"]


def figures(log):
    return [entry[name] for entry in log for name in ("loss", "grad_norm")]


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", "f32", 0.002), pytest.param("sim:gfx1201", "bf16", 0.02, marks=pytest.mark.long)],
)
def test_qlora_on_experts_follows_peft_on_the_weights_of_an_export(device, dtype, tolerance, tmp_path, record_property):
    base, file = tiny.build_model(tmp_path / "model", "qwen3moe_wide", "bf16"), tmp_path / "model.gguf"
    lanefuse("export", model=base, output=file, type="q4_k_m")
    rounded = tmp_path / "rounded"
    dequantised(base, file).save_pretrained(rounded)
    AutoTokenizer.from_pretrained(base).save_pretrained(rounded)

    case = Case("qwen3moe", "bf16", "adamw", "experts")
    start = case.train(base, rounded, max_steps=1, learning_rate=0)
    arguments = case.arguments | {"optim": "adamw_torch"}
    expected, unquantised = (
        torch.tensor(figures(reference.train(model, start, case.rows, arguments, tmp_path / "peer")))
        for model in (rounded, base)
    )
    ours = torch.tensor(figures(log_of(case.train(base, tmp_path, load_in_4bit=True, device=device, dtype=dtype))))
    error, quantisation = (float((found / expected - 1).abs().max()) for found in (ours, unquantised))
    record_property("ours", error)
    record_property("the quantisation's", quantisation)
    assert error <= tolerance
    assert quantisation > 0.01, "the quantisation must matter"
