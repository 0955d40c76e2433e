"""A GPU, beside PyTorch, transformers, peft, and its own limits."""

import functools
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import Part, Programs, Row

# Qwen3's hidden size, layers, query heads, feed-forward size, and whether the head is tied.
SHAPES = {
    "0.6B": (1024, 28, 16, 3072, True),
    "4B": (2560, 36, 32, 9728, True),
    "8B": (4096, 36, 32, 12288, False),
    "32B": (5120, 64, 64, 25600, False),
}
VOCABULARY = 151_936
ACCUMULATION = 6
# Of a kernel, after its warm-up. Each takes at least a millisecond, so ours and the peer's run about as long.
SAMPLES = "--iterations 20"
WINDOW = f"--per-device-train-batch-size 1 --gradient-accumulation-steps {ACCUMULATION} --weight-decay 0.01"
LORA = "--lora-r 32 --lora-alpha 64 --lora-dropout 0.01"
FUSED = "--optim adafactor --fused-backward --max-length 1024 --per-device-train-batch-size 1"
QWEN2_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18_944,
    "vocab_size": 152_064,
    "max_position_embeddings": 32_768,
}


def found() -> str | None:
    return ("cuda" if torch.version.cuda else "hip") if torch.cuda.is_available() else None


def setting(_: Programs) -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, transformers {transformers.__version__}"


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


def give_back_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def folder_with(config: Any) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield Path(folder)


def bench(programs: Programs, flags: str, config: Any = None) -> Any:
    give_back_memory()
    if config is None:
        return programs.bench(flags)
    with folder_with(config) as folder:
        return programs.bench(flags, folder)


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


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written each second by PyTorch's copy of 2 GiB."""
    source = random(1 << 30)
    return float(2 * source.nbytes / seconds(functools.partial(torch.empty_like(source).copy_, source)))


def by_flops(work: str, ours: Any, peer: str, peer_seconds: float, target: float | None) -> Row:
    rate, peer_rate = ours["flops_per_second"] / 1e12, ours["flops"] / peer_seconds / 1e12
    return Row(work, f"{rate:.0f} TFLOP/s", f"{peer}: {peer_rate:.0f}", rate / peer_rate, target)


def by_fma_peak(work: str, ours: Any) -> Row:
    """The peak is that of the top clock. An NVIDIA multiprocessor since Ampere's GA10x, and an RDNA workgroup
    processor without dual issue, have 128 lanes for f32."""
    card = torch.cuda.get_device_properties()
    peak = 2 * 128 * card.multi_processor_count * card.clock_rate * 1e3
    return by_flops(work, ours, "FMA peak", ours["flops"] / peak, None)


def by_bandwidth(work: str, figures: str, rate: float, target: float | None) -> Row:
    limit = copy_bandwidth()
    return Row(work, f"{figures}, {rate / 1e9:,.0f} GB/s", f"Copy: {limit / 1e9:,.0f}", rate / limit, target)


@functools.cache
def peer_matmul(m: int, n: int, k: int) -> float:
    return seconds(functools.partial(torch.matmul, random(m, k), random(n, k).T), 30)


def matmul(programs: Programs) -> Iterator[Row]:
    name = "cuBLAS" if torch.version.cuda else "PyTorch"
    for m, n, k, target in [(4096, 4096, 4096, 0.42), (1024, 9728, 2560, None)]:
        ours = bench(programs, f"matmul --m {m} --n {n} --k {k} {SAMPLES}")
        yield by_flops(f"Matmul {m} x {n} x {k}", ours, name, peer_matmul(m, n, k), target)
    yield by_fma_peak("Matmul 4096 cubed, tile path", bench(programs, f"matmul --path tile {SAMPLES}"))


@functools.cache
def peer_attention(size: int, backend: SDPBackend, backward: bool) -> float:
    inputs = [random(4, 4096, 16, size).transpose(1, 2).requires_grad_() for _ in range(3)]
    with sdpa_kernel(backend):
        forward = functools.partial(torch.nn.functional.scaled_dot_product_attention, *inputs, is_causal=True)
        if not backward:
            return seconds(forward)
        out = forward()
        return seconds(functools.partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True), 3)


def attention(programs: Programs) -> Iterator[Row]:
    problem = f"attention {SAMPLES} --batch 4 --heads 16 --queries 4096 --causal --head-dim"
    flash = ("FlashAttention-2", SDPBackend.FLASH_ATTENTION)
    # The head's size, the peer, and the targets forward and backward.
    peers: list[tuple[int, str, SDPBackend, float | None, float | None]] = [
        (64, *flash, None, None),
        (128, *flash, 0.9, 0.7),
        (256, *flash, 0.7, 0.5),
        (512, "Memory-efficient", SDPBackend.EFFICIENT_ATTENTION, None, None),
    ]
    peers += [(128, "cuDNN", SDPBackend.CUDNN_ATTENTION, None, None)] if torch.version.cuda else []
    for backward in (False, True):
        for size, name, backend, *targets in peers:
            ours = bench(programs, f"{problem} {size} {'--backward' * backward}")
            work = f"Attention {'backward' if backward else 'forward'}, head {size}"
            yield by_flops(work, ours, name, peer_attention(size, backend, backward), targets[backward])
    yield by_fma_peak("Attention forward, head 128, tile path", bench(programs, f"{problem} 128 --path tile"))


