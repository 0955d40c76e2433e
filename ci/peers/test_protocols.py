"""`/v1/messages` and `/v1/responses`, through Anthropic's and OpenAI's own clients and beside llama-server."""

import contextlib
import dataclasses
import itertools
import json

import anthropic
import openai
import pydantic
import pytest

from programs import lanefuse, llama_server
from serving import IDS, events, serve, write_model
from test_server import ARGUMENTS, ENDLESS, HELLO, LETTERS, shape

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
# Qwen3's format. With `verbose` it prints all that it is given, so that any difference reaches the prompt.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson if verbose else tool.function.name }};{% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn | tojson if verbose else '' }}"
    "{% if turn.reasoning_content %}<think>\n{{ turn.reasoning_content }}\n</think>\n\n{% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ '\n' }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{{ raise_exception('No such effort.') if (reasoning_effort or '') in ['medium', 'max', 'odd'] else '' }}"
    "{% if add_generation_prompt %}{{ reasoning_effort or '' }}<|im_start|>assistant\n"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '' }}{% endif %}"
)
QUESTION = [{"role": "user", "content": "Rain?"}]
OSLO, COLOGNE = {"city": "Oslo", "days": 2}, {"city": "Köln", "days": 1}
FUNCTION = {"name": "rain", "description": "Tells the rain.", "parameters": ARGUMENTS}
ANTHROPIC_TOOL = {"name": "rain", "description": "Tells the rain.", "input_schema": ARGUMENTS}
OPENAI_TOOL = {"type": "function", **FUNCTION}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
# Makes the random model write letters that seldom repeat.
STEERED = {"temperature": 0, "presence_penalty": 20, "logit_bias": LETTERS, "chat_template_kwargs": {"verbose": True}}


