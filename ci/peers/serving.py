"""Starts `lanefuse serve` on loopback, and writes a tiny model for it with nothing but the standard library."""

import array
import contextlib
import http.client
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("LANEFUSE") or ROOT / "target/release/lanefuse").resolve()

# A byte's id is its value, and these follow.
ADDED = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
IDS = {text: 256 + index for index, text in enumerate(ADDED)}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if ponder else '' }}{% endif %}"
)


def write_tokenizer(folder: Path) -> None:
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    switches = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    symbols = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    tokenizer = {
        "added_tokens": [{"id": IDS[text], "content": text, "special": "|" in text, **switches} for text in ADDED],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": symbols, "merges": []},
    }
    settings = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    for name, value in {"tokenizer": tokenizer, "tokenizer_config": settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def write_weights(path: Path, shapes: dict[str, list[int]], seed: str = "") -> None:
    """Vectors are ones, and a matrix is random numbers that depend only on its name and `seed`."""
    header, data = {}, array.array("f")
    for name, shape in shapes.items():
        draws, start = random.Random(seed + name), 4 * len(data)
        data.extend([1.0] * shape[0] if len(shape) == 1 else (draws.gauss(0, 0.2) for _ in range(shape[0] * shape[1])))
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, 4 * len(data)]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data.tobytes())


def write_model(folder: Path, layers: int = 2, vocabulary: int = 288) -> Path:
    """A random Llama. Models of several sizes start with the same weights, so one can be another's draft."""
    folder.mkdir(parents=True)
    hidden, inner = 64, 128
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": vocabulary,
        "max_position_embeddings": 16384,
        "eos_token_id": IDS["<|im_end|>"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)

    in_layer = {f"self_attn.{part}_proj": [hidden, hidden] for part in "qkvo"}
    in_layer |= {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner]}
    in_layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    shapes |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in in_layer.items()}
    write_weights(folder / "model.safetensors", shapes)
    return folder


def write_adapter(folder: Path, rank: int) -> Path:
    """A random peft adapter for such a Llama of two layers."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    modules = [f"base_model.model.model.layers.{layer}.self_attn.v_proj" for layer in range(2)]
    parts = {"lora_A": [rank, 64], "lora_B": [64, rank]}
    shapes = {f"{module}.{part}": shape for module in modules for part, shape in parts.items()}
    write_weights(folder / "adapter_model.safetensors", shapes, folder.name)
    return folder


@dataclass
class Server:
    port: int
    pid: int
    log: Path
    key: str = ""

    @contextlib.contextmanager
    def send(self, route: str, body: object = None) -> Iterator[http.client.HTTPConnection]:
        """A connection that has sent its request: a POST if there is a body, which is JSON unless it is bytes."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request("GET" if body is None else "POST", route, data, {"Authorization": f"Bearer {self.key}"})
            yield connection

    def call(self, route: str, body: object = None) -> tuple[int, Any]:
        """The status, and the JSON or the text."""
        with self.send(route, body) as connection:
            response = connection.getresponse()
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    def metrics(self) -> dict[str, float]:
        lines = re.findall(r"^llamacpp:(\w+) (\S+)$", self.call("/metrics")[1], re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def wait_for(self, processing: int, deferred: int) -> None:
        deadline = time.monotonic() + 30
        while True:
            metrics = self.metrics()
            if (metrics["requests_processing"], metrics["requests_deferred"]) == (processing, deferred):
                return
            if time.monotonic() > deadline:
                raise RuntimeError(f"waited for {processing} requests in slots and {deferred} queued: {metrics}")
            time.sleep(0.01)


def events(response: Iterable[bytes]) -> Iterator[Any]:
    """The JSON of each event of a stream, and `[DONE]` as text."""
    for line in response:
        if line.startswith(b"data: "):
            data = line.removeprefix(b"data: ").strip()
            yield "[DONE]" if data == b"[DONE]" else json.loads(data)


@contextlib.contextmanager
def serve(*words: object, key: str = "", cwd: Path | None = None, binary: Path = BINARY) -> Iterator[Server]:
    """A server on a free port of 127.0.0.1."""
    line = [str(binary), "serve", *map(str, words), "--host", "127.0.0.1", "--port", "0"]
    line += ["--api-key", key] if key else []
    with (
        tempfile.NamedTemporaryFile() as output,
        subprocess.Popen(line, stdout=output, stderr=output, cwd=cwd) as process,
    ):
        try:
            log, deadline = Path(output.name), time.monotonic() + 600
            while not (found := re.search(r"listening on http://127\.0\.0\.1:(\d+) ", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield Server(int(found[1]), process.pid, log, key)
        finally:
            process.kill()
