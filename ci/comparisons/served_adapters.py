"""Eight clients of one server on four adapters, beside a server without adapters, and beside peft."""

import json
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import save_file

from . import Part, Programs, Row, gpu

sys.path.insert(0, str(Path(__file__).parents[1] / "peers"))
from serving import Server, serve, write_tokenizer

CLIENTS, ADAPTERS, RANK = 8, 4, 16
SHORT_PROMPT, LONG_PROMPT, GENERATED = 32, 512, 256
# peft takes about as long for each token, and too long for a whole reply.
PEER_GENERATED = 16


def write_adapter(folder: Path, config: Any) -> Path:
    """A peft adapter with random weights, on all seven projections."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    outputs = {"q": hidden, "k": keys, "v": keys, "o": hidden}
    sizes = {f"self_attn.{name}_proj": (hidden, width) for name, width in outputs.items()}
    sizes |= {"mlp.gate_proj": (hidden, inner), "mlp.up_proj": (hidden, inner), "mlp.down_proj": (inner, hidden)}
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{matrix}.weight": 0.01 * torch.randn(shape)
        for layer in range(config["num_hidden_layers"])
        for module, (inputs, width) in sizes.items()
        for matrix, shape in [("A", (RANK, inputs)), ("B", (width, RANK))]
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    options = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(options))
    return folder


def seconds(server: Server, models: Sequence[str], prompt: int, generated: int) -> float:
    """Until a client for each of `models` has its reply: the median of three rounds, after one to warm up."""

    def ask(model: str) -> None:
        body = {"prompt": torch.randint(256, (prompt,)).tolist(), "n_predict": generated, "model": model}
        status, reply = server.call("/completion", body | {"ignore_eos": True, "cache_prompt": False, "temperature": 0})
        if status != 200 or reply["timings"]["predicted_n"] != generated:
            raise SystemExit(f"the server answered with {status}: {reply}")

    samples = []
    with ThreadPoolExecutor(len(models)) as clients:
        for _ in range(4):
            start = time.perf_counter()
            list(clients.map(ask, models))
            samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def rates(server: Server, models: Sequence[str]) -> list[float]:
    """Tokens a second: of all clients' replies, of their long prompts, and of one client's reply."""
    return [
        len(models) * GENERATED / seconds(server, models, SHORT_PROMPT, GENERATED),
        len(models) * LONG_PROMPT / seconds(server, models, LONG_PROMPT, 1),
        GENERATED / seconds(server, models[:1], SHORT_PROMPT, GENERATED),
    ]


def peer_rate(config: Any, adapters: Sequence[Path], models: list[str]) -> float:
    """Tokens a second of peft in bf16, for one batch whose rows each have the adapter that `models` names."""
    model = peft.PeftModel.from_pretrained(
        gpu.peer_model(config), adapters[0], adapters[0].name, autocast_adapter_dtype=False
    )
    for folder in adapters[1:]:
        model.load_adapter(folder, folder.name, autocast_adapter_dtype=False)
    prompts = torch.randint(256, (len(models), SHORT_PROMPT), device="cuda")
    lengths = {"min_new_tokens": PEER_GENERATED, "max_new_tokens": PEER_GENERATED}
    taken = gpu.seconds(lambda: model.generate(prompts, adapter_names=models, do_sample=False, **lengths), 1)
    return len(models) * PEER_GENERATED / taken


def served_adapters(programs: Programs, config: Any = gpu.QWEN2_7B) -> Iterator[Row]:
    with gpu.folder_with(config) as folder:
        write_tokenizer(folder)
        file = folder / "model.gguf"
        programs.run(programs.binary, "export", "-m", folder, "-o", file, "--type", "q4_k_m", "--random-weights")
        adapters = [write_adapter(folder / f"adapter{index}", config) for index in range(ADAPTERS)]
        models = [adapters[client % ADAPTERS].name for client in range(CLIENTS)]
        line = ["--model", file, "--device", programs.device, "--parallel", CLIENTS, "--ctx-size", 1024 * CLIENTS]
        # Copies to the host would cost both servers alike, and so flatter the ratio.
        line += ["--cache-ram", 0]
        with serve(*line, binary=programs.binary) as server:
            without = rates(server, models)
        with serve(*line, "--lora", ",".join(map(str, adapters)), binary=programs.binary) as server:
            adapted = rates(server, models)
        theirs = peer_rate(config, adapters, models)
    works = [
        (f"{CLIENTS} clients on {ADAPTERS} adapters of rank {RANK}, 7B in q4_k_m", 0.7),
        (f"Their prompts of {LONG_PROMPT} tokens", None),
        ("One client on one of them", None),
    ]
    for (work, target), ours, plain in zip(works, adapted, without, strict=True):
        yield Row(work, f"{ours:,.0f} tokens/s", f"No adapters: {plain:,.0f}", ours / plain, target)
    yield Row(works[0][0], f"{adapted[0]:,.0f} tokens/s", f"peft, in bf16: {theirs:,.0f}", adapted[0] / theirs)


PARTS: list[Part] = [served_adapters]
