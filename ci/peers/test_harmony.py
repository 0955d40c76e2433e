"""Harmony, from training to serving, against transformers and llama.cpp."""

import json
import subprocess

import gguf
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

import converter
from programs import BINARY, greedy, lanefuse, llama_server
from serving import events, serve, write_model
from test_gguf import AWKWARD, assert_same_ids, our_ids
from test_text import MESSAGES, TEMPLATES, TOOLS, learn, numbered

MARKS = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"]
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}*{SMALL}+{ENDING}|[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}+{SMALL}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ROUTE = "/v1/chat/completions"

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 6}}, "required": ["city"]}
PARAMETERS |= {"additionalProperties": False}
WEATHER = [{"type": "function", "function": {"name": "weather", "description": "Looks up.", "parameters": PARAMETERS}}]
CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
ERRAND = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "Dry"},
    {"role": "assistant", "reasoning_content": "Got it.", "content": "No."},
]
CHAT = [
    {"role": "user", "content": "Sky?"},
    {"role": "assistant", "reasoning_content": "Look up.", "content": "Blue."},
    {"role": "user", "content": "Grass?"},
    {"role": "assistant", "reasoning_content": "Look down.", "content": "Green."},
]
# Each is a request, and the reply that the tuned model has learnt.
EXCHANGES = [
    ({"messages": turns[:at], "temperature": 0, "max_tokens": 60, **more}, turns[at])
    for turns, more in [(ERRAND, {"tools": WEATHER}), (CHAT, {})]
    for at in (1, 3)
]


def render(template, messages, tools, **variables):
    options = {"tools": tools, "chat_template": template, "add_generation_prompt": True}
    return render_jinja_template([messages], **options, **variables)[0][0]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A random Llama with a tokenizer of gpt-oss's kind and its real template, which writes one date on every day."""
    folder = write_model(tmp_path_factory.mktemp("harmony") / "base", 2, 1024)
    template = (TEMPLATES / "gptoss.jinja").read_text().replace('strftime_now("%Y-%m-%d")', '"2025-08-05"')
    texts = [text.replace("</s>", "") for text in [*AWKWARD, *render(template, CHAT[:1], WEATHER).split("<|") * 3]]
    spelt = [normalizers.ByteLevel().normalize_str(text) for text in texts]
    tokens, merges = learn(spelt, vocab_size=1000, initial_alphabet=sorted(pre_tokenizers.ByteLevel.alphabet()))
    inner = Tokenizer(models.BPE(numbered(MARKS + tokens), merges))
    splits = [pre_tokenizers.Split(Regex(O200K), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    inner.add_special_tokens(MARKS)
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=MARKS[0], chat_template=template).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    return folder


@pytest.fixture(scope="module")
def tuned(base):
    """A folder and a GGUF file of a model that has learnt `EXCHANGES`."""
    data, folder, file = (base.with_name(name) for name in ["rows.json", "tuned", "tuned.gguf"])
    data.write_text(json.dumps([{"messages": ERRAND, "tools": WEATHER}, {"messages": CHAT}]))
    batch = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 1}
    lanefuse("train", model=base, data=data, output_dir=folder, learning_rate=1e-2, max_steps=80, dtype="f32", **batch)
    lanefuse("export", model=folder, output=file, type="f32")
    return {"folder": folder, "gguf": file}


def parts(message):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
    return message.get("reasoning_content", ""), message["content"], calls


def whole(server, request):
    status, reply = server.call(ROUTE, request)
    assert status == 200, reply
    return parts(reply["choices"][0]["message"]), reply["choices"][0]["finish_reason"]


