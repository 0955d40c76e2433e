"""Tiny random models, built by transformers without a network, and conversations to train them on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

Conversation = list[dict[str, str]]

START, END, PAD = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}

# transformers gives every Qwen model this rule, whatever its tokenizer file says.
SPLITTING_RULE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# The short original context puts frequencies into each of the rule's three bands, where short rows feel them.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 128, "heads": (2, 1), "tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"hidden_size": 448, "heads": (7, 1), "tie_word_embeddings": False},
    "qwen3": {"hidden_size": 96, "heads": (4, 2), "tie_word_embeddings": True, "head_dim": 128},
    # Small enough for an emulator of machine code.
    "smallest": {
        "model_type": "qwen3",
        "hidden_size": 64,
        "heads": (2, 1),
        "tie_word_embeddings": True,
        "head_dim": 64,
    },
}
FAMILIES = ["llama", "qwen2", "qwen3"]


def conversation(*texts: str, system: str | None = None) -> Conversation:
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return ([{"role": "system", "content": system}] if system else []) + turns


FACTS = {"Sky?": "Blue by day.", "Two and two?": "4", "Say café.": "Café, naïvely.", "Who purrs?": "The cat does."}
RAGGED = [
    conversation("Sky?", "Blue by day."),
    conversation("Count.", "One, two, three.", "Go on.", "Four, five, six, seven, eight, nine and then ten at last."),
    conversation("Two and two?", "4", system="Be brief."),
    conversation("Name the planet that lies nearest to the sun.", "Mercury."),
    conversation("Say café.", "Café, naïvely."),
    conversation("Rain?", "It falls when the drops in a cloud grow too heavy for the rising air to hold them up."),
    conversation("Hi", "Hello", "Bye", "So long"),
    conversation("Who purrs?", "The cat does."),
    conversation("Ice?", "Frozen water."),
]
SHORT = [conversation("Sky?", "Blue."), conversation("Ice?", "Cold"), conversation("Hi", "Hello")] * 2


def write_rows(path: Path, rows: Sequence[Conversation]) -> Path:
    path.write_text("".join(json.dumps({"conversations": row}) + "\n" for row in rows))
    return path


def build_tokenizer() -> Any:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLITTING_RULE), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=296,
        special_tokens=[PAD, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([text for row in RAGGED for turn in row for text in turn.values()], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, pad_token=PAD, chat_template=TEMPLATE)


def build_model(folder: Path, shape: str, dtype: str) -> Path:
    tokenizer, settings = build_tokenizer(), {"model_type": shape, **SHAPES[shape]}
    heads, kv_heads = settings.pop("heads")
    config = AutoConfig.for_model(
        **settings,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        num_hidden_layers=2,
        intermediate_size=96,
        vocab_size=301,
        max_position_embeddings=512,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = AutoModelForCausalLM.from_config(config)
    # transformers' own start would hide faults: its attention is nearly uniform, its biases 0 and its norms 1.
    random = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        spread = weight.shape[1] ** -0.5 if weight.dim() == 2 else 0.2
        weight.data.normal_(1.0 if "norm" in name else 0.0, spread, generator=random)
    model.to(DTYPES[dtype]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
