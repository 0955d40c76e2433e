"""The CPU, beside llama.cpp and peft."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from . import Part, Programs, Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, GENERATED = 512, 128
LENGTH, RANK, ALPHA, DROPOUT = 512, 32, 64, 0.01
# Each figure is the median of so many runs, after one to warm up.
RUNS = 3


def setting(programs: Programs) -> str:
    return f"{MODEL}, {programs.threads} threads, PyTorch {torch.__version__}, transformers {transformers.__version__}"


def quantise(programs: Programs, source: Path, file_type: str) -> Path:
    beside = shutil.which("llama-quantize", path=programs.llama_bench.parent)
    programs.run(beside or "llama-quantize", source, source.with_stem(file_type), file_type)
    return source.with_stem(file_type)


def peer_rates(programs: Programs, file: Path) -> list[float]:
    """llama.cpp's tokens a second, for the prompt and then for decoding."""
    flags = f"-p {PROMPT} -n {GENERATED} -t {programs.threads} -r {RUNS} -ngl 0 -o json"
    tests = json.loads(programs.run(programs.llama_bench, "-m", file, *flags.split()))
    return [statistics.median(test["samples_ts"]) for test in tests]


def by_tokens(work: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    return Row(work, f"{ours:,.0f} tokens/s", f"{peer}: {theirs:,.0f}", ours / theirs, target)


def generation(programs: Programs) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "f16.gguf")
        programs.run(programs.binary, "export", "--model", MODEL, "--output", source, "--type", "f16")
        for file_type in ("q8_0", "iq4_nl"):
            file = quantise(programs, source, file_type)
            ours = programs.bench(f"model -p {PROMPT} -n {GENERATED} --iterations {RUNS}", file)
            prompt, decoding = peer_rates(programs, file)
            yield by_tokens(f"CPU decoding, {file_type}", ours["predicted_per_second"], "llama.cpp", decoding, 1.0)
            yield by_tokens(f"CPU prompt, {file_type}", ours["prompt_per_second"], "llama.cpp", prompt, 0.6)


def peer_lora(threads: int) -> float:
    """Tokens a second of the Trainer's step, without its data loader and logging."""
    torch.set_num_threads(threads)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, lora_dropout=DROPOUT, target_modules="all-linear")
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, adapters).train()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    adamw = torch.optim.AdamW(weights, lr=5e-5, weight_decay=0.0, fused=True)
    seconds = []
    for tokens in torch.randint(base.config.vocab_size, (1 + RUNS, 1, LENGTH)):
        start = time.perf_counter()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        adamw.step()
        adamw.zero_grad()
        seconds.append(time.perf_counter() - start)
    return LENGTH / statistics.median(seconds[1:])


def lora(programs: Programs) -> Iterator[Row]:
    flags = f"--lora-r {RANK} --lora-alpha {ALPHA} --lora-dropout {DROPOUT} --dtype f32 --no-gradient-checkpointing"
    flags += f" --max-length {LENGTH} --per-device-train-batch-size 1 --iterations {RUNS}"
    ours = programs.bench(f"train {flags}", MODEL)
    yield by_tokens("CPU LoRA, f32", ours["tokens_per_second"], "peft", peer_lora(programs.threads), 1.0)


def children_seconds() -> float:
    """The user CPU time of the programs that have ended, which other work on the machine hardly changes."""
    return os.times().children_user


def relative_error(file: Path, source: Path) -> float:
    """The RMS of the difference between the matrices of two GGUF files, over the RMS of those of `source`."""
    # Only this part needs it, so a machine that times a GPU may be without.
    import gguf

    def matrices(path: Path) -> Any:
        tensors = sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name)
        values = [gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors if len(tensor.shape) == 2]
        return torch.cat([torch.tensor(matrix).flatten() for matrix in values]).double()

    exact = matrices(source)
    return float((matrices(file) - exact).norm() / exact.norm())


def quantising(programs: Programs) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "bf16.gguf")
        export = [programs.binary, "export", "--model", MODEL, "--overwrite", "--output"]
        programs.run(*export, source)
        for file_type in ("q4_k_m", "q5_k_m", "q6_k", "iq4_nl"):
            start = children_seconds()
            programs.run(*export, our_file := source.with_stem("ours"), "--type", file_type)
            middle = children_seconds()
            their_file = quantise(programs, source, file_type)
            ours, theirs = middle - start, children_seconds() - middle
            our_error, their_error = (relative_error(file, source) for file in (our_file, their_file))
            peer = f"llama-quantize: {theirs:.1f} s, {their_error:.2%}"
            yield Row(f"Quantising, {file_type}", f"{ours:.1f} s, {our_error:.2%}", peer, theirs / ours, 1.0)


PARTS: list[Part] = [generation, lora, quantising]
