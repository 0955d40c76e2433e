"""Tiny random models, built by transformers without a network, and conversations to train them on."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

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
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
PLAIN = {"hidden_size": 64, "heads": (2, 1), "head_dim": 32}
PHI4 = {"model_type": "phi3", "hidden_size": 128, "heads": (2, 1), "pad_token_id": None}
PHI4_MINI = PHI4 | {
    "sliding_window": 1024,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.75,
        "short_factor": [1 + pair / 20 for pair in range(24)],
        "long_factor": [1 + pair / 2 for pair in range(24)],
    },
}
GEMMA3 = {
    "hidden_size": 64,
    "heads": (4, 2),
    "num_hidden_layers": 6,
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 9,
}
GEMMA4: dict[str, Any] = {
    "hidden_size": 64,
    "heads": (4, 2),
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 9,
}
GEMMA4_WITH_TOWER = GEMMA4 | {
    "model_type": "gemma4",
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "position_embedding_size": 4},
    # llama.cpp's converter cuts a Gemma's embedding down to this many rows for our tokenizer.
    "vocab_size": 299,
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 4.0,
}
EXPERTS = {"hidden_size": 64, "heads": (4, 2), "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN35 = {
    "hidden_size": 64,
    "heads": (2, 1),
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    # A head's output can be nearly 0. With the usual epsilon its norm then magnifies bf16's rounding in the gradient.
    "rms_norm_eps": 1e-3,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 128, "heads": (2, 1), "tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"hidden_size": 448, "heads": (7, 1), "tie_word_embeddings": False},
    "qwen3": {"hidden_size": 96, "heads": (4, 2), "tie_word_embeddings": True, "head_dim": 128},
    "qwen2_yarn": PLAIN | {"model_type": "qwen2", "rope_parameters": YARN | {"attention_factor": 1.3}},
    # With a window in its second layer, and settings of YaRN that llama.cpp would not read.
    "qwen3_window": PLAIN
    | WINDOW
    | {"model_type": "qwen3", "max_window_layers": 1, "rope_parameters": YARN | {"beta_fast": 8, "truncate": False}},
    "qwen3moe_window": EXPERTS | WINDOW | {"model_type": "qwen3_moe"},
    "mistral": PLAIN | {"sliding_window": None},
    "mistral_window": PLAIN | {"model_type": "mistral", "sliding_window": 9},
    "ministral3": PLAIN
    | {
        "model_type": "mistral3",
        "text_type": "ministral3",
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
        "tie_word_embeddings": True,
        "pad_token_id": None,
        # The queries grow at every sixteenth position.
        "rope_parameters": YARN
        | {"factor": 32.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.25}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
    },
    "phi4": PHI4,
    # Every row and prompt of the tests takes the first's long factors, and the second's short ones.
    "phi4_mini": PHI4_MINI | {"original_max_position_embeddings": 8},
    "phi4_mini_short": PHI4_MINI | {"original_max_position_embeddings": 256},
    "gemma3": GEMMA3
    | {
        "model_type": "gemma3",
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    # A text model, with a head of its own and a cap.
    "gemma3_plain": GEMMA3
    | {"model_type": "gemma3_text", "tie_word_embeddings": False, "final_logit_softcapping": 4.0},
    "gemma4": GEMMA4
    | {
        "model_type": "gemma4_unified",
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4},
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 4.0,
    },
    # With a v_proj in every layer, a head of its own, and no cap.
    "gemma4_plain": GEMMA4
    | {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "tie_word_embeddings": False},
    # As the 26B-A4B.
    "gemma4_experts": GEMMA4_WITH_TOWER
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 4, "moe_intermediate_size": 32},
    # As the E2B. Two layers attend to the keys and values of the second, and one to those of the third.
    "gemma4_sharing": GEMMA4_WITH_TOWER
    | {"num_hidden_layers": 6, "layer_types": GEMMA4["layer_types"] * 2, "num_kv_shared_layers": 3}
    | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 299},
    "qwen3moe": EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True, "head_dim": 64},
    # With a dense layer, and a router that does not normalise. GGUF has neither.
    "qwen3moe_mixed": EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]},
    # Its rows are whole blocks of every quantised type.
    "qwen3moe_wide": EXPERTS
    | {"model_type": "qwen3_moe", "norm_topk_prob": True, "hidden_size": 256, "moe_intermediate_size": 256},
    "qwen35": QWEN35 | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen35moe": EXPERTS
    | QWEN35
    | {
        "model_type": "qwen3_5_moe",
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 16, "patch_size": 2},
        "shared_expert_intermediate_size": 64,
        # Rounding may swap the last expert for the next, and the delta nets remember that. With four it weighs little.
        "num_experts_per_tok": 4,
    },
    "qwen3next": EXPERTS
    | QWEN35
    | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 64, "num_experts_per_tok": 4},
    # b9222 truncates YaRN's range whatever the file says, so unlike the releases this does too.
    "gpt_oss": {"hidden_size": 64, "heads": (4, 2), "head_dim": 64, "sliding_window": 9, "rope_parameters": YARN}
    | {"num_local_experts": 6, "num_experts_per_tok": 4},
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
# Those with windows, experts or delta nets.
HYBRID_FAMILIES = ["gemma3", "gemma4", "qwen3moe", "qwen35", "qwen35moe"]
# Those that differ from one of the above in a few settings or in the layout of their weights.
VARIANTS = ["mistral", "ministral3", "phi4", "phi4_mini", "qwen3next", "gemma4_experts", "gemma4_sharing", "gpt_oss"]
LONG_VARIANTS = [pytest.param(shape, marks=pytest.mark.long) for shape in VARIANTS]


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
    """A shape with a `vision_config` is saved as a multimodal model."""
    tokenizer = build_tokenizer()
    settings = {"model_type": shape, "num_hidden_layers": 2, "intermediate_size": 96, **SHAPES[shape]}
    model_type, vision = settings.pop("model_type"), settings.pop("vision_config", None)
    settings["num_attention_heads"], settings["num_key_value_heads"] = settings.pop("heads")
    settings = {"vocab_size": 301, "max_position_embeddings": 512} | settings
    settings |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    if text_type := settings.pop("text_type", None):
        settings["model_type"] = text_type
    if vision:
        config = AutoConfig.for_model(model_type, text_config=settings, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    random = torch.Generator().manual_seed(0)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*model.named_parameters(), *scalars]:
        weight.data.normal_(*mean_and_spread(shape, name, weight.shape), generator=random)
    model.to(DTYPES[dtype]).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def mean_and_spread(shape: str, name: str, sizes: Sequence[int]) -> tuple[float, float]:
    """transformers' own start would hide faults: its attention is nearly uniform, its biases 0 and its norms 1."""
    if shape == "gpt_oss" and name.endswith(("_proj", "_proj_bias")):
        # Some gates and ups must pass the limit of 7, and the downs make up for their size.
        return 0.0, 0.02 if name.endswith("down_proj") else 0.4
    if name.endswith("sinks"):
        return 2.0, 1.0
    if len(sizes) > 1:
        return 0.0, sizes[-1] ** -0.5
    is_tied = shape in ("gemma3", "gemma4", "gemma4_experts", "gemma4_sharing", "qwen35", "ministral3")
    if name.endswith("model.norm.weight") and is_tied:
        # Signs at random, or a tied head would only repeat the last token.
        return (-1.0 if shape in ("gemma3", "qwen35") else 0.0), 1.0
    if name.endswith("q_norm.weight") and shape.startswith("gemma4"):
        # Gemma does not scale its scores, so with norms of 1 a query would see one key alone.
        return sizes[0] ** -0.5, 0.2 * sizes[0] ** -0.5
    if name.endswith("router.scale"):
        # Its product is divided by the root of this size, and the logits should differ by about 1.
        return sizes[0] ** 0.5, 0.2 * sizes[0] ** 0.5
    if name.endswith("A_log"):
        # From heads that forget at once to heads that remember the whole prompt.
        return -1.5, 1.5
    is_offset = shape.startswith(("gemma3", "qwen35", "qwen3next")) and "linear_attn" not in name
    return float(("norm" in name and not is_offset) or name.endswith(("layer_scalar", "per_expert_scale"))), 0.2