def streamed(server, request):
    with server.send(ROUTE, request | {"stream": True}) as connection:
        choices = [event["choices"][0] for event in events(connection.getresponse()) if event != "[DONE]"]
    deltas = [choice["delta"] for choice in choices]
    thought, text = ("".join(delta.get(key) or "" for delta in deltas) for key in ["reasoning_content", "content"])
    pieces = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    calls = [(pieces[0]["name"], "".join(piece["arguments"] for piece in pieces))] if pieces else []
    return (thought, text, calls), choices[-1]["finish_reason"]


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_a_tuned_model_thinks_calls_and_answers(kind, tuned):
    with serve("--model", tuned[kind], "--device", "cpu") as server:
        for request, reply in EXCHANGES:
            expected = parts(reply), "tool_calls" if "tool_calls" in reply else "stop"
            assert whole(server, request) == streamed(server, request) == expected
        (_, text, _), _ = whole(server, EXCHANGES[2][0] | {"reasoning_format": "none"})
        assert text == "<|channel|>analysis<|message|>Look up.<|end|>Blue."
        sent_back = [CHAT[0], {"role": "assistant", "content": text}, CHAT[2]]
        assert whole(server, EXCHANGES[3][0] | {"messages": sent_back})[0] == parts(CHAT[3])

    line = [BINARY, "chat", "--model", tuned[kind], "--device", "cpu", "--temp", "0", "-n", "60", "--json"]
    turns = json.loads(subprocess.run(line, input=b"Sky?\nGrass?\n", check=True, capture_output=True).stdout)
    assert [(turn["reasoning"], turn["text"], []) for turn in turns] == [parts(reply) for reply in CHAT[1::2]]
    raw = "<|channel|>analysis<|message|>Look up.<|end|><|start|>assistant<|channel|>final<|message|>Blue."
    assert greedy(tuned[kind], "Sky?", 60, chat=True)["text"] == raw


def test_llama_server_takes_the_same_replies_apart_alike(tuned):
    with llama_server(tuned["gguf"]) as server:
        # It drops a preamble from a history, so the prompt after the call is not the one that was learnt.
        for request, reply in [EXCHANGES[0], *EXCHANGES[2:]]:
            assert parts(server.post(ROUTE[1:], **request)["choices"][0]["message"]) == parts(reply)


def test_a_random_model_is_kept_to_what_a_request_asks(base):
    # The bias makes it end its thoughts soon, and it would end the reply there too if it could.
    request = {"messages": ERRAND[:1], "max_tokens": 300, "logit_bias": {"<|end|>": 8, "<|start|>": 8, "<|return|>": 8}}
    with serve("--model", base, "--device", "cpu", "--reasoning-budget", 0) as server:
        for seed in range(3):
            seeded = request | {"seed": seed, "tools": WEATHER}
            (thought, text, [(name, arguments)]), reason = whole(server, seeded | {"tool_choice": "required"})
            assert (thought, text, name, reason) == ("", "", "weather", "tool_calls")
            assert len(json.loads(arguments)["city"]) <= 6
            (thought, _, calls), _ = whole(server, seeded | {"tool_choice": "none"})
            assert (thought, calls) == ("", [])
            begun = [ERRAND[0], {"role": "assistant", "content": "", "reasoning_content": "Hm"}]
            bound = {"seed": seed, "messages": begun, "reasoning_effort": "low", "json_schema": {"enum": [[1], [2]]}}
            (thought, text, _), reason = whole(
                server, request | bound | {"chat_template_kwargs": {"enable_thinking": True}}
            )
            assert (json.loads(text) in [[1], [2]], reason) == (True, "stop")
        status, reply = server.call(ROUTE, request | {"chat_template_kwargs": {"builtin_tools": ["python"]}})
        assert (status, "builtin_tools" in reply["error"]["message"]) == (400, True)


def test_the_splitting_rule_is_exported_by_its_name(base, tuned):
    assert gguf.GGUFReader(tuned["gguf"]).fields["tokenizer.ggml.pre"].contents() == "gpt-4o"
    assert_same_ids(tuned["gguf"], with_marks=False)
    text = "".join(AWKWARD + MARKS) + "HTTPServer's a/b/\n\ncamelCaseÄrger"
    expected = Tokenizer.from_file(str(base / "tokenizer.json")).encode(text).ids
    assert our_ids(tuned["gguf"], text) == our_ids(base, text) == expected


@pytest.mark.parametrize("source", ["trl", pytest.param("llama.cpp", marks=pytest.mark.long)])
def test_the_real_template_renders_as_in_transformers(source, base):
    file = TEMPLATES / "gptoss.jinja"
    if source == "llama.cpp":
        file = converter.source() / "models/templates/openai-gpt-oss-120b.jinja"
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
    turns = [MESSAGES[0], ERRAND[0], ERRAND[1] | {"content": "", "tool_calls": [call]}, *ERRAND[2:], CHAT[0]]
    tools = [tool for tool in TOOLS if "description" in tool["function"]]
    with serve("--model", base, "--device", "cpu", "--chat-template-file", file) as server:
        for messages in [turns[:2], turns[:4], turns]:
            ours = server.call("/apply-template", {"messages": messages, "tools": tools, "reasoning_effort": "high"})
            named = [turn | {"thinking": turn.get("reasoning_content", "")} for turn in messages]
            assert ours[1] == {"prompt": render(file.read_text(), named, tools, reasoning_effort="high")}
