"""What ci/compare.py measures. Each part is a function from `Programs` to rows of the table."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Row:
    work: str
    ours: str
    peer: str = ""
    # Above 1 where lanefuse is faster than the peer; beside one of the card's limits, the share of it.
    ratio: float | None = None
    target: float | None = None

    def cell(self) -> str:
        return self.ours if self.ratio is None else f"{self.ours} ({self.ratio:.2f})"


def side_by_side(rows: Sequence[Row]) -> str:
    """A line of the table, from the same row for each binary. The peer and the target are the first one's."""
    target = "" if rows[0].target is None else f"{rows[0].target:.2f}"
    return f"| {' | '.join([rows[0].work, rows[0].peer, *(row.cell() for row in rows), target])} |"


@dataclass(frozen=True)
class Programs:
    binary: Path
    device: str
    llama_bench: Path
    threads: int
    # A trained model that answers questions.
    model: str

    def run(self, *line: object) -> str:
        environment = {**os.environ, "RAYON_NUM_THREADS": str(self.threads)}
        try:
            done = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=False, env=environment)
        except OSError as error:
            raise SystemExit(f"cannot run {line[0]}: {error.strerror}") from error
        if done.returncode:
            raise SystemExit(f"{line[0]} exited with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def bench(self, flags: str, model: Path | str | None = None) -> Any:
        source = [] if model is None else ["--model", model]
        return json.loads(self.run(self.binary, "bench", *flags.split(), *source, "--device", self.device, "--json"))


Part = Callable[[Programs], Iterator[Row]]
