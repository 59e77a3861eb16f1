"""Tiny random checkpoints, written by transformers and by the gguf package."""

import json

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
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


def write_folder(folder, *, dtype=torch.float32, shard_size="1GB", noise=0.0, **shape):
    """The embedding has 20 rows of padding. With `noise`, a near copy that makes a fair draft."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | shape))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or norms would be all ones and biases all zeros
                parameter += 0.2 * torch.randn_like(parameter)
            parameter += noise * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    train_tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": TEMPLATE, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def oracle_logits(folder, tokens):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def write_gguf(path, folder, type_of=lambda name: gguf.GGMLQuantizationType.Q8_0, edit=None):
    """Convert a folder as llama.cpp does. `edit` may change the writer before it writes."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, folder, config.vocab_size)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for source, tensor in load_file(folder / "model.safetensors").items():
        name, values = names.get_name(source, (".weight", ".bias")), tensor.float().numpy()
        if ".attn_q." in name or ".attn_k." in name:
            heads = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = heads.swapaxes(1, 2).reshape(values.shape)
        kind = type_of(name) if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, _encode(values, kind), raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _encode(values, kind):
    if kind != gguf.GGMLQuantizationType.Q6_K:
        return gguf.quantize(values, kind)
    # The package only decodes this type, so the blocks are random, each with a small scale.
    blocks = np.random.default_rng(0).integers(0, 256, (values.size // 256, 210), np.uint8)
    blocks[:, -2:] = np.array([1e-4], np.float16).view(np.uint8)
    return blocks.reshape(len(values), -1)


def _add_tokenizer(writer, folder, rows):
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = description["model"]["vocab"]
    special = {token["id"] for token in description["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = [
        gguf.TokenType.CONTROL if index in special else gguf.TokenType.NORMAL
        for index in range(len(tokens))
    ]
    padding = [f"[PAD{index}]" for index in range(len(tokens), rows)]
    merges = description["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens + padding)
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED] * len(padding))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(END_TOKEN)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    writer.add_chat_template(settings["chat_template"])
