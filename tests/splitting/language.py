"""Tiny language models, data and trainers' settings, which the cases import in the kernel."""

import random

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

__all__ = [
    "SIZES", "Trainer", "TrainerCallback", "llama", "outcome", "padded", "sentences", "settings", "texts", "tokenizer",
    "with_lora",
]  # fmt: skip
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_WORDS = ["<pad>", "<s>", "</s>", *(f"w{number}" for number in range(47))]


def llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, pad_token_id=0, **options))


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")).double()


def tokenizer(**options):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(_WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    specials = dict(zip(("pad_token", "bos_token", "eos_token"), _WORDS, strict=False))
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, model_input_names=names, **specials, **options)


def texts(count, length=None):
    rows = ([random.randrange(3, 50) for _ in range(length or random.randint(3, 9))] for _ in range(count))
    return [{"input_ids": row, "labels": row} for row in rows]


def sentences(count, *columns):
    from datasets import Dataset, disable_progress_bars

    disable_progress_bars()
    words = {name: ["".join(f" {_WORDS[at]}" for at in row["labels"]) for row in texts(count)] for name in columns}
    return Dataset.from_dict(words)


def padded(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens.masked_fill(tokens == 0, -100)}


def settings(batch=4, accumulation=1, kind=TrainingArguments, **options):
    usual = {"save_strategy": "no", "gradient_checkpointing": False, "use_cpu": True, "bf16": False}
    return kind(
        "out",
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=accumulation,
        num_train_epochs=1,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        logging_steps=1,
        report_to=[],
        **usual | options,
    )


def outcome(trainer):
    """All that a training leaves but its timings. The logs have losses in float32, and some rounded to four digits."""
    logs = [
        {name: value for name, value in log.items() if not name.endswith(("runtime", "second", "_time"))}
        for log in trainer.state.log_history
    ]
    return trainer.model, trainer.state.global_step, trainer.state.best_model_checkpoint, {"roughly": logs}