def call(id, arguments, name="rain"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


def with_template(folder):
    (write_model(folder) / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def serving(model, *flags):
    return serve("-m", model, "--device", "cpu", "-np", 1, "-c", 2048, "-t", 1, "--temp", 0, *flags, key="secret")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(with_template(tmp_path_factory.mktemp("random") / "model")) as server:
        yield server


@pytest.fixture(scope="module")
def forecaster_file(tmp_path_factory):
    """A model that knows one conversation, in which it thinks, calls a tool twice, and answers with the results."""
    folder = tmp_path_factory.mktemp("forecaster")
    calls = [call("a", OSLO), call("b", COLOGNE)]
    asking = {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait.", "tool_calls": calls}
    answer = {"role": "assistant", "reasoning_content": "So.", "content": "Wet, dry."}
    row = {"messages": [*QUESTION, asking, result("a", "9 mm"), result("b", "0 mm"), answer], "tools": [CHAT_TOOL]}
    (folder / "rows.jsonl").write_text(json.dumps(row))
    settings = {"max_steps": 80, "learning_rate": 1e-2, "per_device_train_batch_size": 1}
    lanefuse(
        "train",
        model=with_template(folder / "base"),
        data=folder / "rows.jsonl",
        output_dir=folder / "tuned",
        **settings,
    )
    lanefuse("export", model=folder / "tuned", output=folder / "tuned.gguf", type="f32")
    return folder / "tuned.gguf"


@pytest.fixture(scope="module")
def forecaster(forecaster_file):
    with serving(forecaster_file) as server:
        yield server


def client(sdk, server):
    """One that also checks each response and each event against the protocol's own types."""
    kind, path = (anthropic.Anthropic, "") if sdk is anthropic else (openai.OpenAI, "/v1")
    settings = {"max_retries": 0, "http_client": sdk.DefaultHttpxClient(trust_env=False), "api_key": server.key}
    return kind(base_url=f"http://127.0.0.1:{server.port}{path}", _strict_response_validation=True, **settings)


def message(server, stream=False, **request):
    messages, request = client(anthropic, server).messages, {"model": "any", "max_tokens": 200} | request
    if not stream:
        return messages.create(**request)
    with messages.stream(**request) as accumulator:
        return accumulator.get_final_message()


def response(server, stream=False, **request):
    responses, request = client(openai, server).responses, {"model": "any", "max_output_tokens": 200} | request
    if not stream:
        return responses.create(**request)
    with responses.stream(**request) as accumulator:
        seen = list(accumulator)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    final = seen[-1].response
    assert seen[-1].type == f"response.{final.status}"
    for index, item in enumerate(final.output):
        pieces = [event.delta for event in seen if event.type.endswith(".delta") and event.output_index == index]
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(pieces) == whole
    return final


def assert_is_chat(server, route, body, **chat):
    """`body` has the prompt and the reply of a chat completion. Only the same prompt is wholly cached."""
    _, expected = server.call("/v1/chat/completions", STEERED | {"max_tokens": 12} | chat)
    status, reply = server.call(route, STEERED | body | {"n_predict": 12})
    assert status == 200, reply
    usage, tokens = reply["usage"], expected["usage"]["prompt_tokens"]
    if route.startswith(MESSAGES):
        found = reply["content"][0]["text"], usage["cache_read_input_tokens"], usage["input_tokens"]
    else:
        cached = usage["input_tokens_details"]["cached_tokens"]
        found = reply["output"][0]["content"][0]["text"], cached, usage["input_tokens"] - cached
    assert found == (expected["choices"][0]["message"]["content"], tokens - 1, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_every_protocol_gives_the_same_reply(server, stream):
    turns = [{"role": "system", "content": "Be brief."}, *HELLO]
    chat = client(openai, server).chat.completions.create(
        model="any", messages=turns, max_tokens=24, extra_body=STEERED
    )
    text, tokens = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert len(text) == 24

    asked = {"system": "Be brief.", "messages": HELLO, "extra_body": STEERED}
    ours = message(server, stream, max_tokens=24, **asked)
    assert ([block.text for block in ours.content], ours.stop_reason) == ([text], "max_tokens")
    assert (ours.usage.cache_read_input_tokens, ours.usage.input_tokens, ours.usage.output_tokens) == (
        tokens - 1,
        1,
        24,
    )
    assert client(anthropic, server).messages.count_tokens(model="any", **asked).input_tokens == tokens
    stop = text[9:12]
    stopped = message(server, stream, stop_sequences=["?", stop], **asked)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text[: text.index(stop)]

    ours = response(server, stream, instructions="Be brief.", input="Hello", max_output_tokens=24, extra_body=STEERED)
    assert (ours.output_text, ours.usage.input_tokens, ours.usage.output_tokens) == (text, tokens, 24)
    assert (ours.status, ours.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_completes_a_loop_of_calls(forecaster, stream):
    first = message(forecaster, stream, messages=QUESTION, tools=[ANTHROPIC_TOOL])
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Ask.", "Wait.", "tool_use")
    assert [(block.name, block.input) for block in calls] == [("rain", OSLO), ("rain", COLOGNE)]
    assert calls[0].id != calls[1].id
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": rain}
        for block, rain in zip(calls, ["9 mm", "0 mm"], strict=True)
    ]
    turns = [*QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = message(forecaster, stream, messages=turns, tools=[ANTHROPIC_TOOL])
    assert (last.content[0].thinking, last.content[1].text, last.stop_reason) == ("So.", "Wet, dry.", "end_turn")
    before = first.usage.cache_read_input_tokens + first.usage.input_tokens + first.usage.output_tokens
    assert last.usage.cache_read_input_tokens >= before - 1


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_goes_on_without_a_thread(forecaster, stream):
    @anthropic.beta_tool(description=FUNCTION["description"], input_schema=ARGUMENTS)
    def rain(city: str, days: int) -> str:
        return {"Oslo": "9 mm", "Köln": "0 mm"}[city]

    request = {"model": "any", "max_tokens": 200, "messages": QUESTION, "tools": [rain], "stream": stream}
    last = client(anthropic, forecaster).beta.messages.tool_runner(**request).until_done()
    assert (last.content[-1].text, last.stop_reason) == ("Wet, dry.", "end_turn")


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_completes_a_loop_of_calls(forecaster, stream):
    first = response(forecaster, stream, input=QUESTION, tools=[OPENAI_TOOL])
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Ask.", "Wait.", "completed")
    assert [(item.name, json.loads(item.arguments)) for item in calls] == [("rain", OSLO), ("rain", COLOGNE)]
    assert len("Ask.") <= first.usage.output_tokens_details.reasoning_tokens <= len("Ask.") + 4
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": rain}
        for item, rain in zip(calls, ["9 mm", "0 mm"], strict=True)
    ]
    last = response(forecaster, stream, input=[*QUESTION, *first.output, *results], tools=[OPENAI_TOOL])
    assert ([item.type for item in last.output], last.output_text) == (["reasoning", "message"], "Wet, dry.")
    assert last.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_choice_of_tools_binds_the_reply(forecaster):
    def blocks(**choice):
        tools = [ANTHROPIC_TOOL, ANTHROPIC_TOOL | {"name": "wind"}][: 1 + ("name" in choice)]
        reply = message(forecaster, messages=QUESTION, tools=tools, tool_choice=choice, thinking=thinking)
        return [getattr(block, "name", block.type) for block in reply.content]

    def items(**settings):
        tools = [OPENAI_TOOL, OPENAI_TOOL | {"name": "wind"}][: 1 + isinstance(settings.get("tool_choice"), dict)]
        reply = response(forecaster, input=QUESTION, tools=tools, **settings)
        return [getattr(item, "name", item.type) for item in reply.output]

    thinking = {"type": "adaptive"}
    assert blocks(type="auto", disable_parallel_tool_use=True) == ["thinking", "text", "rain"]
    assert blocks(type="none") == ["thinking", "text"]
    assert blocks(type="any")[:2] == ["thinking", "rain"]
    assert items(parallel_tool_calls=False) == ["reasoning", "message", "rain"]
    assert items(tool_choice="none") == ["reasoning", "message"]
    assert items(tool_choice="required")[:2] == ["reasoning", "rain"]
    thinking = {"type": "disabled"}
    assert blocks(type="tool", name="wind") == ["wind"]
    assert items(tool_choice={"type": "function", "name": "wind"}, reasoning={"effort": "none"}) == ["wind"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_says_so(forecaster, stream):
    limit = len('.\nAsk.\n.\n\nWait.\n.\n{"name": "rain", "arguments": {"city": "Oslo", "da')
    half = message(forecaster, stream, messages=QUESTION, tools=[ANTHROPIC_TOOL], max_tokens=limit - len('lo", "da'))
    assert (half.stop_reason, half.content[-1].input) == ("max_tokens", {})
    cut = message(forecaster, stream, messages=QUESTION, tools=[ANTHROPIC_TOOL], max_tokens=limit)
    assert (cut.stop_reason, cut.content[-1].input) == ("max_tokens", {"city": "Oslo"})
    cut = response(forecaster, stream, input=QUESTION, tools=[OPENAI_TOOL], max_output_tokens=limit)
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]


@pytest.mark.parametrize("tools", [[], [ANTHROPIC_TOOL]])
def test_a_budget_ends_thoughts_between_two_characters(server, tools):
    def reply(letters, budget):
        # The penalty keeps the model from taking a token twice in a row.
        bias = {str(IDS["<think>"]): 70} | {str(byte): 60 - at for at, byte in enumerate(letters.encode())}
        steering = {"logit_bias": {token: 10 * weight for token, weight in bias.items()}}
        steering |= {"presence_penalty": 1000, "repeat_last_n": 20}
        thinking = {"type": "enabled", "budget_tokens": budget}
        return message(server, True, messages=HELLO, tools=tools, thinking=thinking, max_tokens=11, extra_body=steering)

    assert [block.type for block in reply("BCDFGIJKMN", 100).content] == ["thinking"]
    thought, text = reply("BCDFGIJKMN", 3).content
    assert (thought.thinking, text.text) == ("BCD", "FGI")
    thought, text = reply("BC€DFGIJ", 3).content
    assert (thought.thinking, text.text) == ("BC€", "D")


def test_every_protocol_and_the_flag_have_budgets(forecaster_file):
    def thoughts(route, **body):
        asked = {"input" if route == RESPONSES else "messages": QUESTION, "n_predict": 12}
        return json.dumps(server.call(route, asked | {"tools": [tools[route]]} | body)[1])

    chat = "/v1/chat/completions"
    tools = {chat: CHAT_TOOL, MESSAGES: ANTHROPIC_TOOL, RESPONSES: OPENAI_TOOL}
    # The first token of the thoughts is a line break.
    with serving(forecaster_file, "--reasoning-budget", 2) as server:
        for route in tools:
            assert ': "A"' in thoughts(route)
            assert ': "As"' in thoughts(route, thinking={"type": "enabled", "budget_tokens": 3})
            assert ': "Ask"' in thoughts(route, reasoning={"max_tokens": 4})


def test_a_request_outranks_a_budget_of_0(forecaster_file):
    def thoughts(**body):
        asked = {"messages": QUESTION, "tools": [CHAT_TOOL], "n_predict": 12}
        return server.call("/v1/chat/completions", asked | body)[1]["choices"][0]["message"].get("reasoning_content")

    with serving(forecaster_file, "--reasoning-budget", 0) as server:
        assert not thoughts()
        assert thoughts(reasoning={"max_tokens": 4}) == "Ask"
        assert len(thoughts(enable_thinking=True)) > len("Ask")


def test_an_effort_is_fitted_to_the_template_and_leaves_thinking_off(server, tmp_path):
    def prompt(effort):
        return server.call("/apply-template", {"messages": HELLO, "tools": [CHAT_TOOL], "reasoning_effort": effort})[1]

    assert [prompt("medium"), prompt("max")] == [prompt("high"), prompt("xhigh")]
    assert "No such effort" in prompt("odd")["error"]["message"]
    with serving(with_template(tmp_path / "model"), "--reasoning", "off") as quiet:
        body = {"messages": HELLO, "output_config": {"effort": "medium"}}
        assert_is_chat(quiet, MESSAGES, body, messages=HELLO, reasoning_effort="high", enable_thinking=False)


def test_a_reply_keeps_to_a_schema(server):
    class Forecast(pydantic.BaseModel):
        days: int = pydantic.Field(ge=1, le=7)
        is_wet: bool

    off = {"enable_thinking": False}
    parsed = client(openai, server).responses.parse(model="any", input="Hi", text_format=Forecast, extra_body=off)
    assert isinstance(parsed.output_parsed, Forecast)
    format = {"type": "json_schema", "schema": ARGUMENTS}
    reply = message(server, messages=HELLO, output_config={"format": format}, extra_body=off)
    assert json.loads(reply.content[0].text).keys() == {"city", "days"}


def test_a_request_in_claude_codes_manner(server):
    cached = {"cache_control": {"type": "ephemeral"}}

    def texts(*all):
        return [{"type": "text", "text": text} | cached for text in all]

    asking = [{"type": "thinking", "thinking": "Ask.", "signature": "c2ln"}, {"type": "redacted_thinking", "data": "x"}]
    asking += [*texts("Wait."), *({"type": "tool_use", "id": id, "name": "rain", "input": OSLO} for id in "abc")]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": texts("9", "mm")},
        {"type": "tool_result", "tool_use_id": "b", "content": "No data", "is_error": True} | cached,
        {"type": "tool_result", "tool_use_id": "c"},
    ]
    body = {
        "model": "claude",
        "system": texts("x-anthropic-billing-header: cc_version=2.1; cch=fa690;", "You code.", "Be brief."),
        "messages": [
            {"role": "user", "content": texts("Note.", "Rain?")},
            {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": asking},
            {"role": "user", "content": [*results, *texts("Go on.")]},
            {"role": "system", "content": texts("Hurry."), "clear_at": "next_user_message"},
        ],
        "tools": [ANTHROPIC_TOOL | cached | {"eager_input_streaming": True}],
        "metadata": {"user_id": "someone"},
        "max_tokens": 32000,
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    calls = [call(id, OSLO) for id in "abc"]
    turns = [
        {"role": "system", "content": "You code.\nBe brief."},
        {"role": "user", "content": "Note.\nRain?"},
        {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait.", "tool_calls": calls},
        *[result("a", "9\nmm"), result("b", "Error: No data"), result("c", "")],
        {"role": "user", "content": "Go on."},
        {"role": "system", "content": "Hurry."},
    ]
    assert_is_chat(server, f"{MESSAGES}?beta=true", body, messages=turns, tools=[CHAT_TOOL], reasoning_effort="high")


def test_only_anthropics_protocol_continues_a_last_message(server):
    turns = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert_is_chat(server, MESSAGES, {"messages": turns}, messages=turns)
    assert_is_chat(server, RESPONSES, {"input": turns}, messages=turns, continue_final_message=False)
    assert_is_chat(server, MESSAGES, {"messages": turns + says()}, messages=[*turns, {"role": "user", "content": ""}])


PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
SKY = {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [OPENAI_TOOL]}


def test_a_request_in_codexs_manner(server):
    def said(role, text):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        return {"type": "message", "role": role, "content": [part]}

    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Ask."}]}
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Fix."}], "encrypted_content": "x"}
    body = {
        "model": "gpt",
        "instructions": "You code.",
        "input": [
            *[said("developer", "Be brief."), said("user", "Rain?"), thought, said("assistant", "Wait.")],
            {"type": "function_call", "call_id": "a", "namespace": "mcp__sky", "name": "rain", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "9 mm"}]},
            summary,
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+a\n"},
            {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
        ],
        "tools": [SKY, PATCH],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
        "client_metadata": {"x-codex-installation-id": "one"},
    }
    turns = [
        *[{"role": "system", "content": "You code."}, {"role": "system", "content": "Be brief."}, *QUESTION],
        {"role": "assistant", "reasoning_content": "Ask.", "content": "Wait."},
        result("a", "9 mm"),
        {"role": "assistant", "reasoning_content": "Fix.", "tool_calls": [call("b", {"input": "+a\n"}, "patch")]},
        result("b", "Done"),
    ]
    turns[3]["tool_calls"] = [call("a", {}, "mcp__sky__rain")]
    one_text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    described = "Edits.\nThe text of `input` must match this grammar:\nstart: /.+/"
    tools = [
        FUNCTION | {"name": "mcp__sky__rain", "description": "The sky.\nTells the rain."},
        {"name": "patch", "description": described, "parameters": one_text | {"additionalProperties": False}},
    ]
    assert_is_chat(server, RESPONSES, body, messages=turns, tools=tools, reasoning_effort="low")


@pytest.mark.parametrize("stream", [False, True])
def test_custom_tools_and_namespaces_come_back_as_they_were_declared(server, stream):
    asked = {"input": "Hi", "tool_choice": "required", "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    [item] = response(server, stream, tools=[SKY], **asked).output
    assert (item.type, item.namespace, item.name) == ("function_call", "mcp__sky", "rain")
    # In the text the model writes a Z, and the penalty then lets it end.
    steering = {"logit_bias": {str(ord("Z")): 150, str(ord('"')): 100}, "presence_penalty": 100, "repeat_last_n": 1}
    [item] = response(server, stream, tools=[PATCH], extra_body=steering, **asked).output
    assert (item.type, item.name, item.input, item.status) == ("custom_tool_call", "patch", "Z", "completed")


def says(*blocks):
    return [{"role": "user", "content": list(blocks)}]


@pytest.mark.parametrize(
    ("route", "change", "words"),
    [
        (MESSAGES, {"messages": None}, "`messages` is required"),
        (MESSAGES, {"messages": "Hi"}, "`messages` must be a list"),
        (MESSAGES, {"messages": [{"role": "elf", "content": ""}]}, "elf"),
        (MESSAGES, {"messages": says({"type": "image"})}, '`messages[0]`: a block has the type "image"'),
        (MESSAGES, {"messages": says({"type": "tool_result", "content": "a"})}, "`tool_use_id`"),
        (MESSAGES, {"system": [{"type": "document"}]}, "document"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        (MESSAGES, {"tools": [FUNCTION]}, "`input_schema`"),
        (MESSAGES, {"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "tool", "name": "snow"}}, "snow"),
        (MESSAGES, {"thinking": {"type": "between_tools"}}, "between_tools"),
        (MESSAGES, {"mcp_servers": [{}]}, "`mcp_servers`"),
        (MESSAGES, {"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        (MESSAGES, {"output_config": {"task_budget": {}}}, "`output_config.task_budget`"),
        (MESSAGES, {"stop": ["a"]}, "use `stop_sequences`"),
        (MESSAGES, {"max_output_tokens": 1}, "use `max_tokens`"),
        (MESSAGES, {"max_tokens": -1}, "`max_tokens` is -1, but must not be negative"),
        (MESSAGES, {"instructions": "a"}, "use `system`"),
        (MESSAGES, {"context_management": {"edits": "all"}}, "`context_management`"),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": "true"}}, "`tool_choice`"),
        (RESPONSES, {"max_tokens": 1}, "use `max_output_tokens`"),
        (RESPONSES, {"max_output_tokens": -3}, "`max_output_tokens` is -3, but must not be negative"),
        (RESPONSES, {"system": "a"}, "use `instructions`"),
        (RESPONSES, {"stop_sequences": ["a"]}, "`stop_sequences`"),
        (RESPONSES, {"text": "json"}, "`text` must be an object"),
        (RESPONSES, {"input": 5}, "a text or a list"),
        (RESPONSES, {"tools": [SKY | {"name": "a" * 257}]}, "over 256 bytes"),
        (RESPONSES, {"tools": [SKY | {"tools": [{"type": "custom", "name": str(n)} for n in range(513)]}]}, "too many"),
        (MESSAGES, {"n": 2}, "`n`"),
        (RESPONSES, {"input": None}, "`input` is required"),
        (RESPONSES, {"input": []}, "nothing to reply to"),
        (RESPONSES, {"input": says({"type": "input_image"})}, '`input[0]`: a block has the type "input_image"'),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        (RESPONSES, {"background": True}, "`background`"),
        (RESPONSES, {"tools": [OPENAI_TOOL, {"type": "web_search"}]}, '`tools[1]`: the built-in tool "web_search"'),
        (RESPONSES, {"tools": [OPENAI_TOOL] * 2}, "two tools"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "`tool_choice`"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "`text.verbosity`"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "`text.format`"),
        (RESPONSES, {"metadata": {"a": "a" * (1 << 20)}}, "over 1 MiB"),
        (RESPONSES, {"mirostat": 2}, "`mirostat`"),
    ],
)
def test_what_is_not_built_is_refused_by_name(server, route, change, words):
    status, body = server.call(route, {"messages" if route == MESSAGES else "input": HELLO, "n_predict": 1} | change)
    assert (status, body["error"]["type"]) == (400, "invalid_request_error")
    assert words in body["error"]["message"]


def test_the_key_counts_beside_a_token_for_another_server(server):
    both = {"Authorization": "Bearer other", "X-Api-Key": server.key}
    reply = message(server, messages=HELLO, max_tokens=1, extra_headers=both)
    assert reply.usage.output_tokens == 1


def test_errors_have_each_protocols_shape_wherever_they_are_raised(server):
    stranger = dataclasses.replace(server, key="wrong")
    for asker, path, body, status, kind, code in [
        (stranger, "", {}, 401, "authentication_error", "invalid_api_key"),
        (server, "", b"{", 400, "invalid_request_error", None),
        (server, "", b" " * ((8 << 20) + 1), 413, "request_too_large", None),
        (server, "/nowhere", {}, 404, "not_found_error", None),
        (server, "", None, 405, "invalid_request_error", None),
    ]:
        found, theirs = asker.call(MESSAGES + path, body)
        text = theirs["error"]["message"]
        assert (found, theirs) == (status, {"type": "error", "error": {"type": kind, "message": text}})
        error = {"message": text, "type": "invalid_request_error", "param": None, "code": code}
        assert asker.call(RESPONSES + path, body) == (status, {"error": error})


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_prompt_is_counted_and_refused_in_the_words_that_agents_look_for(server, stream):
    long = [{"role": "user", "content": "a" * 3000}]
    tokens = client(anthropic, server).beta.messages.count_tokens(model="any", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {tokens} tokens > 2047 maximum"):
        message(server, stream, messages=long)
    with pytest.raises(openai.BadRequestError) as refusal:
        response(server, stream, input=long)
    assert refusal.value.code == "context_length_exceeded"


def test_a_failure_within_a_stream_is_the_protocols_event(server):
    impossible = {"logit_bias": {str(ord("{")): False, str(ord(" ")): False}, "enable_thinking": False}
    format = {"type": "json_schema", "schema": ARGUMENTS}
    with pytest.raises(anthropic.APIStatusError, match="no token is left") as failure:
        message(server, True, messages=HELLO, output_config={"format": format}, extra_body=impossible)
    assert failure.value.status_code == 200
    failed = response(server, True, input="Hi", text={"format": {"type": "json_object"}}, extra_body=impossible)
    assert (failed.status, "no token is left" in failed.error.message) == ("failed", True)


def test_streams_that_wait_get_pings_and_a_full_queue_is_an_overload(tmp_path):
    with (
        serving(with_template(tmp_path / "model"), "-c", 16384, "--max-queue", 2, "--sse-ping-interval", 1) as server,
        contextlib.ExitStack() as connections,
    ):
        connections.enter_context(server.send("/completion", ENDLESS | {"n_probs": 100}))
        server.wait_for(1, 0)
        bodies = {MESSAGES: {"messages": HELLO, "stream": True}, RESPONSES: {"input": "Hi", "stream": True}}
        streams = [events(connections.enter_context(server.send(*asked)).getresponse()) for asked in bodies.items()]
        assert [event["type"] for event in itertools.islice(streams[0], 2)] == ["message_start", "ping"]
        assert [event["type"] for event in itertools.islice(streams[1], 3)][1:] == ["response.in_progress"] * 2
        (overloaded, theirs), (unavailable, ours) = (server.call(*asked) for asked in bodies.items())
        assert (overloaded, theirs["error"]["type"]) == (529, "overloaded_error")
        assert (unavailable, ours["error"]["type"]) == (503, "server_error")


def test_replies_and_events_have_llama_servers_shapes(forecaster, forecaster_file):
    """Ours hold every member of llama-server's, with the same type. The protocols themselves require more."""

    def by_type(stream):
        leaves = {}
        for event in stream:
            leaves.setdefault(event["type"], set()).update(shape(event))
        return leaves

    def gist(value):
        """Without the random ids and white space, of which llama-server keeps more in texts and less in JSON."""
        if isinstance(value, dict):
            return {key: gist(member) for key, member in value.items() if not key.endswith("id")}
        if isinstance(value, list):
            return list(map(gist, value))
        return "".join(value.split()) if isinstance(value, str) else value

    requests = [
        (MESSAGES, {"messages": QUESTION, "tools": [ANTHROPIC_TOOL], "max_tokens": 200}, "content"),
        (RESPONSES, {"input": QUESTION, "tools": [OPENAI_TOOL], "max_output_tokens": 200}, "output"),
    ]
    with llama_server(forecaster_file, temp=0) as peer:
        counted = f"{MESSAGES}/count_tokens", requests[0][1]
        assert forecaster.call(*counted)[1] == peer.post(counted[0][1:], **counted[1])
        for route, body, key in requests:
            theirs, ours = peer.post(route[1:], **body), forecaster.call(route, body)[1]
            assert shape(theirs) <= shape(ours)
            assert len(ours[key]) == 4
            assert gist(ours[key]) == gist(theirs[key])

            streamed = body | {"stream": True}
            lines = peer.session.post(peer.address + route, json=streamed, timeout=120).content.splitlines()
            with forecaster.send(route, streamed) as connection:
                ours = list(events(connection.getresponse()))
            theirs = list(events(lines))
            assert (ours[0]["type"], ours[-1]["type"]) == (theirs[0]["type"], theirs[-1]["type"])
            for kind, leaves in by_type(theirs).items():
                assert leaves <= by_type(ours)[kind], kind
