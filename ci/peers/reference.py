"""What transformers and peft make of the same job, in f32 on the CPU."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from tiny import END, START, Conversation

IGNORED = -100


def load(model: Path | str, adapter: Path | None = None, dtype: Any = torch.float32) -> Any:
    """Fails if the folder lacks a weight or has one too many, of which transformers would only warn."""
    kind = (
        AutoModelForImageTextToText
        if AutoConfig.from_pretrained(model).model_type == "mistral3"
        else AutoModelForCausalLM
    )
    loaded, problems = kind.from_pretrained(model, dtype=dtype, output_loading_info=True)
    if any(problems.values()):
        raise ValueError(f"{model}: {problems}")
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=True).eval() if adapter else loaded


def text_weights(model: Any) -> dict[str, Any]:
    """The parameters of the text model, whether or not that is part of a multimodal one."""
    text = model.get_decoder().named_parameters(prefix="model")
    return {name: weight.detach() for name, weight in [*text, ("lm_head.weight", model.lm_head.weight)]}


def chat_prompt(folder: Path | str, question: str) -> Any:
    turns = [{"role": "user", "content": question}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(
        turns, add_generation_prompt=True, return_dict=False
    )


def greedy(model: Any, prompt: Sequence[int], count: int) -> Any:
    ids = torch.tensor([prompt])
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()


def labelled(tokenizer: Any, row: Conversation) -> dict[str, list[int]]:
    """Puts a row together piece by piece, where lanefuse finds the replies in the rendered whole."""
    ids: list[int] = []
    labels: list[int] = []
    for turn in row:
        is_reply = turn["role"] == "assistant"
        for text, learnt in (f"{START}{turn['role']}\n", False), (turn["content"] + END, is_reply), ("\n", False):
            piece = tokenizer.encode(text)
            ids += piece
            labels += piece if learnt else [IGNORED] * len(piece)
    if ids != tokenizer.apply_chat_template(row, return_dict=False):
        raise ValueError(f"the pieces of {row} do not make up the template's text")
    return {"input_ids": ids, "labels": labels}


def train(
    base: Path, adapter: Path | None, rows: Sequence[Conversation], arguments: Mapping[str, Any], output: Path
) -> list[dict[str, float]]:
    """Runs the Trainer, saves the result in `output`, and returns each step's entry in the log."""
    tokenizer = AutoTokenizer.from_pretrained(base)
    trainer = Trainer(
        model=load(base, adapter),
        args=TrainingArguments(
            **arguments,
            output_dir=str(output),
            train_sampling_strategy="sequential",
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        ),
        train_dataset=[labelled(tokenizer, row) for row in rows],
        data_collator=DataCollatorForSeq2Seq(tokenizer),
    )
    # For a multimodal model, the Trainer would otherwise weigh each batch alike, however many labels it has.
    trainer.model_accepts_loss_kwargs = True
    trainer.train()
    trainer.save_model()
    return [entry for entry in trainer.state.log_history if "loss" in entry]
