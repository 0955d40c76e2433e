"""`lanefuse serve` and `chat` on a tiny model, through OpenAI's client and beside llama-server."""

import contextlib
import dataclasses
import json
import math
import shlex
import subprocess
from pathlib import Path

import openai
import pydantic
import pytest

from programs import lanefuse, llama_server
from serving import BINARY, IDS, events, serve, write_model

FIRST_LINE = """--model target.gguf --n-gpu-layers 9999 --parallel 4 --ctx-size 16384 --cache-type-k q8_0
    --flash-attn on --model-draft draft.gguf --n-gpu-layers-draft 9999 --draft-min 4 --draft-max 16"""
SECOND_LINE = """--model "35B A3B IQ4_NL.gguf" --alias local --host 127.0.0.1 --port 8082 --log-verbosity 4
    --parallel 1 --n-cpu-moe 22 --n-gpu-layers 99 --threads-batch 4 --threads 4
    --ubatch-size 1024 --batch-size 1024 --flash-attn on
    --cache-type-v q8_0 --cache-type-k q8_0 --ctx-size 131072 --kv-offload --no-kv-unified --keep 20480
    --cache-idle-slots --cache-ram 8192 --checkpoint-min-step 2048 --swa-checkpoints 24 --reasoning-preserve --jinja
    --repeat-last-n 512 --repeat-penalty 1.1 --min-p 0.1 --top-p 0.95 --top-k 20 --temp 0.6 --embd-normalize 0"""

