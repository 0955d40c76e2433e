"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import threading
import urllib.parse

import datasets
import pytest
from huggingface_hub import DatasetCard, try_to_load_from_cache

import tiny
from programs import BINARY, greedy, lanefuse
from serving import write_model
from test_gguf import llama_tool

COMMIT, TOKEN = "c0" * 20, "hf_test"


class Handler(http.server.BaseHTTPRequestHandler):
    """Like the hub, it sends weights from another host: itself, by the name `localhost`."""

    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append((self.command, path, self.headers))
        owner, name, action, *rest = re.sub("^(/api/models|/api/datasets|/datasets)", "", path).split("/")[1:]
        repositories = hub.datasets if re.match("(/api)?/datasets/", path) else hub.repositories
        files, file = repositories.get(f"{owner}/{name}"), "/".join(rest[1:])
        fault = hub.faults[path].pop() if self.command == "GET" and hub.faults.get(path) else None
        if isinstance(fault, int):
            self.answer(fault, {"Retry-After": 0})
        elif fault:
            self.answer(200, {"Content-Length": None}, fault(files[file]))
        elif files is None:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif action == "revision":
            siblings = [{"rfilename": file, "size": len(data)} for file, data in files.items()]
            card = {"cardData": DatasetCard(files["README.md"].decode()).data.to_dict()} if "README.md" in files else {}
            self.answer(200, {}, json.dumps({"sha": COMMIT, "siblings": siblings, **card}).encode())
        elif action == "resolve" and name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        elif file not in files:
            self.answer(404, {"X-Error-Code": "EntryNotFound"})
        elif action == "resolve" and not file.endswith(".json"):
            location = f"http://localhost:{hub.server_port}{self.path.replace('resolve', 'store')}"
            linked = {
                "X-Linked-ETag": f'"{hashlib.sha256(files[file]).hexdigest()}"',
                "X-Linked-Size": len(files[file]),
            }
            self.answer(302, {"Location": location, **linked})
        else:
            self.send_file(files[file])

    do_HEAD = do_GET

    def send_file(self, data):
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")) or not self.server.ranges:
            # The host of large files has tags of its own.
            tag = "e" * 64 if "/store/" in self.path else hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
            return self.answer(200, {"ETag": f'"{tag}"'}, data, self.server.cut)
        start, end = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= end:
            return self.answer(416, {})
        span = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
        return self.answer(206, span, data[start:end], max(self.server.cut - start, 0))

    def answer(self, status, headers, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body[:cut])
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A model as a folder, as one GGUF file, and as two parts in another type."""
    root = tmp_path_factory.mktemp("hub")
    write_model(root / "model")
    for kind in ["q8_0", "f32"]:
        lanefuse("export", model=root / "model", output=root / f"{kind}.gguf", type=kind)
    llama_tool("gguf-split", "--split-max-tensors", 12, root / "f32.gguf", root / "part")
    return root


@pytest.fixture
def hub(local, tmp_path, monkeypatch):
    folder = {file.name: file.read_bytes() for file in (local / "model").iterdir()}
    one = (local / "q8_0.gguf").read_bytes()
    parts = {f"F32/m #1-F32{part.name.removeprefix('part')}": part.read_bytes() for part in local.glob("part-*")}
    others = dict.fromkeys(["mmproj-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"], b"wrong")
    ggufs = {**others, "m-Q4_K_M.gguf": one, **parts}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.sent, server.ranges, server.cut = [], 0, True, 1 << 40
        # By path, the answers to give first: a status, or what changes the file's bytes.
        server.faults, server.datasets = {}, {}
        server.repositories = {
            "a/one": {"m-Q5_K_M.gguf": one, "dspark-m-Q5_K_M.gguf": b"wrong"},
            "a/several": {"m-Q5_K_M.gguf": one, "m-Q6_K.gguf": one},
            "a/both": ggufs | folder,
            "a/gguf": ggufs,
            "a/configured": {**ggufs, "config.json": folder["config.json"]},
            "a/gated": ggufs,
            "a/other": {**parts, "m-Q8_0.gguf": one},
            "a/folder": folder,
            "a/escaping": dict.fromkeys(["../../../../m-Q8_0.gguf", "..\\m-Q8_0.gguf", f"{tmp_path}/m-Q8_0.gguf"], one),
        }
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home with spaces"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def tokens(model):
    return greedy(model, "Hello", 4)["tokens"]


def downloaded(tmp_path):
    return sorted(file.name for file in tmp_path.glob("*/hub/*/snapshots/*/**/*") if file.is_file())


@pytest.mark.parametrize(
    ("model", "same_as", "files"),
    [
        ("a/both", "model", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]),
        ("a/both:q4_k_m", "q8_0.gguf", ["m-Q4_K_M.gguf"]),
        ("a/gguf", "q8_0.gguf", ["m-Q4_K_M.gguf"]),
        ("a/one:Q5_K_M", "q8_0.gguf", ["m-Q5_K_M.gguf"]),
        ("a/configured", "q8_0.gguf", ["config.json", "m-Q4_K_M.gguf"]),
        ("a/gguf:F32", "f32.gguf", ["m #1-F32-00001-of-00002.gguf", "m #1-F32-00002-of-00002.gguf"]),
    ],
)
def test_an_id_fetches_one_model_and_then_needs_no_network(model, same_as, files, hub, local, tmp_path, monkeypatch):
    expected = tokens(local / same_as)
    assert (tokens(model), downloaded(tmp_path)) == (expected, files)
    hub.requests.clear()
    assert tokens(model) == expected
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (tokens(model), hub.requests) == (expected, [])


@pytest.mark.parametrize(("model", "file"), [("a/other", "m-Q8_0.gguf"), ("a/one", "m-Q5_K_M.gguf")])
def test_without_the_default_type_an_id_takes_q8_0_or_the_only_file(model, file, hub, local, tmp_path, monkeypatch):
    assert (tokens(model), downloaded(tmp_path)) == (tokens(local / "q8_0.gguf"), [file])
    hub.requests.clear()
    assert (tokens(model), hub.requests) == (tokens(local / "q8_0.gguf"), [])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert tokens(model) == tokens(local / "q8_0.gguf")


def half(data):
    return data[: len(data) // 2]


def scrambled(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors"])
@pytest.mark.parametrize("faults", [[half], [scrambled], [404], [429, 503]])
def test_a_passing_fault_is_tried_again_and_nothing_bad_is_cached(faults, file, hub, local, tmp_path):
    hub.faults[f"/a/folder/resolve/{COMMIT}/{file}"] = list(faults)
    tokens("a/folder")
    assert next(tmp_path.rglob(file)).read_bytes() == (local / "model" / file).read_bytes()


@pytest.mark.parametrize(("fault", "message"), [(scrambled, "hash"), (404, "status 404"), (503, "status 503")])
def test_a_lasting_fault_is_an_error_that_the_next_run_does_not_inherit(fault, message, hub):
    hub.faults[f"/a/folder/resolve/{COMMIT}/tokenizer_config.json"] = [fault] * 9
    with pytest.raises(RuntimeError, match=message):
        tokens("a/folder")
    hub.faults.clear()
    tokens("a/folder")


def test_a_cached_model_runs_without_the_hub_though_it_is_not_known_which_files_it_lacks(hub, tmp_path):
    expected = tokens("a/folder")
    shutil.rmtree(next(tmp_path.rglob(".no_exist")))
    hub.shutdown()
    hub.server_close()
    assert tokens("a/folder") == expected


def test_an_exported_file_names_the_hubs_model_and_counts_an_adapter_only_if_one_was_merged(hub, tmp_path):
    tuned, data = tmp_path / "tuned", tiny.write_rows(tmp_path / "rows.jsonl", tiny.SHORT)
    lanefuse("train", model="a/folder", data=data, output_dir=tuned, max_steps=1, lora_r=2)
    for model, is_merged in [("a/folder", False), (tuned, True)]:
        file = tmp_path / f"folder-{is_merged}.gguf"
        lanefuse("export", model=model, output=file)
        assert (b"huggingface.co/a/folder" in file.read_bytes()) != is_merged
        command = [BINARY, "generate", "-m", file, "--adapter", tuned, "--prompt", "a", "-n", "1", "--device", "cpu"]
        assert (b"counts twice" in subprocess.run(command, check=True, capture_output=True).stderr) == is_merged


def test_an_architecture_that_is_not_supported_is_refused_from_its_header(hub, local, tmp_path):
    data = (local / "q8_0.gguf").read_bytes().replace(b"llama", b"mamba") + bytes(8 << 20)
    hub.repositories["a/gguf"]["m-Q4_K_M.gguf"] = data
    with pytest.raises(RuntimeError, match=r'm-Q4_K_M\.gguf: the architecture "mamba" is not supported'):
        tokens("a/gguf:Q4_K_M")
    assert (hub.sent < 2 << 20, list(tmp_path.rglob("*.gguf*"))) == (True, [])


def test_the_python_client_finds_what_was_downloaded(hub, local, tmp_path):
    model = ["-hf", "a/gguf", "-hff", "m-Q4_K_M.gguf"]
    subprocess.run([BINARY, "generate", *model, "--prompt", "a", "-n", "1", "--device", "cpu"], check=True)
    path = try_to_load_from_cache("a/gguf", "m-Q4_K_M.gguf", tmp_path / "home with spaces/hub")
    assert (tmp_path / path).read_bytes() == (local / "q8_0.gguf").read_bytes()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(ranges, hub, local, tmp_path):
    hub.cut, whole = 100_000, (local / "q8_0.gguf").read_bytes()
    with pytest.raises(RuntimeError, match=r"cannot download m-Q4_K_M\.gguf.*run again"):
        tokens("a/gguf:Q4_K_M")
    assert downloaded(tmp_path) == []
    hub.cut, hub.ranges, hub.sent = len(whole), ranges, 0
    tokens("a/gguf:Q4_K_M")
    assert next(tmp_path.rglob("m-Q4_K_M.gguf")).read_bytes() == whole
    assert (hub.sent < len(whole) - 99_000) == ranges


@pytest.mark.parametrize("ranges", [True, False])
def test_fit_fetches_only_the_headers(ranges, hub, local, tmp_path, monkeypatch):
    folder, file = shutil.copytree(local / "model", tmp_path / "model"), tmp_path / "long.gguf"
    (folder / "chat_template.jinja").write_text("a" * (3 << 19))
    lanefuse("export", model=folder, output=file, type="q8_0")
    hub.repositories["a/gguf"]["m-Q4_K_M.gguf"], hub.ranges = file.read_bytes() + bytes(1 << 20), ranges

    def planned(model):
        return lanefuse("fit", model=model, ctx_size=64)["total_bytes"]

    assert planned("a/gguf") == planned(file)
    assert next(tmp_path.rglob("m-Q4_K_M.gguf")).stat().st_size == 2 << 20
    assert not ranges or hub.sent < (2 << 20) + 1000
    assert (planned("a/gguf:F32"), downloaded(tmp_path)) == (planned(local / "f32.gguf"), [])
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert planned("a/gguf") == planned(file)
    # A header is never taken for the model.
    with pytest.raises(RuntimeError, match="HF_HUB_OFFLINE"):
        tokens("a/gguf")


def test_fit_names_the_largest_file_of_the_repository_that_fits(hub, tmp_path):
    options = {"ctx_size": 64, "parallel": 1}
    small = lanefuse("fit", model="a/other:Q8_0", **options)["total_bytes"]
    answer = lanefuse("fit", model="a/other:F32", memory=small, **options)
    assert not answer["fits"]
    assert answer["remedies"][-1] == {"change": "--model a/other:Q8_0", "total_bytes": small}
    assert downloaded(tmp_path) == []


def test_the_token_opens_a_gated_model_and_stays_with_the_hub(hub, monkeypatch):
    with pytest.raises(RuntimeError, match=r"is gated.*HF_TOKEN"):
        tokens("a/gated:Q4_K_M")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.requests.clear()
    tokens("a/gated:Q4_K_M")
    seen = {(headers["Host"].split(":")[0], headers["Authorization"]) for _, _, headers in hub.requests}
    assert seen == {("127.0.0.1", f"Bearer {TOKEN}"), ("localhost", None)}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("a/mispelt", "no such model. Check the spelling"),
        ("a/mispelt:Q8_0", "no such model. Check the spelling"),
        ("a/gguf:Q4_K", r'no GGUF file of "Q4_K".*from: UD-Q4_K_XL \(5 B\), Q4_K_M \(.* KiB\), F32'),
        ("a/several", r'no GGUF file of "Q4_K_M". Choose, as in a/several:Q5_K_M'),
        ("a/folder:Q8_0", 'no GGUF file; leave out ":Q8_0"'),
        ("a/escaping:Q8_0", "no GGUF file"),
        ("C:/models/Q8_0", "no such folder, and a hub id has the form"),
        ("C:\\models\\m.gguf", "no such file"),
    ],
)
def test_what_cannot_be_had_gets_a_plain_message(model, message, hub, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        tokens(model)
    assert list(tmp_path.rglob("*.gguf*")) == []


def test_offline_only_the_cache_is_offered(hub, monkeypatch):
    tokens("a/gguf:Q4_K_M")
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for model, message in [("a/gguf:F32", "the cache.*has no GGUF file.*from: Q4_K_M"), ("a/both", "HF_HUB_OFFLINE")]:
        with pytest.raises(RuntimeError, match=message):
            tokens(model)
    assert hub.requests == []


CARD = b"""---
configs:
- config_name: main
  default: true
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: [main/held.csv]
- config_name: extra
  data_files: extra/*.jsonl
---
"""


def table(prompt):
    return f"Q,completion\n{prompt},Yes\n".encode()


@pytest.fixture
def sets(hub, tmp_path):
    datasets.Dataset.from_dict({"Q": ["A", "B"], "completion": ["Yes"] * 2}).to_parquet(tmp_path / "part")
    parts = {"main/train-0.parquet": (tmp_path / "part").read_bytes(), "main/train-1.csv": table("C")}
    others = {"main/held.csv": table("D"), "extra/rows.jsonl": b'{"Q": "E", "completion": "Yes"}'}
    hub.datasets = {
        "a/declared": {"README.md": CARD, **parts, **others},
        "a/named": {"train.csv": table("A"), "dev.csv": table("B"), "test.csv": table("C"), "LICENSE.txt": b"Free"},
        "a/gated": {"rows.csv": table("A")},
        "a/packed": {"README.md": CARD, "main/train-0.json.gz": b"\x1f\x8b"},
        "a/escaping": {"a\\b.csv": table("A")},
    }
    return hub


def prompts(local, data):
    rows = lanefuse("train", model=local / "model", data=data, columns="prompt=Q", dry_run=True)["rows"]
    return "".join(re.search(r"user\\n\n(.)", row)[1] for row in rows)


@pytest.mark.parametrize(
    ("data", "expected", "files"),
    [
        ("a/declared", "ABC", ["train-0.parquet", "train-1.csv"]),
        ("a/declared:test", "D", ["held.csv"]),
        ("a/declared:extra/train", "E", ["rows.jsonl"]),
        ("a/named", "A", ["train.csv"]),
        ("a/named:validation", "B", ["dev.csv"]),
    ],
)
def test_a_datasets_id_fetches_one_split_and_then_needs_no_network(data, expected, files, sets, local, tmp_path):
    assert (prompts(local, data), downloaded(tmp_path)) == (expected, files)
    sets.requests.clear()
    assert (prompts(local, data), sets.requests) == (expected, [])


def test_eval_takes_the_test_split_into_the_usual_cache(sets, local, tmp_path):
    lanefuse("eval", model=local / "model", data="a/named", columns="prompt=Q")
    assert downloaded(tmp_path) == ["test.csv"]
    assert try_to_load_from_cache("a/named", "test.csv", tmp_path / "home with spaces/hub", repo_type="dataset")


def test_half_a_split_is_never_taken_for_the_whole(sets, local, monkeypatch):
    sets.faults[f"/datasets/a/declared/resolve/{COMMIT}/main/train-1.csv"] = [418]
    with pytest.raises(RuntimeError, match=r"cannot download main/train-1\.csv"):
        prompts(local, "a/declared")
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(RuntimeError, match=r"train-1\.csv is not in the cache"):
            prompts(local, "a/declared")
    assert prompts(local, "a/declared") == "ABC"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a/declared:validation", "one of :test, :train"),
        ("a/declared:other/train", "one of main, extra"),
        ("a/absent", "no such file or folder, and the hub shows no such dataset"),
        ("a/absent.csv", "cannot read a/absent.csv"),
        ("a/gated", "the dataset is gated"),
        ("a/packed", "is none of CSV"),
        ("a/escaping", "cannot be kept in the cache"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_before_any_download(data, message, sets, local, tmp_path):
    with pytest.raises(RuntimeError, match=message):
        prompts(local, data)
    assert downloaded(tmp_path) == []
