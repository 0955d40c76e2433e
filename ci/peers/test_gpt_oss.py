"""gpt-oss with experts in MXFP4, as it was released. Only the long tests need a network.

test_families.py and test_training.py have the same family in floats.
"""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import converter
import reference
import tiny
from programs import ROOT, lanefuse
from test_families import F32_TOLERANCE, errors, llama_cpps_reply, logprobs, our_reply
from test_training import BF16_TOLERANCE, LORA, PEER_OPTIMISERS, Case

# Of the median logprob. Quantised products round their input to 8 bits.
ROUNDING_TOLERANCE = 0.03


class Release(NamedTuple):
    folder: Path
    # The same weights in floats, as transformers reads them.
    twin: Path
    export: Path


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture(scope="module")
def release(tiny_model, tmp_path_factory):
    work, random = tmp_path_factory.mktemp("mxfp4"), torch.Generator().manual_seed(0)
    folder, twin = (shutil.copytree(tiny_model("gpt_oss", "f32"), work / name) for name in ("packed", "twin"))
    floats = load_file(twin / "model.safetensors")
    packed = dict(floats)
    for name in [name for name in floats if name.endswith("_proj") and ".experts." in name]:
        experts, inputs, outputs = floats[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=random, dtype=torch.uint8)
        # The codes' values have a root mean square of about 3.
        exponent = 127 + int(torch.log2(packed.pop(name).std() / 3).round())
        scales = torch.randint(exponent - 1, exponent + 1, blocks.shape[:-1], generator=random, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    for place, tensors in (folder, packed), (twin, floats):
        save_file(tensors, place / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    lanefuse("export", model=folder, output=work / "model.gguf", type="f32")
    return Release(folder, twin, work / "model.gguf")


@pytest.fixture
def assert_is_near(release, record_property):
    def check(steps):
        error = float(errors(steps, logprobs(reference.load(release.twin), steps)).abs().median())
        record_property("logprob", error)
        assert error <= ROUNDING_TOLERANCE

    return check


def experts_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name.endswith("_exps.weight")}


def test_an_export_keeps_the_values_that_transformers_reads(release, tmp_path):
    lanefuse("export", model=release.folder, output=tmp_path / "q8_0.gguf", type="q8_0")
    floats, exported = load_file(release.twin / "model.safetensors"), experts_of(tmp_path / "q8_0.gguf")
    assert {tensor.tensor_type.name for tensor in exported.values()} == {"MXFP4"}
    for layer in range(2):
        gate_up, down = (floats[f"model.layers.{layer}.mlp.experts.{part}_proj"].mT for part in ("gate_up", "down"))
        for part, expected in ("gate", gate_up[:, ::2]), ("up", gate_up[:, 1::2]), ("down", down):
            tensor = exported[f"blk.{layer}.ffn_{part}_exps.weight"]
            np.testing.assert_array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected.numpy())


def test_the_folder_its_export_and_llama_cpp_give_transformers_reply(release, assert_is_near):
    steps = our_reply(release.folder)
    assert steps == our_reply(release.export)
    assert_is_near(steps)
    assert_is_near(llama_cpps_reply(release.export))


@pytest.mark.parametrize("source", ["folder", "export"])
def test_a_simulated_radeon_decodes_one_layer_and_offloads_the_other(source, release, assert_is_near):
    assert_is_near(our_reply(getattr(release, source), "--n-cpu-moe", 1, device="sim:gfx1031"))


@pytest.mark.long
def test_llama_cpps_converter_writes_the_same_blocks(release, assert_is_near, tmp_path):
    file = converter.convert(release.folder, tmp_path / "model.gguf")
    ours, theirs = ({name: of.data.tobytes() for name, of in experts_of(one).items()} for one in (release.export, file))
    assert len(ours) == 6
    assert ours == theirs
    assert_is_near(our_reply(file))