def peer_model(config: dict[str, Any]) -> Any:
    with torch.device("cuda"):
        described = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(described, dtype=torch.bfloat16).train()


@functools.cache
def peer_optimizers() -> tuple[int, dict[str, float]]:
    """The number of weights, and the seconds of each optimiser's step."""
    weights = list(peer_model(config_of("4B")).parameters())
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    makers = {
        "AdamW": functools.partial(torch.optim.AdamW, fused=True),
        "Adafactor": functools.partial(transformers.Adafactor, lr=1e-5, scale_parameter=False, relative_step=False),
    }
    times = {name: seconds(make(weights).step, 2) for name, make in makers.items()}
    return sum(weight.numel() for weight in weights), times


def optimizer(programs: Programs) -> Iterator[Row]:
    count, times = peer_optimizers()
    for (name, theirs), peer in zip(times.items(), ["PyTorch, fused", "transformers"], strict=True):
        ours = bench(programs, f"optimizer --optim {name.lower()} --parameters {count} {SAMPLES}")
        figures = f"{ours['seconds'] * 1e3:.1f} ms, {ours['bytes_per_second'] / 1e9:,.0f} GB/s"
        yield Row(f"{name} step, 4B", figures, f"{peer}: {theirs * 1e3:.1f} ms", theirs / ours["seconds"])


def decoding(programs: Programs) -> Iterator[Row]:
    """The matvec is the 7B's largest: its gates and ups."""
    for kind in ("q4_0", "q4_k", "iq4_nl", "q8_0"):
        ours = bench(programs, f"matvec --type {kind} --n 37888 --k 3584 {SAMPLES}")
        yield by_bandwidth(f"Matvec, {kind}", f"{ours['seconds'] * 1e6:.1f} µs", ours["bytes_per_second"], None)
    for kind in ("q4_0", "q4_k_m", "q8_0", "bf16"):
        ours = bench(programs, f"model -p 0 -n 128 --type {kind}", QWEN2_7B)
        speed, rate = f"{ours['predicted_per_second']:.0f} tokens/s", ours["weight_bytes_per_second"]
        yield by_bandwidth(f"Decoding a 7B, {kind}", speed, rate, 0.62 if kind == "q4_0" else None)


@functools.cache
def peer_training(shape: str, length: int, lora: bool, checkpointing: bool) -> tuple[float, int]:
    """Tokens a second and peak bytes of the Trainer's step, without its data loader and logging."""
    torch.cuda.reset_peak_memory_stats()
    model = peer_model(config_of(shape))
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


def needed_flops(shape: str, length: int, lora: bool) -> int:
    """For one token: the products that no method can leave out. Recomputation and the adapters do not count."""
    hidden, layers, heads, feed_forward, _ = SHAPES[shape]
    weights = hidden * (layers * (2 * 128 * (heads + 8) + 3 * feed_forward) + VOCABULARY)
    attention_forward = 2 * layers * heads * 128 * length
    return (4 if lora else 6) * weights + attention_forward * 7 // 2


def training(programs: Programs) -> Iterator[Row]:
    ceiling = bench(programs, f"matmul {SAMPLES}")["flops_per_second"]
    for shape, length, lora, checkpointing in [
        ("0.6B", 2048, True, True),
        ("0.6B", 2048, True, False),
        ("4B", 1024, False, True),
    ]:
        flags = f"{WINDOW} --max-length {length} {LORA * lora} --{'no-' * (not checkpointing)}gradient-checkpointing"
        ours = bench(programs, f"train {flags} --iterations 3", config_of(shape))
        speed, (peer_speed, peak) = ours["tokens_per_second"], peer_training(shape, length, lora, checkpointing)
        work = f"{'LoRA' if lora else 'Full'} recipe, {shape}{', no checkpointing' * (not checkpointing)}"
        share = speed * needed_flops(shape, length, lora) / ceiling
        figures = f"{describe(speed, ours['peak_memory_bytes'])}, {share:.0%} of our matmul"
        yield Row(work, figures, f"transformers: {describe(peer_speed, peak)}", speed / peer_speed)
    flags = "--lora-r 16 --max-length 2048 --per-device-train-batch-size 2 --iterations 3"
    ours = bench(programs, f"train {flags}", config_of("4B"))
    yield Row("LoRA of rank 16, 4B, two rows of 2,048", describe(ours["tokens_per_second"], ours["peak_memory_bytes"]))


def memory(programs: Programs) -> Iterator[Row]:
    runs = [(f"Full recipe, 4B, {name}", "4B", f"{WINDOW} --optim {name}") for name in ("adamw_8bit", "adafactor")]
    runs += [(f"{shape}, Adafactor, fused backward", shape, FUSED) for shape in ("4B", "32B")]
    one_row = f"{LORA} --per-device-train-batch-size 1 --max-length"
    runs += [(f"LoRA, 0.6B, one row of {length:,}", "0.6B", f"{one_row} {length}") for length in (8192, 16_384, 32_768)]
    for work, shape, flags in runs:
        ours = bench(programs, f"train {flags} --iterations 2", config_of(shape))
        yield Row(work, describe(ours["tokens_per_second"], ours["peak_memory_bytes"]))


PARTS: list[Part] = [matmul, attention, optimizer, decoding, training, memory]
