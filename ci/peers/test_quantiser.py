"""The quantised files that `export` writes, against llama-quantize's from the same weights. Needs no network."""

import subprocess
from collections import Counter

import gguf
import numpy as np
import pytest

import tiny
from programs import lanefuse, llama_program

MIXTURES = ["q4_k_m", "q5_k_m", "q6_k", "iq4_nl"]
# Rows of 256 take the K types, rows of 64 or 96 fall back, and the shapes differ in what a mixture's rules look at.
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 32}
SHAPES = {
    "llama": WIDE | {"heads": (4, 1), "num_hidden_layers": 9, "tie_word_embeddings": False},
    "qwen3": WIDE | {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 16},
    # As many layers as a 70B.
    "qwen2": {"hidden_size": 64, "heads": (2, 1), "intermediate_size": 32, "num_hidden_layers": 80},
    # Some layers have no values of their own.
    "gemma4": {"num_hidden_layers": 9, "layer_types": tiny.GEMMA4["layer_types"] * 3, "heads": (4, 1)},
    "gemma4_sharing": {"hidden_size_per_layer_input": 128},
    "phi4": {"hidden_size": 256, "heads": (4, 1), "num_hidden_layers": 4, "intermediate_size": 32},
    "qwen3moe": WIDE | {"num_experts": 8},
    "qwen35moe": {"heads": (4, 1), "num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4},
    "qwen3next": {"heads": (4, 1), "num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4},
}
QUICK = ["llama", "qwen3moe", "qwen35moe"]


def llama_quantize(source, output, file_type):
    line = [llama_program("quantize"), "--allow-requantize", source, output, file_type, "1"]
    subprocess.run(line, check=True, capture_output=True)


def read(file):
    """A file's number for its mixture, and each tensor's type and values."""
    reader = gguf.GGUFReader(file)
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return reader.fields["general.file_type"].contents(), types, values


def squared_errors(types, values, exact):
    """Their sum for each type."""
    sums = Counter()
    for name, kind in types.items():
        sums[kind] += float(np.square(values[name] - exact[name], dtype=np.float64).sum())
    return sums


@pytest.mark.parametrize(
    "shape", [*QUICK, *(pytest.param(shape, marks=pytest.mark.long) for shape in SHAPES if shape not in QUICK)]
)
def test_each_mixture_has_llama_quantizes_types_and_no_more_error(shape, monkeypatch, tmp_path, record_property):
    monkeypatch.setitem(tiny.SHAPES, shape, tiny.SHAPES[shape] | SHAPES[shape])
    folder, source = tiny.build_model(tmp_path / "model", shape, "f32"), tmp_path / "f32.gguf"
    lanefuse("export", model=folder, output=source, type="f32")
    (_, _, exact), ratios = read(source), []
    for mixture in MIXTURES:
        our_file, their_file = tmp_path / f"our_{mixture}.gguf", tmp_path / f"their_{mixture}.gguf"
        lanefuse("export", model=folder, output=our_file, type=mixture)
        llama_quantize(source, their_file, mixture)
        (number, types, values), (their_number, their_types, their_values) = read(our_file), read(their_file)
        assert (number, types) == (their_number, their_types), mixture
        ours, theirs = squared_errors(types, values, exact), squared_errors(types, their_values, exact)
        assert ours.pop("F32") == 0
        for kind, error in ours.items():
            # Both round Q8_0 to nearest, so which has less error is down to chance.
            assert error <= theirs[kind] * (1.01 if kind == "Q8_0" else 1), (mixture, kind)
            ratios += [] if kind == "Q8_0" else [(error / theirs[kind]) ** 0.5]
    record_property("least gain in RMS error", 1 - max(ratios))


def test_gguf_py_and_llama_cpp_decode_the_same_values(monkeypatch, tmp_path):
    monkeypatch.setitem(tiny.SHAPES, "llama", tiny.SHAPES["llama"] | WIDE | {"heads": (4, 1)})
    folder, seen = tiny.build_model(tmp_path / "model", "llama", "f32"), set()
    for mixture in MIXTURES:
        file, decoded = tmp_path / f"{mixture}.gguf", tmp_path / f"decoded_{mixture}.gguf"
        lanefuse("export", model=folder, output=file, type=mixture)
        llama_quantize(file, decoded, "f32")
        (_, types, values), (_, _, expected) = read(file), read(decoded)
        for name in types:
            np.testing.assert_array_equal(values[name], expected[name], err_msg=f"{mixture}: {name}")
        seen |= set(types.values())
    assert seen == {"F32", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "IQ4_NL"}
