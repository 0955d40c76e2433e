"""GGUF files as input, against llama.cpp on the same files."""

import functools
import json
import shutil
import subprocess
import unicodedata

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, trainers

import reference
import tiny
from programs import BINARY, greedy, lanefuse, llama_program, llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "Why is the sky blue?",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that reverses a list, and explain it.",
    "Plan a weekend in Lisbon.",
    "How does a vaccine work?",
    "Write a poem about the sea in winter.",
    "What caused the First World War?",
    "Give me a recipe for lentil soup.",
    "Compare cats and dogs as pets.",
    "Draft a letter that asks a landlord to fix the heating.",
]
AWKWARD = [
    "  Two spaces,   three,\ttab\t\tand a trailing one ",
    "Lines\r\n\r\n\n  indented\n\n\n" + " " * 41 + "far\n",
    "I'M sure you've 'quoted' it'S, they'll say: don\u2019t",
    "1234567 3.14159 1,000,000 x2 ½ ٣٤٥ ²³ 2024-01-02",
    "naïve café cafe\u0301 Ångström ß İstanbul \u00a0\u2003\u200b\ufeff",
    "日本語のテキスト、한국어, Привет, مرحبا, สวัสดี 👩\u200d👩\u200d👧 🇵🇹",
    "<|im_start|>user\nHi<|im_end|> <|im_end|><|im_end|<s> a</s>b <|endoftext|>",
    "if (a[i] != b->c) { return x**2; } // ===== <0x0A> ▁ aaaaaaa",
]


def llama_tool(name, *arguments):
    line = [llama_program(name), *map(str, arguments)]
    return subprocess.run(line, check=True, capture_output=True).stdout


def our_ids(file, text):
    return greedy(file, text, 0)["prompt_tokens"]


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """SmolLM2 as llama.cpp quantises it."""
    source = tmp_path_factory.mktemp("gguf") / "f16.gguf"
    lanefuse("export", model=MODEL, output=source, type="f16")

    @functools.cache
    def build(file_type):
        llama_tool("quantize", source, source.with_stem(file_type), file_type)
        return source.with_stem(file_type)

    return build


@pytest.mark.parametrize(
    "file_type",
    ["q8_0", pytest.param("q4_k_m", marks=pytest.mark.long), pytest.param("iq4_nl", marks=pytest.mark.long)],
)
def test_the_next_token_is_llama_cpps(file_type, quantised, record_property):
    file, agreements = quantised(file_type), []
    with llama_server(file) as server:
        text = "".join(AWKWARD)
        assert our_ids(file, text) == server.post("tokenize", content=text, add_special=True)["tokens"]
        for question in QUESTIONS:
            ours = greedy(file, question, 64, chat=True)
            prompt, tokens = ours["prompt_tokens"], ours["tokens"]
            assert prompt == server.chat_prompt(question)
            agreements += [server.greedy(prompt + tokens[:at], 1)["tokens"] == [id] for at, id in enumerate(tokens)]
            if len(agreements) >= 500:
                break
    record_property(f"share of {len(agreements)} tokens that differ", 1 - float(np.mean(agreements)))
    assert len(agreements) >= 500
    assert np.mean(agreements) >= 0.9


def test_a_simulated_radeon_generates_sense(quantised):
    ours = lanefuse(
        "generate", model=quantised("q4_k_m"), prompt="Paris is the capital", n_predict=2, temp=0, device="sim:gfx1031"
    )
    assert ours["text"] == " of France"


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_split_file_gives_transformers_tokens(family, tiny_model, tmp_path):
    folder = tiny_model(family, "f32")
    lanefuse("export", model=folder, output=tmp_path / "whole.gguf", type="f32")
    llama_tool("gguf-split", "--split-max-tensors", 8, tmp_path / "whole.gguf", tmp_path / "part")
    ours = greedy(min(tmp_path.glob("part-*")), "Why is the sky blue?", 24, chat=True)
    assert ours["prompt_tokens"] == reference.chat_prompt(folder, "Why is the sky blue?")
    assert ours["tokens"] == reference.greedy(reference.load(folder), ours["prompt_tokens"], 24)


