#!/usr/bin/env python3
"""Draws docs/performance.svg from those rows of docs/performance.md that have a target. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# The work, the peer's name, the ratio in the first column of figures, and the target.
ROW = re.compile(r"^\| ([^|]+) \| ([^|:]+):[^|]+ \| [^|]+ \(([\d.]+)\) \|(?:.*\|)? (\d\.\d\d) \|$", re.MULTILINE)
TICKS = [0.25, 0.5, 1, 2]


def main() -> None:
    rows = ROW.findall(PAGE.read_text(encoding="utf-8"))
    labels = [f"{work}  /  {peer}" for work, peer, _, _ in rows]
    ratios, targets = [float(row[2]) for row in rows], [float(row[3]) for row in rows]
    colours = ["#4477aa" if ratio >= target else "#ee7733" for ratio, target in zip(ratios, targets, strict=True)]

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "lanefuse", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(8.5, 1 + 0.22 * len(rows)), layout="constrained")
    axes.barh(labels, ratios, color=colours, height=0.6)
    axes.scatter(targets, labels, marker="|", color="black", s=120, label="target")
    axes.set(xscale="log", xlim=(TICKS[0], 3), ylim=(len(rows) - 0.3, -0.7))
    axes.set(xlabel="lanefuse's speed over the peer's (on the GPU, RDNA 4's pipeline)")
    axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
    axes.minorticks_off()
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.legend(loc="upper right")
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
