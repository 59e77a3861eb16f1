"""Heads in DeepSpec's layout. It is not on PyPI, so speculators computes their logits."""

import json

from safetensors.torch import save_file

from tests.support.heads import parts

_UNSAVED = ("verifier_", "d2t", "t2d")


def write(folder, target_folder, *, writer, architecture, **options):
    """Write a head with a writer for the speculators layout, and then lay it out anew."""
    head = writer(folder, target_folder, **options)
    model = parts.load_speculator(folder)
    wrapper = json.loads((folder / "config.json").read_text())
    own = ("block_size", "mask_token_id", "markov_rank", "markov_head_type")
    config = wrapper["transformer_layer_config"] | {
        "architectures": [architecture],
        "num_target_layers": parts.load_target(target_folder).config.num_hidden_layers,
        "target_layer_ids": [layer - 1 for layer in model.target_layer_ids],
        **{name: wrapper[name] for name in own if name in wrapper},
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = model.state_dict().items()
    (folder / "model.safetensors").unlink()  # The oracle may have this file mapped.
    save_file(
        {name: tensor.clone() for name, tensor in tensors if not name.startswith(_UNSAVED)},
        folder / "model.safetensors",
    )
    return head
