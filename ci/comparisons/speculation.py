"""Replies of a trained model with speculation from n-grams, beside the same replies without."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import Part, Programs, Row

sys.path.insert(0, str(Path(__file__).parents[1] / "peers"))
from repeating import INVENT, REPEAT

GENERATED = 160
# The two settings take turns, so that a change in the machine's speed reaches both.
ROUNDS = 7


def reply(programs: Programs, question: str, temperature: float, method: str) -> Any:
    flags = (
        f"--chat -n {GENERATED} --temp {temperature} --seed 1 --spec-type {method} --device {programs.device} --json"
    )
    return json.loads(
        programs.run(programs.binary, "generate", "--model", programs.model, "--prompt", question, *flags.split())
    )


def speculation(programs: Programs) -> Iterator[Row]:
    # Without sampling, a small model's story soon goes round in circles.
    for work, question, temperature, target in [
        ("a repeated passage", REPEAT, 0, None),
        ("a new story", INVENT, 0.8, 0.95),
    ]:
        methods = ("none", "ngram-simple")
        rounds = [[reply(programs, question, temperature, method) for method in methods] for _ in range(ROUNDS)]
        without, ours = (
            statistics.median(run["timings"]["predicted_per_second"] for run in runs)
            for runs in zip(*rounds, strict=True)
        )
        plain, guessed = rounds[0]
        tokens, drafted, right = (
            guessed["timings"].get(name, 0) for name in ("predicted_n", "draft_n", "draft_n_accepted")
        )
        figures = f"{ours:,.1f} tokens/s, {tokens} tokens in {tokens - right} passes, {drafted - right} rows wasted"
        if guessed["tokens"] != plain["tokens"]:
            figures += ", other tokens"
        yield Row(f"N-gram speculation, {work}", figures, f"without: {without:,.1f}", ours / without, target)


PARTS: list[Part] = [speculation]
