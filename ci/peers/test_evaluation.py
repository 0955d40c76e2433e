"""`eval` against transformers' loss and answers, and `generate` on many prompts. Needs no network."""

import json
import math
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

import reference
import tiny
from programs import BINARY, flags, greedy, lanefuse
from serving import write_model

TOLERANCE, BF16_TOLERANCE = 1e-4, 0.02
TEXT = "\n\n".join(turn["content"] for row in tiny.RAGGED for turn in row)


def peer_loss(model, rows):
    """The mean of transformers' own loss over all labelled tokens, and their number."""
    counts = [sum(label != reference.IGNORED for label in row["labels"][1:]) for row in rows]
    with torch.no_grad():
        losses = [model(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.item() for row in rows]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts), sum(counts)


def ragged_loss(folder, adapter=None):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return peer_loss(reference.load(folder, adapter), [reference.labelled(tokenizer, row) for row in tiny.RAGGED])


def assert_same(ours, theirs, record_property, tolerance=TOLERANCE):
    loss, tokens = theirs
    record_property("loss", abs(ours["loss"] / loss - 1))
    assert (ours["loss"], ours["tokens"]) == (pytest.approx(loss, rel=tolerance), tokens)
    assert ours["perplexity"] == pytest.approx(math.exp(ours["loss"]))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.RAGGED)


@pytest.fixture(scope="module")
def taught(tiny_model, tmp_path_factory):
    """A model that knows `tiny.FACTS`, from a CSV."""
    root = tmp_path_factory.mktemp("taught")
    (root / "facts.csv").write_text("Q;A\n" + "".join(f"{ask};{reply}\n" for ask, reply in tiny.FACTS.items()))
    options = {"columns": "prompt=Q,completion=A", "max_steps": 60, "learning_rate": 0.01}
    lanefuse("train", model=tiny_model("llama", "f32"), data=root / "facts.csv", output_dir=root / "model", **options)
    return root / "model"


@pytest.mark.parametrize("shape", ["llama", "gemma3", "qwen35moe"])
def test_the_loss_equals_transformers(shape, tiny_model, rows, record_property):
    model = tiny_model(shape, "f32")
    assert_same(lanefuse("eval", model=model, data=rows), ragged_loss(model), record_property)


def test_the_loss_with_an_adapter_equals_pefts(tiny_model, rows, tmp_path, record_property):
    model, adapter = tiny_model("llama", "f32"), tmp_path / "adapter"
    lanefuse("train", model=model, data=rows, output_dir=adapter, lora_r=4, max_steps=3, learning_rate=0.01)
    ours = lanefuse("eval", model=model, adapter=adapter, data=rows)
    assert_same(ours, ragged_loss(model, adapter), record_property)
    assert lanefuse("eval", model=adapter, data=rows) == ours
    assert lanefuse("eval", model=model, data=rows)["loss"] > 1.01 * ours["loss"]


def test_the_loss_on_plain_text_equals_transformers(tiny_model, tmp_path, record_property):
    """It is long enough for several passes."""
    model, text = tiny_model("llama", "f32"), TEXT * 20
    (tmp_path / "book.txt").write_text(text)
    ids = AutoTokenizer.from_pretrained(model).encode(text)
    pieces = [ids[start : start + 200] for start in range(0, len(ids), 200)]
    theirs = peer_loss(reference.load(model), [{"input_ids": piece, "labels": piece} for piece in pieces])
    assert theirs[1] > 4096
    assert_same(lanefuse("eval", model=model, data=tmp_path / "book.txt", max_length=200), theirs, record_property)


