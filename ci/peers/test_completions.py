"""Embeddings, infilling, several choices and `echo`, beside transformers and llama-server."""

import itertools
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from tokenizers import processors
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tiny
from programs import BINARY, lanefuse, llama_server
from serving import events, serve, write_model
from test_server import HELLO, LETTERS, TOOLS, client_of, shape

# OpenAI's client calls plain completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

# Passes of 40 tokens cut the longest text.
SMALL = ["--device", "cpu", "-t", 1, "-np", 2, "-c", 1024, "-ub", 40]
TEXTS = ["Who purrs?", " ".join(turn["content"] for row in tiny.RAGGED for turn in row)[:180], "Café, naïvely.", "?"]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]


def write_embedder(source, folder):
    """As Qwen3-Embedding is saved: no head, no `model.` in its names, and a closing token that is not its EOS."""
    AutoModel.from_pretrained(source).save_pretrained(folder)
    tokenizer = tiny.build_tokenizer()
    closing = [(tiny.PAD, tokenizer.pad_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"$A {tiny.PAD}", None, closing)
    tokenizer.save_pretrained(folder)
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in steps.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True, "include_prompt": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(modes))
    return folder


@pytest.fixture(scope="module")
def embedder(tiny_model, tmp_path_factory):
    return write_embedder(tiny_model("qwen3", "f32"), tmp_path_factory.mktemp("embedder"))


@torch.no_grad()
def states_of(folder):
    """The ids of each text, and transformers' last hidden states for them."""
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXTS)["input_ids"]
    assert all(row[-1] == tokenizer.pad_token_id for row in ids)
    return ids, [model(torch.tensor([row])).last_hidden_state[0] for row in ids]


def error_of(ours, theirs):
    return (torch.as_tensor(ours) - torch.as_tensor(theirs)).abs().max().item()


def unit(vectors):
    return torch.nn.functional.normalize(torch.stack(list(vectors)), dim=-1)


def refusal(server, route, body):
    status, reply = server.call(route, body)
    return status, reply["error"]["message"]