HELLO = [{"role": "user", "content": "Hello"}]
# A random model's bytes are seldom UTF-8.
LETTERS = {str(byte): 50 for byte in b"abcdefghijklmnopqrstuvwxyz"}
PLAIN = {"model": "any", "messages": HELLO, "temperature": 0, "max_tokens": 24, "logit_bias": LETTERS}
ENDLESS = {"prompt": "a", "ignore_eos": True}
ARGUMENTS = {
    "type": "object",
    "properties": {"city": {"enum": ["Köln", "Oslo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 7}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": ARGUMENTS}} for name in ("rain", "wind")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    for name, layers, vocabulary in [("target", 2, 288 + 128), ("draft", 1, 288)]:
        model = write_model(folder / name, layers, vocabulary)
        lanefuse("export", model=model, output=folder / f"{name}.gguf", type="f32")
    return folder


@pytest.fixture(scope="module")
def server(files):
    with serve("-m", files / "target", "--device", "cpu", "-np", 2, "-c", 2048, "-t", 1, key="secret") as server:
        yield server


def client_of(server):
    address, direct = f"http://127.0.0.1:{server.port}/v1", openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=address, api_key=server.key or "none", max_retries=0, http_client=direct)


@pytest.fixture
def chat(server):
    return client_of(server).chat.completions


def test_a_stream_is_the_whole_reply_in_pieces(chat):
    whole = chat.create(**PLAIN)
    first, *pieces, last, usage = chat.create(**PLAIN, stream=True, stream_options={"include_usage": True})
    assert first.choices[0].delta.role == "assistant"
    assert "".join(piece.choices[0].delta.content for piece in pieces) == whole.choices[0].message.content
    assert (len(pieces), last.choices[0].finish_reason, last.choices[0].delta.content) == (24, "length", None)
    assert (usage.choices, usage.usage.total_tokens) == ([], whole.usage.prompt_tokens + 24)


def test_a_stop_string_over_several_tokens_is_never_sent(chat):
    text = chat.create(**PLAIN).choices[0].message.content
    stop = text[9:12]
    whole = chat.create(**PLAIN, stop=stop).choices[0]
    streamed = [chunk.choices[0].delta.content or "" for chunk in chat.create(**PLAIN, stop=["?", stop], stream=True)]
    assert (whole.message.content, whole.finish_reason) == ("".join(streamed), "stop")
    assert whole.message.content == text[: text.index(stop)]


def test_a_conversation_goes_on_from_the_cache(chat):
    question = [{"role": "user", "content": "Tell me about caches. " * 5}]
    first = chat.create(**PLAIN | {"messages": question})
    going_on = PLAIN | {"messages": [*question, first.choices[0].message, *HELLO]}
    second, cold = chat.create(**going_on), chat.create(**going_on, extra_body={"cache_prompt": False})
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == second.timings["cache_n"] == first.usage.total_tokens - 1
    assert second.timings["prompt_n"] == second.usage.prompt_tokens - cached
    assert (cold.timings["cache_n"], cold.choices[0].message) == (0, second.choices[0].message)


def test_seeds_repeat_and_logprobs_are_the_models_own(chat):
    sampled = PLAIN | {"temperature": 1, "logprobs": True, "top_logprobs": 5}
    first, again, other = (chat.create(**sampled, seed=seed).choices[0] for seed in (1, 1, 2))
    assert first.message == again.message != other.message
    assert bytes(byte for entry in first.logprobs.content for byte in entry.bytes).decode() == first.message.content
    top = [entry.logprob for entry in first.logprobs.content[0].top_logprobs]
    assert top == sorted(top, reverse=True)
    assert (len(top), sum(map(math.exp, top)) < 1) == (5, True)


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "wind"}}])
def test_tool_calls_keep_to_their_schema_and_stream(chat, choice):
    asked = PLAIN | {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 400}
    asked["logit_bias"] = {str(IDS["<tool_call>"]): 100}
    whole = chat.create(**asked).choices[0]
    with chat.stream(**asked) as stream:
        streamed = stream.get_final_completion().choices[0]
    [call], [streamed_call] = whole.message.tool_calls, streamed.message.tool_calls
    assert whole.finish_reason == streamed.finish_reason == "tool_calls"
    assert call.function.name == streamed_call.function.name
    assert call.function.arguments == streamed_call.function.arguments
    assert call.function.name in (["rain", "wind"] if isinstance(choice, str) else ["wind"])
    assert json.loads(call.function.arguments)["city"] in ["Köln", "Oslo"]

    messages = [*HELLO, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Dry"}]
    answer = chat.create(**PLAIN | {"messages": messages, "tools": TOOLS, "tool_choice": "none"}).choices[0].message
    assert (answer.tool_calls, len(answer.content)) == (None, 24)


def test_schemas_and_json_objects(chat):
    class Place(pydantic.BaseModel):
        is_wet: bool
        days: int = pydantic.Field(ge=1, le=7)

    class Forecast(pydantic.BaseModel):
        places: list[Place] = pydantic.Field(min_length=2, max_length=2)

    asked = PLAIN | {"max_tokens": 900, "temperature": 1, "seed": 3}
    assert len(chat.parse(**asked, response_format=Forecast).choices[0].message.parsed.places) == 2
    closing = {"logit_bias": {str(ord("}")): 100}, "response_format": {"type": "json_object"}}
    assert json.loads(chat.create(**asked | closing).choices[0].message.content) == {}


def test_thoughts_go_to_reasoning_content(chat):
    ponder = {"chat_template_kwargs": {"ponder": True}}
    # The penalty makes the model take the favoured tokens once each, in order.
    order = {str(ord("a")): 100, str(IDS["</think>"]): 80, str(ord("z")): 60}
    asked = PLAIN | {"max_tokens": 3, "logit_bias": order, "extra_body": ponder | {"repeat_last_n": 2}}
    asked |= {"presence_penalty": 100}
    message = chat.create(**asked).choices[0].message
    deltas = [chunk.choices[0].delta.model_dump(exclude_none=True) for chunk in chat.create(**asked, stream=True)]
    assert (message.reasoning_content, message.content) == ("a", "z")
    assert deltas == [{"role": "assistant"}, {"reasoning_content": "a"}, {"content": "z"}, {}]


def test_a_wrong_key_gets_401_and_a_long_prompt_400(server, chat):
    for key in ["secre", "secret2", ""]:
        stranger = dataclasses.replace(server, key=key)
        with pytest.raises(openai.AuthenticationError):
            client_of(stranger).chat.completions.create(**PLAIN)
        assert [stranger.call(route)[0] for route in ["/slots", "/metrics", "/props", "/health"]] == [401] * 3 + [200]
    for stream, length in [(False, 1024), (True, 1024), (False, 1 << 20)]:
        with pytest.raises(openai.BadRequestError) as refusal:
            chat.create(**PLAIN | {"messages": [{"role": "user", "content": "a" * length}]}, stream=stream)
        assert (refusal.value.type, refusal.value.body["n_ctx"]) == ("exceed_context_size_error", 1024)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": None}, "`messages` is required"),
        ({"messages": [{"role": "elf", "content": ""}]}, "elf"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"temperature": "hot"}, "`temperature`"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"n": 129}, "`n` is 129"),
        ({"logit_bias": {"9999": 1}}, "token 9999"),
        ({"stop": ["x"] * 257}, "256 stop strings"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "snow"}}}, "snow"),
        ({"json_schema": json.loads('{"items":' * 65 + "{}" + "}" * 65)}, "levels deep"),
    ],
)
def test_bad_requests_are_refused_by_name(server, change, words):
    status, body = server.call("/v1/chat/completions", PLAIN | change)
    assert (status, body["error"]["code"], body["error"]["type"]) == (400, 400, "invalid_request_error")
    assert words in body["error"]["message"]


