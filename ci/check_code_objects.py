#!/usr/bin/env python3
"""Checks the AMD code objects that `lanefuse kernels --dump DIR` wrote, with LLVM's own tools.

Every object is version 5. Every kernel fits 64 KiB of LDS, spills nothing, needs no scratch, takes the argument and the
block that the host gives it, and holds matrix instructions just if `_mma_` is in its name.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# The ELF header counts from code object version 2.
ABI_OF_VERSION_5 = "3"
MOST_LDS_BYTES = 64 * 1024
MUST_BE_ZERO = {
    "vgpr_spill_count": "vector registers spill",
    "sgpr_spill_count": "scalar registers spill",
    "private_segment_fixed_size": "bytes of scratch",
}
MATRIX_INSTRUCTION = re.compile(r"\tv_(?:wmma|swmmac|mfma|smfmac)_")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


@functools.cache
def llvm_tool(name: str) -> str:
    """The one that goes with the build's clang."""
    return f"llvm-{name}{output_of(Path(__file__).with_name('llvm-suffix')).strip()}"


def metadata_by_kernel(notes: str) -> dict[str, dict[str, str]]:
    """Each kernel's own fields in the metadata, without those of its arguments."""
    entries = re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    kernels = [dict(re.findall(r"^(?:    )?\.(\w+): +(\S+)$", entry, re.MULTILINE)) for entry in entries]
    return {fields["name"]: fields for fields in kernels}


def code_by_symbol(disassembly: str) -> dict[str, str]:
    parts = re.split(r"^[0-9a-f]+ <(\S+)>:$", disassembly, flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def kernel_faults(expected: dict[str, Any], fields: dict[str, str], code: str) -> Iterator[str]:
    if (lds := int(fields["group_segment_fixed_size"])) > MOST_LDS_BYTES:
        yield f"{lds} bytes of LDS"
    yield from (f"{fields[field]} {what}" for field, what in MUST_BE_ZERO.items() if int(fields[field]))
    if fields["uses_dynamic_stack"] != "false":
        yield "a dynamic stack"
    for field, key in [("kernarg_segment_size", "params_bytes"), ("max_flat_workgroup_size", "threads")]:
        if int(fields[field]) != expected[key]:
            yield f"{field} is {fields[field]}, but the catalog's {key} is {expected[key]}"
    has_matrix_instructions = MATRIX_INSTRUCTION.search(code) is not None
    if has_matrix_instructions != ("_mma_" in expected["name"]):
        yield "matrix instructions, off the MMA path" if has_matrix_instructions else "no matrix instructions"


def object_faults(path: Path) -> Iterator[str]:
    if not path.exists():
        yield "it is in the catalog, but missing"
        return
    header = output_of(llvm_tool("readelf"), "--file-header", "--notes", path)
    if re.findall(r"ABI Version: +(\d+)", header) != [ABI_OF_VERSION_5]:
        yield "it is not a code object of version 5"
        return
    catalog = {kernel["name"]: kernel for kernel in catalog_of(path.parent) if kernel["module"] == path.stem}
    metadata = metadata_by_kernel(header)
    code = code_by_symbol(output_of(llvm_tool("objdump"), "--disassemble", path))
    for name in sorted(catalog.keys() | metadata.keys()):
        if name not in catalog or name not in metadata:
            yield f"{name}: only in the {'catalog' if name in catalog else 'code object'}"
        elif faults := list(kernel_faults(catalog[name], metadata[name], code[name])):
            yield f"{name}: {', '.join(faults)}"


def catalog_of(folder: Path) -> list[dict[str, Any]]:
    return list(json.loads((folder / "catalog.json").read_bytes())["kernels"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    folder = parser.parse_args().folder
    targets = [catalog.parent for catalog in folder.glob("gfx*/catalog.json")]
    listed = [target / f"{kernel['module']}.hsaco" for target in targets for kernel in catalog_of(target)]
    if not listed:
        sys.exit(f"{folder} holds no AMD kernels. Write them with: lanefuse kernels --gfx all --dump {folder}")
    paths = sorted({*listed, *(path for target in targets for path in target.glob("*.hsaco"))})
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda path: [f"{path.relative_to(folder)}: {fault}" for fault in object_faults(path)], paths)
        faults = [fault for of_object in found for fault in of_object]
    if faults:
        sys.exit("\n".join(faults))
    print(f"{len(listed)} kernels in {len(paths)} code objects pass")


if __name__ == "__main__":
    main()