def test_a_gpu_scores_and_answers_within_a_cap(tiny_model, tmp_path, record_property):
    model, rows = tiny_model("smallest", "bf16"), tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT[:3])
    ours = lanefuse("eval", model=model, data=rows, device="sim:gfx1151", memory="16MiB", generate=True, n_predict=2)
    on_cpu = lanefuse("eval", model=model, data=rows)
    assert_same(ours, (on_cpu["loss"], on_cpu["tokens"]), record_property, BF16_TOLERANCE)
    assert [answer["expected"] for answer in ours["answers"]] == ["Blue.", "Cold", "Hello"]
    with pytest.raises(RuntimeError, match="too little memory"):
        lanefuse("eval", model=model, data=rows, device="sim:gfx1151", memory="64KiB")


def test_another_template_is_trained_saved_and_scored(tiny_model, rows, tmp_path):
    model, template = tiny_model("llama", "f32"), tmp_path / "other.jinja"
    template.write_text("Tickets\n" + tiny.TEMPLATE)
    options = {"model": model, "data": rows, "chat_template_file": template}
    run = lanefuse("train", **options, output_dir=tmp_path / "out", max_steps=1, learning_rate=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template.read_text()
    ours = lanefuse("eval", **options)
    assert ours == lanefuse("eval", model=tmp_path / "out", data=rows)
    assert ours["data"]["tokens"] == run["data"]["tokens"] > lanefuse("eval", model=model, data=rows)["data"]["tokens"]


def test_a_csv_gives_the_same_run_as_its_json_twin(tiny_model, tmp_path):
    table = '\ufeffTickets;\r\n;\r\nQ;A\r\n"Sky; ""now""?";"Blue\nby day."\r\n;\r\nTwo, and two?;4\r\n'
    (tmp_path / "rows.csv").write_bytes(table.encode())
    twin = [{"Q": 'Sky; "now"?', "A": "Blue\nby day."}, {"Q": "Two, and two?", "A": "4"}]
    options = {"model": tiny_model("llama", "f32"), "columns": "prompt=Q,completion=A", "max_steps": 2}
    for data in [tmp_path / "rows.csv", write_lines(tmp_path / "rows.jsonl", twin)]:
        lanefuse("train", data=data, output_dir=tmp_path / data.suffix[1:], **options)
    assert (tmp_path / "csv/model.safetensors").read_bytes() == (tmp_path / "jsonl/model.safetensors").read_bytes()


def test_answers_are_compared_and_written(taught, tmp_path):
    facts = [{"prompt": ask, "completion": reply} for ask, reply in tiny.FACTS.items()]
    data = write_lines(tmp_path / "test.jsonl", [*facts, {"prompt": "Sky?", "completion": "Blue"}])
    options, output = {"model": taught, "data": data, "generate": True}, tmp_path / "answers.jsonl"
    summary = lanefuse("eval", **options, output=output, parallel=2)
    answers = [json.loads(line) for line in output.read_text().splitlines()]
    assert (summary["exact_matches"], summary["compared"], summary["exact_match"]) == (4, 5, 0.8)
    assert [answer["completion"] for answer in answers] == [*tiny.FACTS.values(), "Blue by day."]
    assert [answer["exact_match"] for answer in answers] == [True] * 4 + [False]
    assert lanefuse("eval", **options)["answers"] == answers
    # The "4" is right so far, but the model has not ended it.
    assert lanefuse("eval", **options, n_predict=1)["exact_matches"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate": True, "output": "rows.jsonl"}, "would overwrite the data"),
        ({"generate": True, "output": "absent/answers.jsonl"}, "cannot write"),
        ({"generate": True, "data": "book.txt"}, "no row ends in one"),
        ({"cache_type_k": "q8_0"}, "need --generate"),
        ({"n_gpu_layers": 1, "device": "sim:gfx1151"}, "on one device"),
        ({"columns": "Question=prompt"}, "goes after the `=`"),
    ],
)
def test_eval_refuses(options, message, tiny_model, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "book.txt").write_text(TEXT)
    before = rows.read_text()
    with pytest.raises(RuntimeError, match=message):
        lanefuse("eval", **{"model": tiny_model("llama", "f32"), "data": rows, **options})
    assert rows.read_text() == before


