"""What Gemma 4's larger and smaller models meet in released files and on command lines."""

import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import converter
from programs import lanefuse
from test_families import our_reply


def with_unused_keys(original, folder):
    """A copy with keys and values for the layers that share another's, as the released checkpoints have."""
    tensors = load_file(shutil.copytree(original, folder) / "model.safetensors")
    for name in list(tensors):
        for layer in range(3):
            if any(f"language_model.layers.{layer}.self_attn.{part}" in name for part in ("k_", "v_")):
                tensors[name.replace(f".{layer}.", f".{layer + 3}.")] = torch.ones_like(tensors[name])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_unused_keys_in_a_folder_are_skipped(tiny_model, tmp_path):
    original = tiny_model("gemma4_sharing", "f32")
    assert our_reply(with_unused_keys(original, tmp_path / "model")) == our_reply(original)


@pytest.mark.long
def test_unused_keys_in_a_converted_file_are_skipped(tiny_model, tmp_path):
    original = tiny_model("gemma4_sharing", "f32")
    unused = converter.convert(with_unused_keys(original, tmp_path / "model"), tmp_path / "unused.gguf")
    assert "blk.5.attn_k.weight" in {tensor.name for tensor in gguf.GGUFReader(unused).tensors}
    assert our_reply(unused) == our_reply(converter.convert(original, tmp_path / "plain.gguf"))


def test_the_usual_pattern_for_experts_moves_them_although_it_matches_their_scales(tiny_model):
    def on_host(**flags):
        report = lanefuse("fit", model=tiny_model("gemma4_experts", "f32"), device="sim:gfx1031", **flags)
        return report["host"]["weights_bytes"]

    assert on_host(override_tensor="exps=CPU") == on_host(cpu_moe=True) > 0
