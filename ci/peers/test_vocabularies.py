"""Released vocabularies, against the ids that llama.cpp's source records for them."""

import gguf
import pytest

import converter
from serving import serve
from test_gguf import write_vocabulary

SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.mark.long
@pytest.mark.parametrize("name", converter.VOCABULARIES)
def test_a_vocabulary_gives_the_recorded_ids(name, tmp_path):
    fixture = converter.vocabulary(name)
    fields = gguf.GGUFReader(fixture).fields
    tokens = fields.pop("tokenizer.ggml.tokens").contents()

    def describe(writer):
        for key, field in fields.items():
            if key.startswith("tokenizer.") or key == "general.name":
                writer.add_key_value(key, field.contents(), *field.types)

    write_vocabulary(tmp_path / "model.gguf", tokens, describe)
    texts, lines = (fixture.with_suffix(f".gguf.{end}").read_bytes().decode() for end in ["inp", "out"])
    cases = list(zip(texts.removesuffix(SEPARATOR).split(SEPARATOR), lines.splitlines(), strict=True))
    assert len(cases) > 40
    with serve("--model", tmp_path / "model.gguf", "--device", "cpu") as server:
        found = [(text, server.call("/tokenize", {"content": text})[1]["tokens"]) for text, _ in cases]
    assert found == [(text, [int(id) for id in line.split()]) for text, line in cases]
