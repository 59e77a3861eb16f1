"""Tiny random embedders and rerankers, written by transformers, and its results for them."""

import json
import re
import string
from contextlib import closing

import gguf
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from outrider.api.config import Config
from outrider.loading.pooling import load_pooling, plan_pooling
from outrider.service.pooling import PoolingService
from tests.support.checkpoints import CORPUS
from tests.support.gguf_files import finish, read_tensors

SPECIAL_TOKENS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
_CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = [
    *SPECIAL_TOKENS,
    *sorted({*_CHARACTERS, *string.punctuation, *filter(str.isalpha, CORPUS.split())}),
    *(f"##{character}" for character in _CHARACTERS),
]
# A head has 26 features and a row 78, so both end inside a vector.
SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 78,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "max_position_embeddings": 402,
    "initializer_range": 0.15,
    "pad_token_id": 1,
}


def write_encoder(folder, task="embed", family="bert", **shape):
    """An embedder pools by the mean, and normalizes."""
    torch.manual_seed(0)
    types = {"type_vocab_size": 1 if "roberta" in family else 2, "num_labels": 1}
    config = transformers.AutoConfig.for_model(family, **SHAPE | types | shape)
    kind = (
        transformers.AutoModel
        if task == "embed"
        else transformers.AutoModelForSequenceClassification
    )
    model = kind.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # or norms would be all ones and biases all zeros
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _wordpiece(family).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {})
    return add_modules(folder) if task == "embed" else folder


def add_modules(folder, kinds=("Pooling", "Normalize"), **pooling):
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds, start=1))]
    modules = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in zip(paths, ("Transformer", *kinds), strict=True)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    return folder


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def library_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def oracle_states(folder, texts):
    """Return the final hidden states of each list of token ids."""
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return [model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in texts]


def oracle_scores(folder, encodings):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    with torch.no_grad():
        pairs = ((torch.tensor([each.ids]), torch.tensor([each.type_ids])) for each in encodings)
        return [model(ids, token_type_ids=types).logits.item() for ids, types in pairs]


def _wordpiece(family):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    frame = processors.RobertaProcessing if "roberta" in family else processors.BertProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_encoder_gguf(
    path, folder, kind=gguf.GGMLQuantizationType.F32, pooling=None, metadata=None
):
    """Convert as llama.cpp does, which drops BERT's pooler and RoBERTa's first positions."""
    config = transformers.AutoConfig.from_pretrained(folder)
    is_nomic, first = config.model_type == "nomic_bert", 2 * ("roberta" in config.model_type)
    architecture = gguf.MODEL_ARCH.NOMIC_BERT if is_nomic else gguf.MODEL_ARCH.BERT
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_causal_attention(False)
    if is_nomic:
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for key, value in (metadata or {}).items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_context_length(config.max_position_embeddings - first)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_token_type_count(config.type_vocab_size)
    if pooling:
        writer.add_pooling_type(pooling)
    writer.add_tokenizer_model("bert")
    words = [t[2:] if t.startswith("##") else f"\u2581{t}" for t in VOCABULARY[5:]]
    writer.add_token_list([*SPECIAL_TOKENS, *words])
    writer.add_token_types([gguf.TokenType.CONTROL] * 5 + [gguf.TokenType.NORMAL] * len(words))
    writer.add_bos_token_id(0)
    writer.add_sep_token_id(2)
    writer.add_unk_token_id(3)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for stored, values in read_tensors(folder).items():
        source = re.sub(r"^(bert|roberta)\.", "", stored)
        source = re.sub(r"^classifier\.(?=weight|bias)", "classifier.out_proj.", source)
        if not source.startswith("pooler"):
            name = names.get_name(source, (".weight", ".bias"))
            values = values[first:] if "position" in name else values
            own = kind if name.startswith("blk") and values.ndim == 2 else kind.F32
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    finish(writer)
    return path


def serving(model, shared=None, **settings):
    config = Config(model=str(model), **{"threads": 1} | settings)
    return closing(PoolingService(load_pooling(config, plan_pooling(config), shared)))
