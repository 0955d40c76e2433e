"""Files pass between lanefuse and its peers, for every model family. Needs no network."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import reference
import tiny
from programs import greedy, lanefuse, llama_server

PROMPT = "Name the planet that lies nearest to the sun, and count to ten."
PEFT_OPTIONS = {
    "rslora": {"target_modules": "all-linear", "use_rslora": True},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 3, "layers.1.mlp.up_proj": 12},
        "alpha_pattern": {"v_proj": 2},
    },
    "some_targets": {"target_modules": ["v_proj", "gate_proj"]},
    "some_layers": {"target_modules": ["q_proj", "o_proj", "down_proj"], "layers_to_transform": [1]},
}


def assert_same_distribution(server, model, prompt):
    """After a long prompt, so that a wrong rotation or order of rows shows even if the likeliest token stays."""
    # The server fails on a reply that is half a character. It reports the probabilities from before the grammar.
    (first,) = server.greedy(prompt, 1, n_probs=20, grammar='root ::= "a"')["completion_probabilities"]
    theirs = {entry["id"]: entry["logprob"] for entry in first["top_logprobs"]}
    expected = model(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    assert list(theirs.values()) == pytest.approx(expected[list(theirs)].tolist(), abs=2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_fully_trained_model_answers_everywhere(family, tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.conversation(*fact) for fact in tiny.FACTS.items()])
    output, file = tmp_path / "output", tmp_path / "model.gguf"
    lanefuse("train", model=tiny_model(family, "bf16"), data=data, output_dir=output, max_steps=60, learning_rate=2e-3)
    lanefuse("export", model=output, output=file, type="f32")

    model, tokenizer = reference.load(output), AutoTokenizer.from_pretrained(output)
    with llama_server(file) as server:
        for question, answer in tiny.FACTS.items():
            prompt, taught = reference.chat_prompt(output, question), tokenizer.encode(answer + tiny.END)
            ours = greedy(output, question, 32, chat=True)
            assert (ours["prompt_tokens"], ours["tokens"], ours["text"]) == (prompt, taught, answer)
            assert reference.greedy(model, prompt, 32) == taught
            assert server.chat_prompt(question) == prompt
            assert server.greedy(prompt, 32)["tokens"] == taught
        assert_same_distribution(server, model, tokenizer.encode(PROMPT))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_merged_model_is_what_peft_merges(family, tiny_model, tmp_path):
    base, data, output = (
        tiny_model(family, "f16"),
        tiny.write_rows(tmp_path / "rows.jsonl", tiny.RAGGED),
        tmp_path / "out",
    )
    lanefuse("train", model=base, data=data, output_dir=output, lora_r=4, lora_targets="k,v,up", learning_rate=1e-2)
    expected = reference.load(base, output).merge_and_unload().state_dict()
    torch.testing.assert_close(reference.load(output / "merged").state_dict(), expected)


@pytest.mark.parametrize("options", PEFT_OPTIONS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_pefts_adapters_load(family, options, tiny_model, tmp_path):
    base, adapter, file = tiny_model(family, "f32"), tmp_path / "adapter", tmp_path / "model.gguf"
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, task_type="CAUSAL_LM", **PEFT_OPTIONS[options])
    model = get_peft_model(reference.load(base), config).eval()
    model.save_pretrained(adapter)

    prompt = AutoTokenizer.from_pretrained(base).encode(PROMPT)
    expected = reference.greedy(model, prompt, 24)
    assert expected != reference.greedy(reference.load(base), prompt, 24), "the adapter must matter"
    assert greedy(base, PROMPT, 24, adapter=adapter)["tokens"] == expected

    lanefuse("export", model=base, adapter=adapter, output=file, type="f32")
    with llama_server(file) as server:
        assert_same_distribution(server, model, prompt)
