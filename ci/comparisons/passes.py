"""Passes of whole quantised models, beside other passes of the same binary."""

from collections.abc import Iterator

from . import Part, Programs, Row
from .fit import GIB, shape, watching_the_card
from .gpu import QWEN2_7B, bench, by_bandwidth

DEPTH, CONTEXT = 16_384, 32_768


def passes(programs: Programs) -> Iterator[Row]:
    """Here a ratio is one time over another, and a target is the most that it should be."""

    def milliseconds(rows: int, flags: str = "--type q4_k_m") -> float:
        ours = bench(programs, f"model -p {rows} -n 0 --iterations 9 {flags}", QWEN2_7B)
        return float(rows / ours["prompt_per_second"] * 1e3)

    times = {1: milliseconds(1)}
    yield Row("A pass of 1 row", f"{times[1]:.2f} ms")
    for rows in (4, 8, 16, 17, 32, 64):
        times[rows] = milliseconds(rows)
        yield Row(
            f"A pass of {rows} rows", f"{times[rows]:.2f} ms", "1 row", times[rows] / times[1], 2.2 if rows <= 32 else 3
        )
    quantised, plain = milliseconds(512), milliseconds(512, "--type bf16")
    yield Row("A pass of 512 rows", f"{quantised:.1f} ms, {plain:.1f} in bf16", "bf16", quantised / plain, 1.2)
    one, several = (milliseconds(rows, f"--type q4_k_m --depth {DEPTH}") - times[rows] for rows in (1, 16))
    yield Row(
        f"What a depth of {DEPTH:,} adds to 16 rows", f"{several:.2f} ms, {one:.2f} to 1 row", "1 row", several / one, 3
    )
    yield Row(
        "A prompt of 2,048, tile path", f"{2048e3 / milliseconds(2048, '--type q4_k_m --path tile'):,.0f} tokens/s"
    )


def experts(programs: Programs) -> Iterator[Row]:
    """Decoding's bytes are those of the weights that one token reads. In q8_0, gpt-oss keeps its experts in MXFP4."""
    for name, kind in [
        ("qwen3.5-35b-a3b", "q4_k_m"),
        ("gemma-4-26b-a4b", "q4_k_m"),
        ("gpt-oss-20b", "q8_0"),
        ("gpt-oss-120b", "q8_0"),
    ]:
        ours = bench(programs, f"model -p 512 -n 64 --type {kind}", shape(name))
        yield Row(f"{name}, {kind}, a prompt of 512", f"{ours['prompt_per_second']:,.0f} tokens/s")
        speed = f"{ours['predicted_per_second']:.0f} tokens/s"
        yield by_bandwidth(f"{name}, {kind}, decoding", speed, ours["weight_bytes_per_second"], None)


def long_context(programs: Programs) -> Iterator[Row]:
    for name in ("gpt-oss-20b", "gpt-oss-120b"):
        with watching_the_card() as samples:
            ours = bench(
                programs, f"model -p 512 -n 64 --depth {CONTEXT - 512} --type q8_0 --iterations 3", shape(name)
            )
        speeds = f"{ours['prompt_per_second']:,.0f} and {ours['predicted_per_second']:.0f} tokens/s"
        memory = f"peak {ours['peak_memory_bytes'] / GIB:.2f} GiB, {max(samples) / GIB:.2f} by the card's count"
        yield Row(f"{name} at the end of a context of {CONTEXT:,}", f"{speeds}, {memory}")


PARTS: list[Part] = [passes, experts, long_context]
