"""Tiny random embedders and rerankers, written by transformers, and its results for them."""

import json
import string

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import CORPUS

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
    types = {"type_vocab_size": 2 if family == "bert" else 1, "num_labels": 1}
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
    frame = processors.BertProcessing if family == "bert" else processors.RobertaProcessing
    tokenizer.post_processor = frame(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer
