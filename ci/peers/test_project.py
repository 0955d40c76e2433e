"""The complete example in docs/training.md, as it is written there, on a tiny model in place of Qwen3."""

import json
import os
import re
import shlex
import subprocess

from programs import BINARY, ROOT
from serving import serve, write_model

MODEL = "Qwen/Qwen3-0.6B"


def test_the_manuals_commands_lead_from_a_csv_to_a_served_model(tmp_path):
    _, section = (ROOT / "docs/training.md").read_text().split("## From a CSV to a served model")
    script, request, *_ = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    *steps, serving = script.splitlines()
    # A folder of the id's name outranks the hub.
    write_model(tmp_path / MODEL)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    on_cpu = f'lanefuse() {{ {shlex.quote(str(BINARY))} "$@" --device cpu; }}'
    line, environment = ["bash", "-euc", "\n".join([on_cpu, *steps])], os.environ | {"HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output(line, cwd=tmp_path, env=environment, text=True)

    assert "⟦billing<|im_end|>⟧" in printed or "⟦bug<|im_end|>⟧" in printed
    before, after = map(float, re.findall(r"^loss (\S+), perplexity", printed, re.MULTILINE))
    assert after < before
    assert re.search(r"exact matches: \d of 8 ", printed)
    answers = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_text().splitlines()]
    assert [answer["expected"] for answer in answers] == ["billing", "bug", "account", "feature"] * 2

    (program, command, *flags), (_, address, _, body) = shlex.split(serving), shlex.split(request)
    assert (program, command) == ("lanefuse", "serve")
    with serve(*flags, "--device", "cpu", cwd=tmp_path) as server:
        status, reply = server.call(address.removeprefix("http://127.0.0.1:8080"), json.loads(body))
    assert (status, reply["choices"][0]["message"]["role"]) == (200, "assistant")
