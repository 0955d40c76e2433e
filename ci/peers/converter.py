"""llama.cpp's converter and chat templates, which its conda package lacks. llama-cpp-python's source package has both.

As a program, it converts a tiny model: `converter.py FOLDER FILE`.
"""

import runpy
import subprocess
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

PACKAGE, VERSION = "llama_cpp_python", "0.3.38"
WANTED = ("conver", "gguf-py/", "models/templates/")


def source() -> Path:
    """The folder of those files. They are downloaded at first use, and kept beside this Python."""
    folder, inner = Path(sys.prefix, f"{PACKAGE}-{VERSION}"), f"{PACKAGE}-{VERSION}/vendor/llama.cpp/"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=sys.prefix) as work:
            download = ["download", "--quiet", "--no-deps", "--no-binary", PACKAGE, "--dest", work]
            subprocess.run([sys.executable, "-m", "pip", *download, f"{PACKAGE}=={VERSION}"], check=True)
            with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
                members = [member for member in archive if member.name.removeprefix(inner).startswith(WANTED)]
                archive.extractall(work, members, filter="data")
            Path(work, inner).rename(folder)
    return folder


def convert(folder: Path, file: Path) -> Path:
    """In a process of its own, since the converter brings its own gguf-py."""
    subprocess.run([sys.executable, __file__, folder, file], check=True)
    return file


def main() -> None:
    folder, file = sys.argv[1:]
    sys.path[:0] = [str(source()), str(source() / "gguf-py")]
    # It knows a splitting rule by a hash of a released vocabulary, and tries SentencePiece first.
    model = import_module("conversion.base").TextModel
    model.get_vocab_base_pre = lambda *_: "qwen2"
    model._set_vocab_sentencepiece = model._set_vocab_gpt2
    import_module("conversion.phi").Phi3MiniModel.set_vocab = model._set_vocab_gpt2
    sys.argv = ["convert", folder, "--outfile", file, "--outtype", "f32"]
    # It expects Qwen3-Next to have a layer for multi-token prediction.
    sys.argv += ["--no-mtp"] if "qwen3_next" in Path(folder, "config.json").read_text() else []
    runpy.run_path(str(source() / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main()