def test_the_releases_yarn_is_not_truncated_even_if_the_file_does_not_say(tiny_model, tmp_path):
    folder, file = shutil.copytree(tiny_model("gpt_oss", "f32"), tmp_path / "model"), tmp_path / "model.gguf"
    released = {"rope_type": "yarn", "rope_theta": 150_000, "factor": 32.0, "original_max_position_embeddings": 4096}
    edit_config(folder, rope_parameters=released)
    truncated = reference.load(folder)
    edit_config(folder, rope_parameters=released | {"truncate": False})
    lanefuse("export", model=folder, output=file, type="f32")
    assert gguf.GGUFReader(file).fields["gpt-oss.rope.scaling.yarn_truncate"].contents() is False
    file.write_bytes(file.read_bytes().replace(b"yarn_truncate", b"yarn_whatever"))
    steps = our_reply(file)
    own, other = (errors(steps, logprobs(model, steps)).abs().max() for model in (reference.load(folder), truncated))
    assert own <= F32_TOLERANCE < other


def test_lora_follows_the_trainer_and_full_fine_tuning_is_refused(release, record_property, tmp_path):
    case = Case("gpt_oss", "f32", "adamw", "lora")
    for name in "start", "ours":
        (tmp_path / name).mkdir()
    start = case.train(release.folder, tmp_path / "start", max_steps=1, learning_rate=0)
    output = case.train(release.folder, tmp_path / "ours", dtype="f32")
    arguments = case.arguments | {"optim": PEER_OPTIMISERS[case.optim]}
    expected = [
        entry["loss"] for entry in reference.train(release.twin, start, case.rows, arguments, tmp_path / "peer")
    ]
    losses = [entry["loss"] for entry in json.loads((output / "trainer_state.json").read_text())["log_history"]]
    record_property("loss", max(abs(ours / theirs - 1) for ours, theirs in zip(losses, expected, strict=True)))
    assert losses == pytest.approx(expected, rel=BF16_TOLERANCE)
    assert not (output / "merged").exists()
    lanefuse("export", model=release.folder, adapter=output, output=tmp_path / "merged.gguf")
    with pytest.raises(RuntimeError, match=r"cannot be fine-tuned in full.*--lora-r"):
        case._replace(method="full").train(release.folder, tmp_path)


def test_saved_modules_start_from_the_folders_floats_when_the_rest_is_quantised(release, tmp_path):
    data, adapter = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT), tmp_path / "adapter"
    options = {"lora_r": 2, "load_in_4bit": True, "modules_to_save": "embed_tokens,lm_head", "learning_rate": 0}
    lanefuse("train", model=release.folder, data=data, output_dir=adapter, max_steps=1, **options)
    saved, base = load_file(adapter / "adapter_model.safetensors"), load_file(release.folder / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        assert torch.equal(saved[f"base_model.model.{name}"], base[name]), name


def test_an_adapter_on_the_experts_is_not_merged_into_mxfp4(release, tmp_path):
    data, adapter = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT), tmp_path / "adapter"
    lanefuse("train", model=release.folder, data=data, output_dir=adapter, max_steps=1, lora_targets="experts", **LORA)
    with pytest.raises(RuntimeError, match=r"MXFP4.*--adapter-only"):
        lanefuse("export", model=release.folder, adapter=adapter, output=tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("folder", {"quantization_config": None}, "gate_up_proj_blocks.*add one"),
        ("twin", {"quantization_config": {"quant_method": "mxfp4"}}, "gate_up_proj.*remove it"),
        ("folder", {"quantization_config": {"quant_method": "bitsandbytes"}}, "`quantization_config` is not supported"),
        ("folder", {"intermediate_size": 80}, "rows of 80 weights"),
        ("folder", {"intermediate_size": 64}, "gate_up_proj_blocks.*has the shape"),
        ("folder", {"swiglu_limit": 5.0}, "`swiglu_limit` is 5"),
    ],
)
def test_a_config_that_does_not_fit_is_named(source, changes, message, release, tmp_path):
    folder = shutil.copytree(getattr(release, source), tmp_path / "model")
    edit_config(folder, **changes)
    with pytest.raises(RuntimeError, match=message):
        lanefuse("generate", model=folder, prompt="Sky?", n_predict=1)


@pytest.mark.parametrize(("size", "released_bytes"), [("20b", 13_761_264_768), ("120b", 65_248_815_744)])
def test_the_plan_of_a_real_shape_has_the_releases_weights(size, released_bytes):
    model = ROOT / f"ci/shapes/gpt-oss-{size}"
    plan = lanefuse("fit", model=model, device="sim:gfx1151", dtype="bf16", ctx_size=512, memory="96GiB")
    assert plan["weights_bytes"] == pytest.approx(released_bytes, rel=0.002)
