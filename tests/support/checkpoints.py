"""Tiny random checkpoints, written by transformers."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN = 2
VOCAB_SIZE = 320
CORPUS = (
    "the rider rides ahead of the herd and the herd follows the rider over the river. "
    "when the water is high they wait, and when the water is low they cross together."
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
}


def train_tokenizer(corpus=CORPUS):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 20,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([corpus], trainer)
    return tokenizer


def write_folder(
    folder, *, family="llama", dtype=torch.float32, shard_size="1GB", noise=0.0, **shape
):
    """The embedding has 20 rows of padding. With `noise`, a near copy that makes a fair draft."""
    torch.manual_seed(0)
    unknown = ("num_key_value_heads", "intermediate_size") if family in ("gpt2", "opt") else ()
    fields = {name: value for name, value in (SHAPE | shape).items() if name not in unknown}
    config = transformers.AutoConfig.for_model(family, **fields, pad_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or norms would be all ones and biases all zeros
                parameter += 0.2 * torch.randn_like(parameter)
            parameter += noise * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer += 0.2 * torch.randn_like(buffer)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return add_tokenizer(folder)


def add_tokenizer(folder):
    train_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
