"""Files with the IQ1 and IQ2 types, as llama-quantize writes them, against llama.cpp on the same files."""

import json
import shutil

import gguf
import numpy as np
import pytest

import tiny
from programs import greedy, lanefuse, llama_server
from test_gguf import llama_tool

TEXT = "The quick brown fox jumps over 1234567890 lazy dogs, and asks: why is the sky blue? "
# The tensors that are given a type of their own.
MIXTURE = {
    "attn_q": "IQ1_S",
    "attn_output": "IQ2_XS",
    "ffn_gate_exps": "IQ2_XXS",
    "ffn_up_exps": "IQ2_XXS",
    "0.ffn_down_exps": "IQ1_M",
    "1.ffn_down_exps": "IQ2_S",
}


@pytest.fixture(scope="module")
def quantise(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("small_types")
    whole, text, importance = folder / "f32.gguf", folder / "text.txt", folder / "importance.gguf"

    # Every token takes all the experts. Where two of the router's logits nearly tie, rounding picks the expert, and a
    # logprob then strays from that of the dequantised weights by 1 or more, in llama.cpp as in lanefuse.
    model = shutil.copytree(tiny_model("qwen3moe_wide", "f32"), folder / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": tiny.EXPERTS["num_experts"]}))
    lanefuse("export", model=model, output=whole, type="f32")
    # llama-quantize writes these types only with an importance matrix.
    text.write_text(TEXT * 8)
    llama_tool("imatrix", "-m", whole, "-f", text, "-o", importance, "-c", "64", "-t", "1", "--no-ppl")

    def build(file_type, kinds):
        choices = [word for name, kind in kinds.items() for word in ("--tensor-type", f"{name}={kind}")]
        llama_tool("quantize", "--imatrix", importance, *choices, whole, whole.with_stem(file_type), file_type, "1")
        return whole.with_stem(file_type)

    return build


@pytest.mark.parametrize(
    ("file_type", "kinds", "holds"),
    [("iq3_xxs", {}, {"IQ2_S"}), pytest.param("q8_0", MIXTURE, set(MIXTURE.values()), marks=pytest.mark.long)],
    ids=["standard", "mixture"],
)
def test_the_next_token_is_llama_cpps(file_type, kinds, holds, quantise, record_property):
    file = quantise(file_type, kinds)
    assert holds <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    contexts, tokens = [], []
    # Several short replies, since a long one falls into a loop.
    for end in range(10, 90, 10):
        ours = greedy(file, TEXT[:end], 8)
        contexts += [ours["prompt_tokens"] + ours["tokens"][:at] for at in range(len(ours["tokens"]))]
        tokens += ours["tokens"]
    assert len(set(tokens)) > 20, "replies that are short or repeat themselves show little"
    with llama_server(file) as server:
        # The server fails on a reply that is half a character. It reports the probabilities from before the grammar.
        replies = [server.greedy(context, 1, n_probs=5, grammar='root ::= "a"') for context in contexts]
    # How much less likely llama.cpp finds each of our tokens than its own choice.
    gaps = []
    for token, reply in zip(tokens, replies, strict=True):
        logprobs = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
        gaps.append(max(logprobs.values()) - logprobs.get(token, -np.inf))
    record_property(f"of {len(gaps)} tokens, those that differ", np.count_nonzero(gaps))
    record_property("largest gap", max(gaps))
    # The two round a product's input to 8 bits in blocks of different sizes, which can turn a near tie.
    assert np.count_nonzero(gaps) <= len(gaps) / 10
    assert max(gaps) <= 0.1
