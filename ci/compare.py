#!/usr/bin/env python3
"""Times lanefuse beside PyTorch, transformers and peft on one GPU, and prints the ratios as a Markdown table.

    ci/compare.py [--binary PATH] [--device cuda] [matmul] [attention] [optimizer] [training] [memory]

It needs a PyTorch for the GPU. Weights are random, of real shapes, in bf16. `memory` needs a card with 80 GB.
"""

import argparse
import functools
import gc
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

# Qwen3's hidden size, layers, query heads, feed-forward size, and whether the head is tied.
SHAPES = {"0.6B": (1024, 28, 16, 3072, True), "4B": (2560, 36, 32, 9728, True), "32B": (5120, 64, 64, 25600, False)}
VOCABULARY = 151_936
ACCUMULATION = 6
WINDOW = f"--per-device-train-batch-size 1 --gradient-accumulation-steps {ACCUMULATION} --weight-decay 0.01"
LORA = "--lora-r 32 --lora-alpha 64 --lora-dropout 0.01"
FUSED = "--optim adafactor --fused-backward --max-length 1024 --per-device-train-batch-size 1"

Row = tuple[str, str, str, str]


def config_of(shape: str) -> dict[str, Any]:
    hidden, layers, heads, feed_forward, tied = SHAPES[shape]
    return {
        "model_type": "qwen3",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": feed_forward,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 40_960,
    }


@dataclass
class Lanefuse:
    binary: Path
    device: str

    def bench(self, arguments: str) -> Any:
        gc.collect()
        torch.cuda.empty_cache()
        line = [str(self.binary), "bench", *arguments.split(), "--device", self.device, "--json"]
        done = subprocess.run(line, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        return json.loads(done.stdout)

    def train(self, shape: str, arguments: str) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config_of(shape)))
            return self.bench(f"train --model {folder} {arguments}")


def seconds(work: Callable[[], object], calls: int = 10) -> float:
    """The median of five samples of `calls` calls each, after one to warm up."""
    samples = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / calls)
    return statistics.median(samples[1:])


def random(*shape: int) -> Any:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def by_flops(work: str, ours: Any, peer: str, peer_seconds: float) -> Row:
    rate, peer_rate = ours["flops_per_second"] / 1e12, ours["flops"] / peer_seconds / 1e12
    return work, f"{rate:.0f} TFLOP/s", f"{peer}: {peer_rate:.0f}", f"{rate / peer_rate:.2f}"


def matmul(lanefuse: Lanefuse) -> Iterator[Row]:
    for m, n, k in [(4096, 4096, 4096), (1024, 9728, 2560)]:
        peer = seconds(functools.partial(torch.matmul, random(m, k), random(n, k).T), 30)
        yield by_flops(f"Matmul {m} x {n} x {k}", lanefuse.bench(f"matmul --m {m} --n {n} --k {k}"), "PyTorch", peer)
    yield (
        "Matmul 4096 cubed, tile path",
        f"{lanefuse.bench('matmul --path tile')['flops_per_second'] / 1e12:.0f} TFLOP/s",
        "",
        "",
    )


def peer_attention(size: int, backend: SDPBackend, backward: bool) -> float:
    inputs = [random(4, 4096, 16, size).transpose(1, 2).requires_grad_() for _ in range(3)]
    with sdpa_kernel(backend):
        forward = functools.partial(torch.nn.functional.scaled_dot_product_attention, *inputs, is_causal=True)
        if not backward:
            return seconds(forward)
        out = forward()
        return seconds(functools.partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True), 3)


def attention(lanefuse: Lanefuse) -> Iterator[Row]:
    problem = "attention --batch 4 --heads 16 --queries 4096 --causal --head-dim"
    peers = [(size, "FlashAttention-2", SDPBackend.FLASH_ATTENTION) for size in (64, 128, 256)]
    peers += [(512, "memory-efficient", SDPBackend.EFFICIENT_ATTENTION)]
    peers += [(128, "cuDNN", SDPBackend.CUDNN_ATTENTION)] if torch.version.cuda else []
    for direction in ("forward", "backward"):
        for size, name, backend in peers:
            ours = lanefuse.bench(f"{problem} {size} {'--backward' * (direction == 'backward')}")
            yield by_flops(
                f"Attention {direction}, head {size}",
                ours,
                name,
                peer_attention(size, backend, direction == "backward"),
            )
    tile = lanefuse.bench(f"{problem} 128 --path tile")
    yield "Attention forward, head 128, tile path", f"{tile['flops_per_second'] / 1e12:.0f} TFLOP/s", "", ""


