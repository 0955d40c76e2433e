"""SmolLM2 as published, and as `ci/demo` left it in the folder that LANEFUSE_DEMO names (target/demo by default)."""

import json
import os
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import reference
import repeating
from programs import ROOT, greedy, lanefuse, llama_server
from serving import serve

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


def test_ngrams_halve_the_passes_of_a_repeated_passage():
    with serve("--model", MODEL, "--device", "cpu", "--ctx-size", 1024, "--spec-type", "ngram-simple") as server:
        request = {"messages": [{"role": "user", "content": repeating.REPEAT}], "temperature": 0, "max_tokens": 150}
        text = server.call("/v1/chat/completions", request)[1]["choices"][0]["message"]["content"]
        server.wait_for(processing=0, deferred=0)
        passes = server.metrics()["n_decode_total"]
    plain = greedy(MODEL, repeating.REPEAT, 150, chat=True)
    print(f"{passes} passes for {len(plain['tokens'])} tokens")
    assert text == plain["text"]
    assert len(plain["tokens"]) == 150
    assert 2 * passes <= 150


def test_ngrams_waste_few_rows_on_a_new_text():
    timings = greedy(MODEL, repeating.INVENT, 150, chat=True, spec_type="ngram-simple")["timings"]
    print(timings)
    assert timings["predicted_n"] == 150
    # A row costs less than a pass, so this bounds the loss of speed.
    assert timings.get("draft_n", 0) - timings.get("draft_n_accepted", 0) < 0.05 * 150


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
