"""Writes a real model whose replies are known in advance, for clients that cannot steer one with `logit_bias`.

Each question, and each piece of a reply, is a token with a dimension of its own. The layer adds nothing, the head maps
a token to the next of its script, and the template ends a prompt with the question.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from serving import ADDED, write_model

HIDDEN, INNER = 64, 128
END = "<|im_end|>"
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{# It thinks between <think> and </think>. #}<|im_start|>assistant\n{{ messages[-1].content }}"
)
# It follows every token that is in no script.
FALLBACK = "I have no script for that."


class ScriptedModel:
    """A script is a question and then the pieces of its reply. No text may have two successors."""

    def __init__(self, folder: Path, scripts: Sequence[Sequence[str]]) -> None:
        self.folder = write_model(folder, layers=1, vocabulary=256 + HIDDEN)
        self.texts = list(dict.fromkeys([*ADDED, FALLBACK, *itertools.chain(*scripts)]))
        self.extend_tokenizer()
        self.update("tokenizer_config.json", chat_template=TEMPLATE)
        self.update("config.json", max_position_embeddings=1 << 17)

        weights = load_file(folder / "model.safetensors")
        weights = {name: weight.clone() if "norm" in name else weight * 0 for name, weight in weights.items()}
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        # The bytes share the first dimension.
        embedding[:256, 0], embedding[256:] = 1, torch.eye(HIDDEN)
        successors = {ADDED[0]: FALLBACK, FALLBACK: END}
        successors |= {text: then for script in scripts for text, then in itertools.pairwise(script)}
        for text, then in successors.items():
            head[256 + self.texts.index(then), self.texts.index(text)] = 10
        for part in "gate", "up":
            weights[f"model.layers.0.mlp.{part}_proj.weight"] = torch.eye(INNER, HIDDEN)
        save_file(weights, folder / "model.safetensors")

    def update(self, name: str, **members: object) -> None:
        path = self.folder / name
        path.write_text(json.dumps(json.loads(path.read_text()) | members))

    def extend_tokenizer(self) -> None:
        given = json.loads((self.folder / "tokenizer.json").read_text())["added_tokens"]
        tokens = [given[-1] | {"id": 256 + index, "content": text} for index, text in enumerate(self.texts)]
        self.update("tokenizer.json", added_tokens=given + tokens[len(given) :])

    def write_adapter(self, folder: Path, question: str, taken_for: str) -> Path:
        """A peft adapter, with which the model replies to `question` as it does to `taken_for`."""
        folder.mkdir()
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["down_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        reads, writes = torch.zeros(1, INNER), torch.zeros(HIDDEN, 1)
        reads[0, self.texts.index(question)] = writes[self.texts.index(taken_for), 0] = 1
        module = "base_model.model.model.layers.0.mlp.down_proj"
        weights = {f"{module}.lora_A.weight": reads, f"{module}.lora_B.weight": writes}
        save_file(weights, folder / "adapter_model.safetensors")
        return folder
