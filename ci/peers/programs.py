"""Runs the lanefuse binary and llama.cpp's server."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
import unittest
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import requests

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("LANEFUSE") or ROOT / "target/release/lanefuse").resolve()


def flags(options: Mapping[str, object]) -> list[str]:
    """`{"top_k": 1, "chat": True}` as `--top-k=1 --chat`."""
    named = {"--" + name.replace("_", "-"): value for name, value in options.items()}
    return [name if value is True else f"{name}={value}" for name, value in named.items()]


def lanefuse(command: str, prefix: Sequence[str] = (), **options: object) -> Any:
    """The JSON that a command prints. It runs on the CPU unless `device` says otherwise."""
    line = [*prefix, str(BINARY), command, *flags({"json": True, "device": "cpu", **options})]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{shlex.join(line)} exited with {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def greedy(model: Path | str, prompt: str, count: int, **options: Any) -> Any:
    return lanefuse("generate", model=model, prompt=prompt, n_predict=count, temp=0, dtype="f32", **options)


def llama_program(name: str) -> Path:
    """One of llama.cpp's, installed beside this Python. A test that lacks it is skipped, except in CI."""
    path = Path(sys.executable).with_name(f"llama-{name}")
    if not path.exists():
        error = FileNotFoundError if os.environ.get("CI") == "true" else unittest.SkipTest
        raise error("llama.cpp is not installed; ci/setup-peers needs micromamba for it")
    return path


class LlamaServer:
    def __init__(self, port: int) -> None:
        self.address = f"http://127.0.0.1:{port}"
        self.session = requests.Session()
        self.session.trust_env = False

    def is_ready(self) -> bool:
        with contextlib.suppress(requests.ConnectionError):
            return self.session.get(f"{self.address}/health", timeout=10).ok
        return False

    def post(self, route: str, **body: object) -> Any:
        response = self.session.post(f"{self.address}/{route}", data=json.dumps(body), timeout=120)
        if not response.ok:
            raise RuntimeError(f"llama-server answered /{route} with {response.status_code}: {response.text}")
        return response.json()

    def chat_prompt(self, question: str) -> Any:
        """The token ids of a question, by the file's own template and tokenizer."""
        text = self.post("apply-template", messages=[{"role": "user", "content": question}])["prompt"]
        return self.post("tokenize", content=text, add_special=True)["tokens"]

    def greedy(self, prompt: Sequence[int], count: int, **options: object) -> Any:
        return self.post("completion", prompt=prompt, n_predict=count, temperature=0, return_tokens=True, **options)


@contextlib.contextmanager
def llama_server(model: Path, **more: object) -> Iterator[LlamaServer]:
    """The llama-server that is installed beside this Python, serving `model` with `more` options."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {
        "model": model,
        "port": port,
        "ctx-size": 512,
        "parallel": 1,
        # Its threads spin for each other, which is slow while another test has a core.
        "threads": 1,
        "cache-type-k": "f32",
        "cache-type-v": "f32",
        **more,
    }
    line = [str(llama_program("server")), "--host", "127.0.0.1", "--flash-attn", "off"]
    line += [str(word) for name, value in options.items() for word in (f"--{name}", value) if word is not True]
    log, server = model.with_suffix(".log"), LlamaServer(port)
    with log.open("w") as output, subprocess.Popen(line, stdout=output, stderr=output) as process:
        try:
            deadline = time.monotonic() + 120
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"llama-server did not load {model}:\n{log.read_text(errors='replace')}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()