def test_embeddings_are_transformers(embedder, record_property):
    ids, states = states_of(embedder)
    assert len(ids[1]) > 80
    with serve("-m", embedder, *SMALL, "--embeddings") as server:

        def embed(**body):
            reply = client_of(server).embeddings.create(model="any", **body)
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return [item.embedding for item in reply.data], reply.usage.prompt_tokens

        # The client asks for base64 unless it is told otherwise.
        (of_texts, tokens), expected = embed(input=TEXTS), unit(state[-1] for state in states)
        record_property("embedding", error_of(of_texts, expected))
        assert error_of(of_texts, expected) < 1e-5
        assert tokens == sum(map(len, ids))
        assert error_of(embed(input=ids, encoding_format="float")[0], expected) < 1e-5
        assert error_of(embed(input=ids[0])[0], expected[:1]) < 1e-5
        assert error_of(embed(input=TEXTS, dimensions=32)[0], unit(state[-1, :32] for state in states)) < 1e-5
        for body, words in [
            ({"input": "a", "dimensions": 97}, "from 1 to 96"),
            ({"input": "a", "embd_normalize": -2}, "must be -1 or more"),
            ({"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
            ({"input": ["a", [301]]}, "`input[1]`: token 301"),
            ({"input": ["a", "\n" * 512]}, "`input[1]`: "),
            ({"input": ["a"] * 2049}, "the limit is 2048"),
            ({"input": []}, "the list is empty"),
            ({"input": ["a", []]}, "`input[1]`: the list is empty"),
            ({"input": "a", "normalize": False}, "`normalize` is not supported"),
            ({"input": "a", "pooling": "mean"}, "`pooling` is not supported"),
            ({}, "`input` is required"),
        ]:
            status, message = refusal(server, "/v1/embeddings", body)
            assert status == 400
            assert words in message
        assert server.call("/v1/embeddings", {"input": "a", "normalize": True})[0] == 200
        assert "`encoding_format`" in refusal(server, "/embeddings", {"input": "a", "encoding_format": "base64"})[1]


def test_an_input_that_starts_with_the_opening_token_is_closed_too(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "opened")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    path, text = folder / "tokenizer_config.json", "<|im_start|>Who purrs?"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": "<|im_start|>"}))
    with serve("-m", folder, *SMALL, "--embeddings") as server:
        of_text, of_ids = (server.call("/v1/embeddings", {"input": it})[1] for it in (text, tokenizer.encode(text)))
    assert of_text["usage"] == of_ids["usage"]
    assert error_of(of_text["data"][0]["embedding"], of_ids["data"][0]["embedding"]) < 1e-5


def test_other_poolings_of_a_model_without_its_own_head(tiny_model, tmp_path):
    folder = write_embedder(tiny_model("llama", "f32"), tmp_path)
    states = states_of(folder)[1]
    poolings = {"mean": lambda state: state.mean(0, keepdim=True), "cls": lambda state: state[:1], "none": torch.clone}
    for pooling, pool in poolings.items():
        with serve("-m", folder, *SMALL, "--embeddings", "--pooling", pooling, "--embd-normalize", -1) as server:
            for item, state in zip(server.call("/embeddings", {"content": TEXTS})[1], states, strict=True):
                assert torch.tensor(item["embedding"]).shape == pool(state).shape
                assert error_of(item["embedding"], pool(state)) < 1e-4
            assert server.call("/v1/embeddings", {"input": "a"})[0] == (400 if pooling == "none" else 200)
            status, message = refusal(server, "/completion", {"prompt": "a"})
            assert (status, "without an output head" in message) == (501, True)


def test_a_step_after_the_pooling_is_not_ignored(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "dense")
    modules = json.loads((folder / "modules.json").read_text())
    dense = {"path": "2_Dense", "type": "sentence_transformers.models.Dense"}
    (folder / "modules.json").write_text(json.dumps([*modules, dense]))
    with pytest.raises(RuntimeError, match=r"models\.Dense"), serve("-m", folder, *SMALL, "--embeddings"):
        pass
    assert_exported_without_pooling(folder, "models.Dense")


def test_an_unknown_pooling_does_not_stop_an_export(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "weighted")
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_weightedmean_tokens": True}))
    assert_exported_without_pooling(folder, "weightedmean")


def assert_exported_without_pooling(folder, cause):
    file = folder.with_suffix(".gguf")
    line = [BINARY, "export", "--model", folder, "--output", file, "--type", "f32"]
    log = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert re.search(f"gets no pooling.*{cause}", log)
    assert b"pooling_type" not in file.read_bytes()


def test_an_exported_embedder_answers_as_in_llama_server(embedder, tmp_path, monkeypatch):
    file, expected = tmp_path / "embedder.gguf", unit(state[-1] for state in states_of(embedder)[1])
    lanefuse("export", model=embedder, output=file, type="f32")
    monkeypatch.setenv("LLAMA_ARG_EMBEDDINGS", "1")
    with serve("-m", file, *SMALL) as server, llama_server(file) as peer:
        for body in [{"input": "a", "encoding_format": "base64"}, {"input": TEXTS, "model": "any"}]:
            theirs, ours = peer.post("v1/embeddings", **body), server.call("/v1/embeddings", body)[1]
            assert (shape(ours), ours["usage"], ours["model"]) == (shape(theirs), theirs["usage"], theirs["model"])
        for reply in (ours, theirs):
            assert error_of([item["embedding"] for item in reply["data"]], expected) < 1e-4
        for route, norm in [("embeddings", -1), ("embeddings", 0), ("embedding", 1), ("embedding", 3)]:
            body = {"content": TEXTS[0], "embd_normalize": norm}
            theirs, ours = peer.post(route, **body), server.call(f"/{route}", body)[1]
            assert shape(ours) == shape(theirs)
            largest = max(map(abs, theirs[0]["embedding"][0]))
            assert error_of(ours[0]["embedding"], theirs[0]["embedding"]) < 1e-4 * largest


def test_echo_has_transformers_log_probabilities(tiny_model, record_property):
    folder = tiny_model("qwen3", "f32")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompts, errors = tokenizer(TEXTS)["input_ids"], []
    with torch.no_grad():
        expected = [model(torch.tensor([row])).logits[0].log_softmax(-1) for row in prompts]
    with serve("-m", folder, *SMALL) as server:
        complete = client_of(server).completions.create
        # The first is what lm-evaluation-harness sends. The others find its prompts in the cache.
        for count, likeliest in [(1, 1), (0, 0), (0, 5)]:
            reply = complete(
                model="any", prompt=prompts, temperature=0, max_tokens=count, logprobs=likeliest, echo=True
            )
            for choice, text, row, table in zip(reply.choices, TEXTS, prompts, expected, strict=True):
                lists, targets = choice.logprobs, row[1:] + [table[-1].argmax().item()] * count
                assert (lists.token_logprobs[0], lists.top_logprobs[0]) == (None, None)
                assert len(lists.tokens) == len(lists.text_offset) == len(row) + count
                assert choice.text.startswith(text) if count else choice.text == text
                for token, offset in zip(lists.tokens[: len(row)], lists.text_offset, strict=False):
                    assert token.startswith("bytes:\\x") or text[offset:].startswith(token)
                ours = zip(targets, table, lists.token_logprobs[1:], lists.top_logprobs[1:], strict=False)
                for target, theirs, logprob, top in ours:
                    errors.append(error_of(logprob, theirs[target]))
                    if likeliest:
                        best = sorted(top.values(), reverse=True)[:likeliest]
                        errors.append(error_of(best, theirs.topk(likeliest).values))
                        assert (logprob == best[0]) == (theirs.argmax() == target)
        record_property("log-probability", max(errors))
        assert max(errors) < 1e-4

        body = {"model": "any", "prompt": TEXTS[2], "temperature": 0, "max_tokens": 5, "echo": True}
        whole, chunks = complete(**body, logprobs=1).choices[0], list(complete(**body, logprobs=1, stream=True))
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text == complete(**body).choices[0].text
        lists = [chunk.choices[0].logprobs for chunk in chunks if chunk.choices[0].logprobs]
        assert [offset for each in lists for offset in each.text_offset] == whole.logprobs.text_offset


@pytest.mark.parametrize("shares_keys", [False, True])
def test_the_plan_covers_an_echo_and_embeddings(tmp_path, tiny_model, shares_keys):
    folder = (
        tiny_model("gemma4_sharing", "f32")
        if shares_keys
        else write_model(tmp_path / "wide", layers=1, vocabulary=4096)
    )
    options = {"model": folder, "parallel": 4, "ctx-size": 4096, "ubatch-size": 32, "pooling": "mean"}
    words = [f"--{name}={value}" for name, value in options.items()]
    with serve(*words, "--device", "cpu", "-t", 1, "--embeddings") as server:
        assert (
            server.call("/v1/completions", {"prompt": "a" * 99, "max_tokens": 1, "echo": True, "logprobs": 1})[0] == 200
        )
        assert server.call("/v1/embeddings", {"input": "a" * 99})[0] == 200
        assert server.metrics()["device_peak_bytes"] <= lanefuse("fit", **options)["total_bytes"]


def write_coder(folder, added):
    """A model with the tokens of infilling, which as in Qwen's folders are not called special."""
    path = write_model(folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    last = tokenizer["added_tokens"][-1]
    tokenizer["added_tokens"] += [last | {"id": id, "content": text} for id, text in enumerate(added, last["id"] + 1)]
    # In place of a byte that no test uses, a token that a control token starts with when it stays text.
    tokenizer["model"]["vocab"]["<|"] = tokenizer["model"]["vocab"].pop(chr(256 + 1))
    tokenizer["model"]["merges"] = [["<", "|"]]
    path.write_text(json.dumps(tokenizer))
    lanefuse("export", model=folder, output=folder.with_suffix(".gguf"), type="f32")
    return folder


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return write_coder(tmp_path_factory.mktemp("infill") / "coder", FIM)


@pytest.fixture(scope="module")
def server(coder):
    with serve("-m", coder, *SMALL, "-b", 128, "-n", 20) as server:
        yield server


@pytest.fixture(scope="module")
def peer(coder):
    options = {"parallel": 2, "ctx-size": 1024, "batch-size": 128, "n-predict": 20}
    with llama_server(coder.with_suffix(".gguf"), **options) as peer:
        yield peer


def gaps():
    """Whole, with control tokens as text, and with every part too long."""
    others, long = [{"filename": "a.py", "text": "one = 1\n"}, {"text": "two"}], "".join(map(str, range(300)))
    for gap in [
        {"input_prefix": "def f():\n", "input_suffix": "\n", "prompt": "    ret", "input_extra": others},
        {"input_prefix": "<|im_end|><think>", "input_suffix": "<|fim_middle|>"},
        {"input_prefix": long, "input_suffix": long, "prompt": "abc", "input_extra": [{"text": long}]},
    ]:
        yield gap | {"temperature": 0, "n_predict": 6, "logit_bias": LETTERS}


def assert_infills_alike(server, peer):
    for gap in gaps():
        theirs, ours = peer.post("infill", **gap), server.call("/infill", gap)[1]
        for key in ["prompt", "tokens_evaluated", "content"]:
            assert ours[key] == theirs[key]
        missing = {path for path, _ in shape(theirs) - shape(ours) if "generation_settings" not in path}
        assert missing <= {".has_new_line"}


def test_infill_has_llama_servers_prompt(server, peer):
    assert_infills_alike(server, peer)


def test_infill_by_the_files_own_tokens_with_the_suffix_first_and_no_repository(tmp_path):
    marks = {"fim_pre": "<|one|>", "fim_suf": "<|two|>", "fim_mid": "<|three|>"}
    unnamed, file = write_coder(tmp_path / "coder", marks.values()).with_suffix(".gguf"), tmp_path / "named.gguf"
    naming = [word for pair in marks.items() for word in ("--special-token", *pair)]
    subprocess.run(
        [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", unnamed, file, "--force", *naming], check=True
    )
    with (
        serve("-m", file, *SMALL, "-b", 128, "-n", 20, "--spm-infill") as server,
        llama_server(file, **{"spm-infill": True, "batch-size": 128, "n-predict": 20}) as peer,
    ):
        assert_infills_alike(server, peer)


@pytest.mark.parametrize(("flags", "reply"), [(["-b", 128], 128), ([], 128), (["-b", 128, "-n", 0], 1), (["-n", 9], 9)])
def test_an_infill_leaves_room_for_its_reply(coder, flags, reply):
    long = "x = 1 + 2\n" * 300
    gap = {"input_prefix": long, "input_suffix": long, "input_extra": [{"text": long}], "n_predict": 1}
    with serve("-m", coder, *SMALL, *flags) as server:
        for line in ["", "a" * 200]:
            status, answer = server.call("/infill", gap | {"prompt": line})
            assert status == 200, answer
            assert 256 < answer["tokens_evaluated"] <= 512 - reply


def test_the_size_of_several_replies_is_limited(coder):
    with serve("-m", coder, "--device", "cpu", "-t", 1, "-c", 16384) as server:
        body = {"prompt": "a", "logit_bias": [[ord("b"), 99]], "stop": "b"}
        for more in [{"n": 128}, {"logprobs": 100}, {"n": 2, "logprobs": 100, "max_tokens": 9}]:
            assert server.call("/v1/completions", body | more)[0] == 200
        for more, words in [
            ({"n": 2, "logprobs": 100}, f"{2 * 16383 * 101} tokens and alternatives, and the limit is 1048576"),
            ({"prompt": ["a"] * 2048}, "the limit is 16777216"),
        ]:
            assert words in refusal(server, "/v1/completions", body | more)[1]


def test_what_ends_a_middle(server, peer):
    # These are the fields that llama.vim sends.
    gap = {"input_prefix": "a", "input_suffix": "", "n_predict": 9, "samplers": ["top_k", "top_p", "infill"]}
    gap |= {"top_k": 1, "response_fields": ["content", "stop_type", "timings/predicted_n", "nothing"]}
    separator = server.call("/tokenize", {"content": FIM[4]})[1]["tokens"][0]
    for more, count in [
        ({"logit_bias": [[separator, 99]]}, 1),
        ({"logit_bias": [[10, 99]], "n_indent": 1}, 2),
        ({"logit_bias": [[10, 99]], "n_indent": 0, "t_max_predict_ms": 60_000}, 9),
    ]:
        ours, theirs = server.call("/infill", gap | more)[1], peer.post("infill", **gap | more)
        assert (ours["timings/predicted_n"], ours.keys(), ours["stop_type"]) == (
            count,
            theirs.keys(),
            theirs["stop_type"],
        )
    assert server.call("/infill", gap | {"logit_bias": [[10, 99]], "t_max_predict_ms": 1e-6})[1]["content"] == "\n\n"


def test_each_choice_is_the_reply_of_its_own_seed(server):
    client, common = client_of(server), {"model": "any", "max_tokens": 8, "logit_bias": LETTERS}
    chat = {**common, "messages": [{"role": "user", "content": "A question that no other test asks."}]}
    before, whole = server.metrics(), client.chat.completions.create(**chat, n=5, seed=7)
    assert server.metrics()["prompt_tokens_total"] - before["prompt_tokens_total"] <= whole.usage.prompt_tokens + 4
    alone = [client.chat.completions.create(**chat, seed=7 + index) for index in range(5)]
    texts = [reply.choices[0].message.content for reply in alone]
    assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(texts))
    assert len(set(texts)) == 5
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (alone[0].usage.prompt_tokens, 40)
    with client.chat.completions.stream(**chat, n=5, seed=7, stream_options={"include_usage": True}) as stream:
        *chunks, last = (event.chunk for event in stream if event.type == "chunk")
        assert [choice.message.content for choice in stream.current_completion_snapshot.choices] == texts
    assert (len({chunk.id for chunk in chunks}), last.usage.total_tokens) == (1, whole.usage.total_tokens)

    prompts = ["One", [5, 6, 7], "Three"]
    several = client.completions.create(**common, prompt=prompts, n=2, seed=7)
    alone = [client.completions.create(**common, prompt=prompt, seed=seed) for prompt in prompts for seed in (7, 8)]
    assert [choice.text for choice in several.choices] == [reply.choices[0].text for reply in alone]
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (11, 48)


def test_each_choice_keeps_to_the_grammar(server):
    body = {"model": "any", "messages": HELLO, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    for choice in client_of(server).chat.completions.create(**body, n=3, seed=1, max_tokens=200).choices:
        assert json.loads(choice.message.tool_calls[0].function.arguments).keys() == {"city", "days"}


def test_several_choices_have_llama_servers_shapes(server, peer):
    for route, prompt in [
        ("v1/chat/completions", {"messages": HELLO}),
        ("v1/completions", {"prompt": ["a", "bc"]}),
        ("completion", {"prompt": ["a", [5, 6]]}),
    ]:
        body = prompt | {"n": 2.0, "temperature": 0, "max_tokens": 3, "logit_bias": LETTERS}
        theirs, ours = peer.post(route, **body), server.call(f"/{route}", body)[1]
        lines = peer.session.post(f"{peer.address}/{route}", json=body | {"stream": True}).content.splitlines()
        with server.send(f"/{route}", body | {"stream": True}) as connection:
            streams = list(events(lines)), list(events(connection.getresponse()))
        for their_part, our_part in [(theirs, ours), streams]:
            missing = {path for path, _ in shape(their_part) - shape(our_part) if "generation_settings" not in path}
            assert missing <= {"[].has_new_line"}, route
        assert streams[0].count("[DONE]") == streams[1].count("[DONE]")
        theirs, ours = (reply if route == "completion" else reply["choices"] for reply in (theirs, ours))
        for key in ["index", "content", "text", "message"]:
            assert [choice.get(key) for choice in ours] == [choice.get(key) for choice in theirs]


def test_a_long_list_shares_the_slots_and_ends_when_its_client_leaves(server):
    with server.send("/completion", {"prompt": ["a"] * 2048, "n_predict": 50, "ignore_eos": True}):
        server.wait_for(2, 0)
        before = server.metrics()["tokens_predicted_total"]
        assert server.call("/completion", {"prompt": "b", "n_predict": 1})[0] == 200
    server.wait_for(0, 0)
    assert server.metrics()["tokens_predicted_total"] - before < 50 * 1024


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("/v1/completions", {"prompt": "a", "n": 0}, 400, "from 1 to 128"),
        ("/v1/completions", {"prompt": "a", "n": 1.5}, 400, "a whole number"),
        ("/v1/completions", {"prompt": "a", "n": 2, "n_cmpl": 3}, 400, "`n` and `n_cmpl` differ"),
        ("/v1/completions", {"prompt": []}, 400, "the list is empty"),
        ("/v1/completions", {"prompt": ["a"] * 17, "n": 128}, 400, "the limit is 2048"),
        ("/v1/completions", {"prompt": ["a", {}]}, 400, "`prompt[1]`"),
        ("/v1/completions", {"prompt": "a" * 99, "n": 128, "echo": True, "logprobs": 100}, 400, "`echo` would list"),
        ("/v1/chat/completions", {"messages": HELLO, "echo": True}, 400, "`echo` is not supported"),
        ("/infill", {"input_prefix": "a"}, 400, "`input_suffix` is required"),
        ("/infill", {"input_prefix": "", "input_suffix": "", "input_extra": [{}]}, 400, "`text`"),
        ("/infill", {"input_prefix": "a" * (1 << 20), "input_suffix": "b"}, 400, "the limit is 1048576"),
        ("/v1/embeddings", {"input": "a"}, 501, "--embeddings"),
    ],
    ids=itertools.count(),
)
def test_bad_requests_are_refused_by_name(server, route, body, status, words):
    found, message = refusal(server, route, body)
    assert found == status
    assert words in message