def test_bad_bodies_and_routes(server):
    bodies = [b"{", b"[]", b"\xff", b'{"a":' * 100_000, b" " * ((8 << 20) + 1)]
    assert [server.call("/completion", body)[0] for body in bodies] == [400, 400, 400, 400, 413]
    assert [server.call(route)[1]["error"]["code"] for route in ["/nowhere", "/completion"]] == [404, 405]
    assert server.call("/tokenize", '\ufeff{"content": "a"}'.encode()) == (200, {"tokens": [97]})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_503_and_clients_that_leave_free_their_places(files, stream):
    with serve("-m", files / "target", "--device", "cpu", "-np", 1, "--max-queue", 1, "-t", 1) as server:
        with contextlib.ExitStack() as connections:
            for waiting in range(2):
                connections.enter_context(server.send("/completion", ENDLESS | {"stream": stream}))
                server.wait_for(1, waiting)
            status, body = server.call("/completion", ENDLESS)
            assert (status, body["error"]["type"]) == (503, "unavailable_error")
        server.wait_for(0, 0)
        assert server.metrics()["n_tokens_max"] < 16384
        assert server.call("/completion", ENDLESS | {"n_predict": 2})[1]["tokens_predicted"] == 2


def shape(value, path=""):
    """The path and the type of every leaf that is not null."""
    if isinstance(value, dict):
        return {leaf for key, member in value.items() for leaf in shape(member, f"{path}.{key}")}
    if isinstance(value, list):
        return {leaf for item in value for leaf in shape(item, f"{path}[]")}
    return set() if value is None else {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_responses_have_llama_servers_shapes_and_tokens(server, files):
    short = {"temperature": 0, "max_tokens": 4, "logit_bias": LETTERS}
    requests = [
        ("v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 2}, "choices"),
        ("v1/completions", {"prompt": "Hello", "logprobs": 2}, "choices"),
        ("completion", {"prompt": [5, 6, 7], "n_probs": 2, "return_tokens": True}, "tokens"),
        ("tokenize", {"content": "a€<think>", "with_pieces": True}, "tokens"),
        ("detokenize", {"tokens": [97, 226, 130, 172]}, "content"),
        ("apply-template", {"messages": [*HELLO, {"role": "assistant", "content": "Go"}]}, "prompt"),
    ]
    with llama_server(files / "target.gguf") as peer:
        for route, body, key in requests:
            theirs, ours = peer.post(route, **short, **body), server.call(f"/{route}", short | body)[1]
            missing = {path for path, _ in shape(theirs) - shape(ours) if "generation_settings" not in path}
            assert missing <= {".has_new_line"}, route
            if key == "choices":
                theirs, ours = ([entry["id"] for entry in r[key][0]["logprobs"]["content"]] for r in (theirs, ours))
                assert ours == theirs
            else:
                assert ours[key] == theirs[key], route


@pytest.mark.filterwarnings("ignore:deprecated")
def test_other_routes(server):
    client = client_of(server)
    asked = {"model": "any", "prompt": "a", "temperature": 0, "max_tokens": 5, "logit_bias": LETTERS}
    text = client.completions.create(**asked).choices[0].text
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**asked, stream=True)) == text
    with server.send("/completion", asked | {"stream": True}) as connection:
        *pieces, last = events(connection.getresponse())
    assert ("".join(piece["content"] for piece in pieces), last["stop"], last["stop_type"]) == (text, True, "limit")
    assert [model.id for model in client.models.list()] == ["target"]
    assert server.call("/props")[1]["default_generation_settings"]["n_ctx"] == 1024
    assert [slot["is_processing"] for slot in server.call("/slots")[1]] == [False, False]