def test_a_file_of_prompts_is_answered_in_order(taught, tmp_path):
    """The answers differ in length, so later ones end before earlier ones."""
    prompts = [*tiny.FACTS, "What else?"] * 3
    (tmp_path / "prompts.txt").write_text("\n\n".join(prompts))
    options = {"model": taught, "chat": True, "temp": 0, "n_predict": 24, "parallel": 4, "device": "cpu"}
    line = [BINARY, "generate", *flags({**options, "prompts": tmp_path / "prompts.txt"})]
    answers = [json.loads(line) for line in subprocess.check_output(line, text=True).splitlines()]
    model, tokenizer = reference.load(taught), AutoTokenizer.from_pretrained(taught)
    theirs = {ask: reference.greedy(model, reference.chat_prompt(taught, ask), 24) for ask in set(prompts)}
    texts = [(ask, tokenizer.decode(theirs[ask], skip_special_tokens=True), len(theirs[ask])) for ask in prompts]
    assert [(answer["prompt"], answer["completion"], answer["completion_tokens"]) for answer in answers] == texts

    (tmp_path / "prompts.csv").write_text("id,Question\n" + "".join(f"1,{ask}\n" for ask in prompts))
    assert lanefuse("generate", **options, prompts=tmp_path / "prompts.csv", columns="prompt=Question") == answers
    conversations = write_lines(tmp_path / "chats.jsonl", [{"messages": tiny.conversation(ask)} for ask in prompts])
    assert lanefuse("generate", **options, prompts=conversations) == answers
    too_long = write_lines(tmp_path / "long.jsonl", [{"prompt": "Hi"}, {"prompt": "x y " * 300}])
    with pytest.raises(RuntimeError, match=r"line 2: the prompt has \d+ tokens, and the model takes 512"):
        lanefuse("generate", **options, prompts=too_long)


def test_a_system_prompt_goes_through_the_template(tiny_model):
    model, turns = tiny_model("llama", "f32"), tiny.conversation("Sky?", system="Be brief.")
    theirs = AutoTokenizer.from_pretrained(model).apply_chat_template(
        turns, add_generation_prompt=True, return_dict=False
    )
    assert greedy(model, "Sky?", 1, system="Be brief.")["prompt_tokens"] == theirs


def test_answers_keep_to_a_schema(tmp_path):
    model, queues = write_model(tmp_path / "model"), ["billing", "bug"]
    (tmp_path / "prompts.txt").write_text("One\nTwo\nThree\n")
    options = {"model": model, "json_schema": json.dumps({"enum": queues}), "seed": 1}
    answers = lanefuse("generate", **options, prompts=tmp_path / "prompts.txt")
    alone = [lanefuse("generate", **options, prompt=prompt)["text"] for prompt in ["One", "Two", "Three"]]
    assert [answer["completion"] for answer in answers] == alone
    assert all(json.loads(text) in queues for text in alone)


def test_tool_calls_are_compared(tmp_path):
    template = tmp_path / "tools.jinja"
    model = write_model(tmp_path / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    template.write_text(
        settings["chat_template"].replace("<tool_call>", "<tool_call>\n").replace("}}</tool_call>", "}}\n</tool_call>")
    )

    def row(port):
        call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": port}}]}
        parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
        return {"messages": [*tiny.conversation("Tide?"), call], "tools": [{"name": "tide", "parameters": parameters}]}

    data, options = write_lines(tmp_path / "rows.jsonl", [row("Hull")]), {"max_steps": 80, "learning_rate": 0.01}
    lanefuse("train", model=model, data=data, chat_template_file=template, output_dir=tmp_path / "out", **options)
    test = write_lines(tmp_path / "test.jsonl", [row("Hull"), row("Kiel")])
    right, wrong = lanefuse("eval", model=tmp_path / "out", data=test, generate=True)["answers"]
    assert right["tool_calls"] == wrong["tool_calls"] == [{"name": "tide", "arguments": {"port": "Hull"}}]
    assert (right["exact_match"], wrong["exact_match"]) == (True, False)
