#!/usr/bin/env python3
"""Times lanefuse beside its peers, and prints the ratios as a Markdown table. Run it on an idle machine.

On a GPU the parts are matmul, attention, optimizer, decoding, passes, experts, long_context, training, adapters,
served_adapters, memory, serving and fitting. They need a PyTorch for that GPU, transformers and peft. Weights are
random, of real shapes. `memory`, `experts` and `long_context` need a card with 80 GB, and `serving` 20 GB for temporary
files.

Each binary gets a column, and the targets are for the first. On NVIDIA the default is the three that ci/build-pipelines
makes: RDNA 4's pipeline, RDNA 3's, and NVIDIA's own.

With `--device cpu` they are generation, lora and quantising, on SmolLM2-135M. llama-bench must be built for this
processor: a generic build has no vector instructions, and is several times slower. llama-quantize is taken from beside
it, or else from the PATH.

Every device also has the part speculation. It needs a trained chat model, which `--model` names.
"""

import argparse
import os
import shutil
from pathlib import Path

from comparisons import Programs, adapters, cpu, fit, gpu, passes, served_adapters, side_by_side, speculation

TARGET = Path(__file__).parents[1] / "target"
PIPELINES = {"RDNA 4's pipeline": "rdna4", "RDNA 3's": "rdna3", "NVIDIA's own": "nvidia"}


def binaries(given: list[str], device: str) -> dict[str, Path]:
    """By the titles of their columns."""
    if given:
        return {title or path: Path(path) for title, _, path in (entry.rpartition("=") for entry in given)}
    if device == "cuda":
        return {title: TARGET / "pipelines" / name for title, name in PIPELINES.items()}
    return {"lanefuse": TARGET / "release/lanefuse"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", action="append", default=[], metavar="[TITLE=]PATH", help="may repeat")
    parser.add_argument("--device", choices=["cpu", "cuda", "hip"], default=gpu.found() or "cpu")
    parser.add_argument("--llama-bench", type=Path, default=shutil.which("llama-bench") or "llama-bench")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--model", default=cpu.MODEL, help="for speculation: a GGUF file, a folder or a hub id")
    parser.add_argument("parts", nargs="*", help="all of the device's by default")
    arguments = parser.parse_args()
    on_gpu = gpu.PARTS + passes.PARTS + adapters.PARTS + served_adapters.PARTS + fit.PARTS
    setting, found = (cpu.setting, cpu.PARTS) if arguments.device == "cpu" else (gpu.setting, on_gpu)
    parts = {part.__name__: part for part in found + speculation.PARTS}
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"{arguments.device} has no part {', '.join(unknown)}; it has {', '.join(parts)}")
    if arguments.device not in ("cpu", gpu.found()):
        parser.error(f"this PyTorch sees no {arguments.device} device")
    if arguments.threads < 1:
        parser.error("--threads must be at least 1")
    columns = binaries(arguments.binary, arguments.device)
    if missing := [str(path) for path in columns.values() if not path.is_file()]:
        parser.error(
            f"there is no {', '.join(missing)}; run cargo build --release or ci/build-pipelines, or use --binary"
        )
    programs = [
        Programs(path.resolve(), arguments.device, arguments.llama_bench.absolute(), arguments.threads, arguments.model)
        for path in columns.values()
    ]
    print(f"{setting(programs[0])}\n")
    print(f"| Work | Peer | {' | '.join(columns)} | Target |\n{'|---' * (len(columns) + 3)}|")
    for name in arguments.parts or parts:
        for rows in zip(*(parts[name](own) for own in programs), strict=True):
            print(side_by_side(rows), flush=True)


if __name__ == "__main__":
    main()
