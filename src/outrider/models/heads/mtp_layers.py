"""The layers for multi-token prediction that follow a model's last one, as a head."""

from dataclasses import replace

from outrider.core.inventory import Inventory
from outrider.core.ops import FINAL_STATE, Rotation
from outrider.models.binding import Naming, bind
from outrider.models.heads.chain import FIRST_POSITION, Mtp
from outrider.models.heads.fit import Host, Needs, require_fit
from outrider.models.heads.model import HeadModel
from outrider.models.heads.parts import HeadLayer
from outrider.models.heads.readout import Readout
from outrider.models.registry import read_family
from outrider.weights.checkpoint import Checkpoint
from outrider.weights.tensor import StoredTensor

_MTP_MODULES = {
    "layers.#.enorm": "enorm",
    "layers.#.hnorm": "hnorm",
    "layers.#.eh_proj": "eh_proj",
    "layers.#.shared_head.norm": "out_norm",
    "blk.#.nextn.enorm": "enorm",
    "blk.#.nextn.hnorm": "hnorm",
    "blk.#.nextn.eh_proj": "eh_proj",
    "blk.#.nextn.shared_head_norm": "out_norm",
}
# They repeat the model's own tables.
_MTP_COPIES = (
    *("layers.#.embed_tokens", "layers.#.shared_head.head"),
    *("blk.#.nextn.embed_tokens", "blk.#.nextn.shared_head_head"),
)


def has_mtp(checkpoint: Checkpoint) -> bool:
    """A config may announce layers that its checkpoint was saved without."""
    _, family, naming, checkpoint = read_family(checkpoint)
    spec = family.spec()
    return bool(spec.spare_layers and _of_layer(checkpoint, naming, spec.layers))


def build_mtp(checkpoint: Checkpoint, host: Host) -> HeadModel:
    """The first spare layer makes every guess."""
    _, family, naming, checkpoint = read_family(checkpoint)
    spec = family.spec()
    number, target = spec.layers, host.decoder
    needs = Needs(spec.hidden_size, spec.hidden_size, number, (), spec.vocab_size)
    require_fit(checkpoint.name, needs, host)
    mixture = spec.mixture and replace(spec.mixture, layers=(number,))
    spec = replace(spec, mixture=mixture, spare_layers=0)
    rotation = spec.rope.rotation(None) if spec.rope else Rotation()
    layer = HeadLayer(spec, rotation, number, inputs=spec.hidden_size, first=FIRST_POSITION)
    head = Mtp(
        layers=(layer,),
        taps=(FINAL_STATE,),
        embedding=target.embedding,
        output=target.output,
        borrowed=(target.embedding, target.output),
        max_positions=target.max_positions,
        output_norm=layer.name("out_norm"),
        feeds_normed=True,
    )
    naming = replace(naming.plus(_MTP_MODULES), unused=naming.unused + _MTP_COPIES)
    own = replace(checkpoint, tensors=_of_layer(checkpoint, naming, number))
    tensors = bind(own, naming, spec, Inventory.of_head(head).weights())
    readout = Readout(vocab_size=target.vocab_size, logit_count=target.vocab_size)
    return HeadModel("MTP", head, tensors, readout)


def _of_layer(checkpoint: Checkpoint, naming: Naming, number: int) -> dict[str, StoredTensor]:
    tensors = checkpoint.tensors.items()
    return {name: each for name, each in tensors if naming.address(name).numbers[:1] == [number]}
