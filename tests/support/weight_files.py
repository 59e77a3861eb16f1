"""Small files of weights in every format, for tests that read them and run no model."""

import json

import gguf
import numpy as np
import safetensors.torch
import torch

from outrider.weights.locate import open_checkpoint


def opened(model):
    return open_checkpoint(str(model), lambda name, config: None)


def contents(checkpoint):
    return {name: tensor.floats().tolist() for name, tensor in checkpoint.tensors.items()}


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def some_tensors(rows=4):
    generator = torch.Generator().manual_seed(0)
    shapes = {"norm": (32,), "matrix": (rows, 32), "experts": (3, 2, 32), "last": (32,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write_weights(folder, tensors, kind="safetensors", shards=1, **options):
    """A folder with a config. `kind` is safetensors, or zip or stream for a .bin."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    stem, suffix = ("model", "safetensors") if kind == "safetensors" else ("pytorch_model", "bin")

    def save(part, name):
        if kind == "safetensors":
            safetensors.torch.save_file(part, folder / name)
        else:
            torch.save(part, folder / name, _use_new_zipfile_serialization=kind == "zip", **options)

    if shards == 1:
        save(tensors, f"{stem}.{suffix}")
        return folder
    places = {
        name: f"{stem}-{index % shards + 1:05}-of-{shards:05}.{suffix}"
        for index, name in enumerate(tensors)
    }
    for shard in set(places.values()):
        save({name: tensors[name] for name in tensors if places[name] == shard}, shard)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_small_gguf(path, tensors, tokens=3, **options):
    """Returns the files. The `options` are the writer's, such as `split_max_tensors`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_head_count(2)
    writer.add_token_list([f"token number {index}" for index in range(tokens)])
    writer.add_token_types([1] * tokens)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.asarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
