"""The kinds of LoRA training, beside plain LoRA of the same binary. Every step has rows of 2,048 tokens."""

from collections.abc import Iterator
from typing import Any

from . import Part, Programs, Row
from .fit import shape
from .gpu import bench, config_of, describe


def adapters(programs: Programs) -> Iterator[Row]:
    def run(config: Any, rows: int, flags: str) -> tuple[float, int]:
        line = f"train --max-length 2048 --per-device-train-batch-size {rows} --iterations 3 {flags}"
        ours = bench(programs, line, config)
        return ours["tokens_per_second"], ours["peak_memory_bytes"]

    def beside(work: str, ours: tuple[float, int], plain: tuple[float, int], target: float) -> Row:
        return Row(work, describe(*ours), f"LoRA: {describe(*plain)}", ours[0] / plain[0], target)

    # A row of DPO is a pair, so half as many rows are the same tokens.
    plain = run(config_of("4B"), 2, "--lora-r 16")
    yield beside("DPO, 4B", run(config_of("4B"), 1, "--lora-r 16 --objective dpo"), plain, 0.65)
    plain = run(config_of("8B"), 1, "--lora-r 16")
    yield beside("QLoRA, 8B", run(config_of("8B"), 1, "--lora-r 16 --load-in-4bit"), plain, 0.8)
    experts = run(shape("qwen3.5-35b-a3b"), 1, "--lora-r 4 --lora-targets all-linear,experts --load-in-4bit")
    yield Row("QLoRA of rank 4 with the experts, 35B-A3B", describe(*experts))


PARTS: list[Part] = [adapters]