def write_vocabulary(path, tokens, describe):
    """A model of one layer of zeros around a tokenizer."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(4096)
    writer.add_embedding_length(16)
    writer.add_feed_forward_length(16)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(tokens)
    describe(writer)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes = {"token_embd": (len(tokens), 16), **{f"blk.0.{name}": (16, 16) for name in matrices}}
    for name, shape in (shapes | dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], 16)).items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def assert_same_ids(file, with_marks=True):
    for whole in ["".join(AWKWARD + QUESTIONS), "Why".join(reversed(AWKWARD))]:
        text = "".join(character for character in whole if with_marks or unicodedata.category(character)[0] != "M")
        file.with_suffix(".txt").write_bytes(text.encode())
        theirs = llama_tool("tokenize", "--model", file, "--file", file.with_suffix(".txt"), "--ids", "--no-escape")
        assert our_ids(file, text) == json.loads(theirs)


@pytest.mark.parametrize("rule", ["gpt-2", "smollm", "qwen2", "qwen35", "llama-bpe", "tekken", "dbrx", "gpt-4o"])
def test_each_splitting_rule_gives_llama_cpps_ids(rule, tmp_path):
    # Trained without any splitting, so that merges cross every boundary that a rule could draw.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.ByteLevel()
    alphabet = list(gguf.vocab.bytes_to_unicode().values())
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet, max_token_length=6, show_progress=False)
    tokenizer.train_from_iterator(AWKWARD + QUESTIONS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = special + [token for token in model["vocab"] if token not in special]

    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(rule)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_token_types([3, 3, 4, 1] + [1] * (len(tokens) - 4))
        writer.add_bos_token_id(0)

    write_vocabulary(tmp_path / "model.gguf", tokens, describe)
    # In the rules that look at case, b9222 ends a word at a combining mark. The tokenizers and later builds do not.
    assert_same_ids(tmp_path / "model.gguf", with_marks=rule not in ("tekken", "gpt-4o"))


@pytest.mark.parametrize(("prefix", "name"), [(True, "Llama"), (False, "Llama"), (True, "Phi-3 mini")])
def test_sentence_piece_gives_llama_cpps_ids(prefix, name, tmp_path):
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=500, max_token_length=6, show_progress=False)
    tokenizer.train_from_iterator([text.replace(" ", "▁") for text in QUESTIONS + AWKWARD[:5]], trainer)
    learnt = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    # As in Llama 2, runs of spaces share the lowest score.
    spaces = {"▁" * length: -1e9 for length in range(2, 17)}
    scores = {piece: -float(rank) for rank, piece in enumerate(learnt)} | spaces
    fixed = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    marks = ["<|im_end|>", "<|endoftext|>"]

    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_name(name)
        writer.add_token_scores([0.0] * len(fixed + marks) + list(scores.values()))
        writer.add_token_types([2, 3, 3] + [6] * 256 + [3] * len(marks) + [1] * len(scores))
        writer.add_add_space_prefix(prefix)

    write_vocabulary(tmp_path / "model.gguf", fixed + marks + list(scores), describe)
    assert_same_ids(tmp_path / "model.gguf")


@pytest.mark.parametrize(("rule", "ignores_merges"), [("llama-bpe", True), ("dbrx", False)])
def test_an_export_names_the_rule_that_merges_as_its_tokenizer_does(rule, ignores_merges, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("phi4", "f32"), tmp_path / "model")
    definition = json.loads((folder / "tokenizer.json").read_text())
    split = definition["pre_tokenizer"]["pretokenizers"][0]
    # As Phi-4 spells it.
    split |= {"behavior": "Removed", "invert": True}
    split["pattern"]["Regex"] = tiny.SPLITTING_RULE.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    definition["model"]["ignore_merges"] = ignores_merges
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    lanefuse("export", model=folder, output=tmp_path / "model.gguf")
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.pre"].contents() == rule
    assert our_ids(tmp_path / "model.gguf", AWKWARD[3]) == our_ids(folder, AWKWARD[3])


def test_an_adapter_from_a_quantised_base_works_on_the_original(tiny_model, tmp_path):
    folder, file, adapter = tiny_model("llama", "f32"), tmp_path / "q8_0.gguf", tmp_path / "adapter"
    lanefuse("export", model=folder, output=file, type="q8_0")
    data = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.conversation(*fact) for fact in tiny.FACTS.items()])
    options = {"model": file, "data": data, "output_dir": adapter, "learning_rate": 5e-3, "max_steps": 60}
    with pytest.raises(RuntimeError, match=r"cannot be fine-tuned in full.*--lora-r"):
        lanefuse("train", **options)
    lanefuse("train", lora_r=8, per_device_train_batch_size=4, gradient_accumulation_steps=1, **options)
    assert not (adapter / "merged").exists()
    original = reference.load(folder, adapter)
    for question, answer in tiny.FACTS.items():
        on_file, on_folder = (greedy(model, question, 24, chat=True, adapter=adapter) for model in (file, folder))
        assert (on_file["text"], on_folder["text"]) == (answer, answer)
        assert reference.greedy(original, on_file["prompt_tokens"], 24) == on_file["tokens"]


def test_bench_counts_the_bytes_that_the_file_holds(tiny_model, tmp_path):
    folder, file = tiny_model("qwen3", "f32"), tmp_path / "q8_0.gguf"
    lanefuse("export", model=folder, output=file, type="q8_0")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())

    def bench(*options):
        line = [BINARY, "bench", "model", "--json", "-p", "20", "-n", "2", "--depth", "3", "--dtype", "f32", *options]
        return json.loads(subprocess.run(line, check=True, capture_output=True).stdout)

    saved = bench("--model", file, "--device", "cpu", "--threads", "1")
    assert min(saved["prompt_per_second"], saved["predicted_per_second"]) > 0
    # The head is tied, so a token reads every tensor.
    assert saved["weight_bytes_per_token"] == sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    random = bench("--model", tmp_path, "--type", "q8_0", "--device", "sim:gfx1031")
    assert (random["prompt_per_second"], random["predicted_per_second"]) == (None, None)
    assert random["weight_bytes_per_token"] == saved["weight_bytes_per_token"]
