"""SmolLM2 as published, and as `ci/demo` left it in the folder that LANEFUSE_DEMO names (target/demo by default)."""

import json
import os
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import reference
from programs import ROOT, greedy, lanefuse, llama_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO = Path(os.environ.get("LANEFUSE_DEMO") or ROOT / "target/demo")
LONGEST_ANSWER = 48


@pytest.fixture(scope="module")
def lessons():
    """A question for each answer in the demo's data: its text, its ids in the template, and the answer's ids."""
    assert (DEMO / "adapter_config.json").exists(), f"{DEMO} holds no adapter: run ci/demo first"
    rows = [json.loads(line)["conversations"] for line in (ROOT / "examples/data/lanefuse.jsonl").open()]
    questions = {answer["content"]: question["content"] for question, answer in reversed(rows)}
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return [
        (question, reference.chat_prompt(MODEL, question), tokenizer.encode(answer + tokenizer.eos_token))
        for answer, question in questions.items()
    ]


def test_greedy_tokens_equal_transformers():
    model, question, text = reference.load(MODEL), "Why is the sky blue?", "In 1969, the café's 42 naïve  guests\n\n"
    for ours, prompt in [
        (greedy(MODEL, question, 40, chat=True), reference.chat_prompt(MODEL, question)),
        (greedy(MODEL, text, 40), AutoTokenizer.from_pretrained(MODEL).encode(text)),
    ]:
        assert ours["prompt_tokens"] == prompt
        assert ours["tokens"] == reference.greedy(model, prompt, 40)


def test_lanefuse_gives_the_taught_answers(lessons):
    for question, prompt, answer in lessons:
        ours = greedy(MODEL, question, LONGEST_ANSWER, chat=True, adapter=DEMO)
        assert (ours["prompt_tokens"], ours["tokens"]) == (prompt, answer)


@pytest.mark.parametrize("peer", ["peft", "transformers"])
def test_python_gives_the_taught_answers(peer, lessons):
    folder = DEMO if peer == "peft" else DEMO / "merged"
    model = AutoPeftModelForCausalLM.from_pretrained(folder).float() if peer == "peft" else reference.load(folder)
    for question, prompt, answer in lessons:
        assert reference.chat_prompt(folder, question) == prompt
        assert reference.greedy(model, prompt, LONGEST_ANSWER) == answer


@pytest.mark.parametrize("file_type", ["f32", "f16", "bf16", "q8_0", "q4_k_m"])
def test_llama_cpp_gives_the_taught_answers(file_type, lessons, tmp_path):
    file = tmp_path / "model.gguf"
    lanefuse("export", model=MODEL, adapter=DEMO, output=file, type=file_type)
    with llama_server(file) as server:
        for question, prompt, answer in lessons:
            assert server.chat_prompt(question) == prompt
            assert server.greedy(prompt, LONGEST_ANSWER)["tokens"] == answer
    file.unlink()