def peer_model(shape: str) -> Any:
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**config_of(shape))
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def optimizer(lanefuse: Lanefuse) -> Iterator[Row]:
    weights = list(peer_model("4B").parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    peers: dict[str, tuple[str, Callable[[], Any]]] = {
        "adamw": ("PyTorch, fused", lambda: torch.optim.AdamW(weights, fused=True)),
        "adafactor": (
            "transformers",
            lambda: transformers.Adafactor(weights, lr=1e-5, scale_parameter=False, relative_step=False),
        ),
    }
    for name, (peer, make) in peers.items():
        theirs = seconds(make().step, 2)
        ours = lanefuse.bench(f"optimizer --optim {name} --parameters {sum(weight.numel() for weight in weights)}")
        figures = f"{ours['seconds'] * 1e3:.1f} ms, {ours['bytes_per_second'] / 1e9:.0f} GB/s"
        yield f"Step of {name}, 4B", figures, f"{peer}: {theirs * 1e3:.1f} ms", f"{theirs / ours['seconds']:.2f}"


def peer_training(shape: str, length: int, lora: bool, checkpointing: bool) -> tuple[float, int]:
    """Tokens a second and peak bytes of the Trainer's step, without its data loader and logging."""
    torch.cuda.reset_peak_memory_stats()
    model = peer_model(shape)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=32, lora_alpha=64, lora_dropout=0.01, target_modules="all-linear")
        )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(weights, lr=5e-5, weight_decay=0.01, fused=True)

    def step() -> None:
        for tokens in torch.randint(VOCABULARY, (ACCUMULATION, 1, length), device="cuda"):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens, labels=tokens, use_cache=False).loss
            (loss / ACCUMULATION).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()
        adamw.zero_grad()

    return ACCUMULATION * length / seconds(step, 1), torch.cuda.max_memory_allocated()


def describe(speed: float, peak: int) -> str:
    return f"{speed:,.0f} tokens/s, {peak / 1e9:.2f} GB"


def training(lanefuse: Lanefuse) -> Iterator[Row]:
    for shape, length, lora, checkpointing in [
        ("0.6B", 2048, True, True),
        ("0.6B", 2048, True, False),
        ("4B", 1024, False, True),
    ]:
        flags = f"{WINDOW} --max-length {length} {LORA * lora} --{'no-' * (not checkpointing)}gradient-checkpointing"
        ours = lanefuse.train(shape, flags)
        speed, peak = peer_training(shape, length, lora, checkpointing)
        work = f"{'LoRA' if lora else 'Full'} recipe, {shape}{', no checkpointing' * (not checkpointing)}"
        figures = describe(ours["tokens_per_second"], ours["peak_memory_bytes"])
        yield work, figures, f"transformers: {describe(speed, peak)}", f"{ours['tokens_per_second'] / speed:.2f}"


def memory(lanefuse: Lanefuse) -> Iterator[Row]:
    runs = [(f"Full recipe, 4B, {name}", "4B", f"{WINDOW} --optim {name}") for name in ("adamw_8bit", "adafactor")]
    runs += [(f"{shape}, Adafactor, fused backward", shape, FUSED) for shape in ("4B", "32B")]
    one_row = f"{LORA} --per-device-train-batch-size 1 --max-length"
    runs += [(f"LoRA, 0.6B, one row of {length:,}", "0.6B", f"{one_row} {length}") for length in (8192, 16_384, 32_768)]
    for work, shape, flags in runs:
        ours = lanefuse.train(shape, f"{flags} --iterations 2")
        yield work, describe(ours["tokens_per_second"], ours["peak_memory_bytes"]), "", ""


def main() -> None:
    parts = {part.__name__: part for part in (matmul, attention, optimizer, training, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[1] / "target/release/lanefuse")
    parser.add_argument("--device", default="cuda" if torch.version.cuda else "hip")
    parser.add_argument("parts", nargs="*", default=list(parts))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Work | lanefuse | Peer | Ratio |\n|---|---|---|---|")
    for name in arguments.parts:
        for row in parts[name](Lanefuse(arguments.binary.resolve(), arguments.device)):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
