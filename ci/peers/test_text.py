"""Chat templates and tokenizers of Gemma 4 and Qwen, against transformers and llama.cpp."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import openai
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, Qwen3_5Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

import tiny
from programs import lanefuse
from serving import serve, write_model
from test_gguf import AWKWARD, QUESTIONS, assert_same_ids, our_ids

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
PATTERNS = ["gemma4*", "qwen3_[568]*", "qwen3_coder*", "qwen3_*2507*"]
NAMES = sorted(path.stem for pattern in PATTERNS for path in TEMPLATES.glob(pattern) if "training" not in path.stem)

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": " Köln's <name> ", "enum": ["Köln", 'a"b']},
        "Days": {"type": ["integer", "null"], "default": None, "minimum": 1e-5, "nullable": True},
        "tags": {"type": "array", "items": {"type": ["string", "null"], "maxLength": 3}, "uniqueItems": True},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"a": {}}, "required": ["a"]}},
        "extra": {"type": "object", "additionalProperties": False},
        "either": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks up.", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}},
]
ARGUMENTS = {"city": "Köln\n", "Days": None, "ok": True, "tiny": 1e-7, "big": 1e22, "rows": [{"b": 2.0, "a": [False]}]}
CALLS = [
    {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}},
    {"id": "2", "type": "function", "function": {"name": "now", "arguments": {}}},
]
MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "Let me see.", "reasoning_content": "\nAsk.\n", "tool_calls": CALLS},
    {"role": "tool", "content": '{"rain": true}', "tool_call_id": "1"},
    {"role": "tool", "content": "Noon", "tool_call_id": "2"},
    {"role": "assistant", "content": "Yes.", "reasoning_content": "It rains."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\n<|channel>thought\nHm.\n<channel|>Yes."},
    {"role": "user", "content": "Thanks"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("text") / "model")


@pytest.mark.parametrize("name", NAMES)
def test_a_real_template_renders_as_in_transformers(name, model):
    file = TEMPLATES / f"{name}.jinja"
    with serve("--model", model, "--device", "cpu", "--chat-template-file", file, "--reasoning-preserve") as server:
        for messages, tools in [(MESSAGES[1:2], None), (MESSAGES[:5], TOOLS), (MESSAGES[1:], TOOLS), (MESSAGES, None)]:
            for variables in [{}, {"enable_thinking": True}, {"enable_thinking": False, "preserve_thinking": False}]:
                ours = server.call(
                    "/apply-template", {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
                )
                (theirs,), _ = render_jinja_template(
                    [messages],
                    tools=tools,
                    chat_template=file.read_text(),
                    add_generation_prompt=True,
                    **{"preserve_thinking": True, **variables},
                )
                # As llama-server does, lanefuse opens the turn that Gemma 4's templates forget.
                theirs = re.sub(r"(?<=<turn\|>\n)(?=(<\|channel>thought\n)?\Z)", "<|turn>model\n", theirs)
                # With thinking off, it also closes the block that a template without such a switch opens.
                if variables.get("enable_thinking") is False and theirs.endswith("<think>\n"):
                    theirs += "\n</think>\n\n"
                assert ours[1].get("prompt", ours) == theirs


@pytest.mark.parametrize("name", ["gemma4_v10", "qwen3_6"])
def test_the_saved_template_prompts_as_the_model_was_trained(name, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    shutil.copy(TEMPLATES / f"{name}.jinja", folder / "chat_template.jinja")
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT)
    lanefuse("train", model=folder, data=data, output_dir=tmp_path / "tuned", max_steps=1)
    saved, exchange = AutoTokenizer.from_pretrained(tmp_path / "tuned"), tiny.SHORT[0]
    prompt = saved.apply_chat_template(exchange[:1], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert saved.apply_chat_template(exchange, tools=TOOLS, tokenize=False).startswith(prompt + "Blue.")
    with serve("--model", tmp_path / "tuned", "--device", "cpu") as server:
        assert server.call("/apply-template", {"messages": exchange[:1], "tools": TOOLS})[1] == {"prompt": prompt}


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "gemma4", "qwen3_5_nothink"])
def test_a_template_that_was_changed_for_thoughts_is_the_same_in_transformers(name, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    shutil.copy(TEMPLATES / f"{name}.jinja", folder / "chat_template.jinja")
    turns = [{"role": "user", "content": "3+4?"}, {"role": "assistant", "content": "7", "reasoning_content": "Add."}]
    lanefuse(
        "train", model=folder, data=tiny.write_rows(tmp_path / "rows", [turns]), output_dir=tmp_path / "o", max_steps=1
    )
    saved = AutoTokenizer.from_pretrained(tmp_path / "o")
    prompt = saved.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
    assert "Add." in saved.apply_chat_template(turns, tokenize=False).removeprefix(prompt)
    with serve("--model", tmp_path / "o", "--device", "cpu") as server:
        for messages in [turns[:1], [*turns, turns[0]]]:
            theirs = saved.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            assert server.call("/apply-template", {"messages": messages})[1] == {"prompt": theirs}


def test_what_the_tokenizers_config_adds_is_heeded_and_kept(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    templates = {"default": settings["chat_template"], "tool_use": "Tools: " + settings["chat_template"]}
    templates["rag"] = "Documents: " + settings["chat_template"]
    settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    settings["added_tokens_decoder"] = {"262": {"content": "<a>", "special": True}, "263": {"content": "<b>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"additional_special_tokens": ["<c>"]}))
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT)
    lanefuse("train", model=folder, data=data, output_dir=tmp_path / "tuned", max_steps=1)
    lanefuse("export", model=tmp_path / "tuned", output=tmp_path / "tuned.gguf")
    assert b"Documents: " in (tmp_path / "tuned.gguf").read_bytes()
    text, request = "x<a><b> <c>", {"messages": MESSAGES[1:2], "tools": TOOLS}
    for peer, path in [(folder, folder), (tmp_path / "tuned", tmp_path / "tuned"), (folder, tmp_path / "tuned.gguf")]:
        theirs = AutoTokenizer.from_pretrained(peer)
        prompt = theirs.apply_chat_template(MESSAGES[1:2], tools=TOOLS, add_generation_prompt=True, tokenize=False)
        with serve("--model", path, "--device", "cpu") as server:
            assert server.call("/tokenize", {"content": text})[1]["tokens"] == theirs.encode(text)
            assert (server.call("/apply-template", request)[1], prompt[:6]) == ({"prompt": prompt}, "Tools:")


def learn(texts, **options):
    """The tokens and merges of BPE on unsplit `texts`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(max_token_length=6, show_progress=False, **options))
    learnt = json.loads(tokenizer.to_str())["model"]
    return list(learnt["vocab"]), [tuple(pair) for pair in learnt["merges"]]


def numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def gemma4_tokenizer():
    # As in Gemma's own vocabulary, line breaks merge only with each other.
    lines = "\n".join(QUESTIONS + AWKWARD[:5]).replace(" ", "▁").split("\n")
    tokens, merges = learn([*lines, *["\n\n", "\n\n\n"] * 20], vocab_size=400)
    marks = ["<|turn>", "<turn|>", "<|tool_response>", "<|tool_call>", "<tool_call|>", '<|"|>']
    fixed = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *marks, *(f"<0x{byte:02X}>" for byte in range(256))]
    return GemmaTokenizer(numbered(fixed + tokens), merges, extra_special_tokens=marks, add_bos_token=True)


def qwen35_tokenizer():
    # llama.cpp would take a token `</s>` for a control token, whatever the file says.
    spelt = [normalizers.ByteLevel().normalize_str(text.replace("</s>", "")) for text in QUESTIONS + AWKWARD]
    tokens, merges = learn(spelt, vocab_size=700, initial_alphabet=list(pre_tokenizers.ByteLevel.alphabet()))
    marks = ["<|im_start|>", "<|im_end|>"]
    return Qwen3_5Tokenizer(numbered(["<|endoftext|>", *marks, *tokens]), merges, extra_special_tokens=marks)


@pytest.mark.parametrize("build", [gemma4_tokenizer, qwen35_tokenizer])
def test_an_exported_tokenizer_gives_the_ids_of_transformers_and_llama_cpp(build, tmp_path):
    folder, file, tokenizer = write_model(tmp_path / "model", 1, 768), tmp_path / "model.gguf", build()
    tokenizer.save_pretrained(folder)
    lanefuse("export", model=folder, output=file, type="f32")
    assert_same_ids(file)
    # GGUF has no place for Qwen's normaliser.
    text = normalizers.NFC().normalize_str("".join(AWKWARD + QUESTIONS) + '<|turn>a <|"|> b</s><turn|>')
    assert our_ids(file, text) == our_ids(folder, text) == tokenizer.encode(text)


@pytest.mark.parametrize(("name", "build"), [("gemma4_v10", gemma4_tokenizer), ("qwen3_6", qwen35_tokenizer)])
def test_a_random_model_is_kept_to_a_required_call(name, build, tmp_path):
    folder, tokenizer = write_model(tmp_path / "model", 1, 768), build()
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer.save_pretrained(folder)
    properties = {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "minimum": 1, "maximum": 7}}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    request = {"model": "any", "messages": MESSAGES[1:2], "max_tokens": 200}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    request |= {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    with serve("--model", folder, "--device", "cpu", "--reasoning", "off") as server:
        address, direct = f"http://127.0.0.1:{server.port}/v1", openai.DefaultHttpxClient(trust_env=False)
        chat = openai.OpenAI(base_url=address, api_key="none", http_client=direct).chat.completions
        for seed in range(3):
            choice = chat.create(**request, seed=seed).choices[0]
            (call,) = choice.message.tool_calls
            arguments = json.loads(call.function.arguments)
            assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
            assert len(arguments["city"]) <= 6
            assert arguments["days"] in range(1, 8)
            deltas = [chunk.choices[0].delta for chunk in chat.create(**request, seed=seed, stream=True)]
            pieces = [part.function.arguments for delta in deltas for part in delta.tool_calls or []]
            assert "".join(pieces) == call.function.arguments

        # After a tool's result, both templates open the thoughts in the prompt.
        body = {"messages": MESSAGES[1:5], "max_tokens": 5, "chat_template_kwargs": {"enable_thinking": True}}
        message = server.call("/v1/chat/completions", body | {"seed": 0, "ignore_eos": True})[1]["choices"][0][
            "message"
        ]
        assert (bool(message["reasoning_content"]), message["content"]) == (True, "")