def test_llama_servers_usual_command_line_works_unchanged(files):
    with serve(*shlex.split(FIRST_LINE), cwd=files) as server:
        reply = client_of(server).chat.completions.create(**PLAIN | {"logit_bias": None, "max_tokens": 60})
        assert reply.timings["draft_n"] > reply.timings["draft_n_accepted"] >= 0
        assert [slot["n_ctx"] for slot in server.call("/slots")[1]] == [4096] * 4


def test_flags_that_are_not_built_are_refused(files):
    for line, words in [("-nkvo", "--no-kv-offload"), ("-mg 1", "--main-gpu 1"), ("-sm row", "row")]:
        with pytest.raises(RuntimeError, match=f"{words} is not supported"), serve("-m", files, *shlex.split(line)):
            pass


def test_the_command_line_for_offloaded_experts_works_unchanged_on_a_simulated_radeon(tmp_path):
    folder = write_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    config = json.loads((Path(__file__).parents[1] / "shapes/qwen3.5-35b-a3b/config.json").read_text())
    config |= {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 24, "eos_token_id": IDS["<|im_end|>"]}
    # With larger weights these 24 layers amplify any rounding: at 0.05 a q8_0 cache alone moves a logprob by 0.17.
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.0125}
    config |= {f"linear_{part}_head_dim": 16 for part in ("key", "value")}
    config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 2}
    config |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(config))
    lanefuse("export", model=folder, output=tmp_path / "35B A3B IQ4_NL.gguf", type="iq4_nl", random_weights=True)

    def likeliest(server, prompt):
        reply = server.call("/completion", {"prompt": prompt, "n_predict": 1, "n_probs": 10})[1]
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: entry["logprob"] for entry in top}, reply["timings"]["cache_n"]

    # Of the first prompt's passes, one is long enough to stream the experts, and the other runs them on the CPU.
    first, line = list(range(40, 100)), [*shlex.split(SECOND_LINE), "--device", "sim:gfx1031"]
    edited = [*first[:56], 7, 8, 9]
    with serve(*line, cwd=tmp_path) as server:
        reply = client_of(server).chat.completions.create(model="any", messages=HELLO, max_tokens=2)
        assert (reply.model, server.call("/slots")[1][0]["n_ctx"]) == ("local", 131072)
        assert server.log.read_text().count("--jinja has no effect") == 1
        (offloaded, _), (warm, cached) = likeliest(server, first), likeliest(server, edited)
        assert cached == 44
    with serve(*line, "--n-cpu-moe", 0, "--n-gpu-layers", 20, "--ctx-checkpoints", 0, cwd=tmp_path) as server:
        for found, prompt in [(offloaded, first), (warm, edited)]:
            expected, cached = likeliest(server, prompt)
            both = found.keys() & expected.keys()
            assert cached == 0
            assert len(both) >= 7
            assert max(abs(found[token] - expected[token]) for token in both) < 0.1


def test_a_gguf_file_takes_another_template_and_keeps_to_schemas(files):
    (files / "other.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    flags = ["--chat-template-file", files / "other.jinja", "--chat-template-kwargs", '{"greeting": "Oh "}']
    with serve("-m", files / "target.gguf", "--device", "cpu", *flags) as server:
        assert server.call("/apply-template", {"messages": HELLO}) == (200, {"prompt": "Oh Hello"})
        reply = server.call("/v1/chat/completions", PLAIN | {"json_schema": ARGUMENTS, "max_tokens": 400})[1]
        assert json.loads(reply["choices"][0]["message"]["content"]).keys() == {"city", "days"}
        assert (
            "supported formats" in server.call("/v1/chat/completions", PLAIN | {"tools": TOOLS})[1]["error"]["message"]
        )


def test_chat_reads_piped_lines_and_keeps_its_cache(files, server):
    line = [BINARY, "chat", "-m", files / "target", "--device", "cpu", "--system", "Hi", "--temp", "0", "-n", "6"]
    done = subprocess.run([*line, "--json"], input=b"Hello\r\n\nMore\n/clear\nHello", capture_output=True, check=True)
    first, second, again = json.loads(done.stdout)
    messages = [{"role": "system", "content": "Hi"}, *HELLO]
    served = client_of(server).chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=6)
    assert first["text"] == again["text"] == served.choices[0].message.content
    assert second["timings"]["cache_n"] >= first["timings"]["prompt_n"] == served.usage.prompt_tokens
