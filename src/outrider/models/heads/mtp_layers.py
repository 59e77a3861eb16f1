"""Makes a draft head of the multi-token prediction (MTP) layers inside a model's checkpoint."""

from dataclasses import replace

from outrider.api.errors import ModelError
from outrider.models.attention.mla import MultiHeadLatentAttention
from outrider.models.binding import Naming, bind
from outrider.models.families.base import Family
from outrider.models.heads.chain import FIRST_POSITION, Mtp
from outrider.models.heads.fit import HeadRequirements, HeadTarget, require_fit
from outrider.models.heads.model import HeadModel
from outrider.models.heads.parts import HeadLayer, LatentHeadLayer
from outrider.models.heads.readout import Readout
from outrider.models.heads.stream_mtp import build_stream_mtp
from outrider.models.inventory import Inventory
from outrider.models.layer import Layer
from outrider.models.ops import FINAL_STATE
from outrider.models.registry import read_family
from outrider.models.streams import GatedStreamLayer
from outrider.weights.checkpoint import Checkpoint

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
# These modules repeat the model's own tables.
_MTP_COPIES = (
    *("layers.#.embed_tokens", "layers.#.shared_head.head"),
    *("blk.#.nextn.embed_tokens", "blk.#.nextn.shared_head_head"),
)
# Qwen3.5's folders keep these layers apart from the others, and count them from zero.
_APART = "mtp."
_APART_MODULES = {
    "mtp.pre_fc_norm_embedding": "blk.0.enorm.weight",
    "mtp.pre_fc_norm_hidden": "blk.0.hnorm.weight",
    "mtp.fc": "blk.0.eh_proj.weight",
    "mtp.norm": "blk.0.out_norm.weight",
}


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Look for an MTP layer's tensors, since a config may announce layers that were not saved."""
    _, family = read_family(checkpoint)
    _, _, own = _first_mtp_layer(family, checkpoint)
    return bool(own.tensors)


def build_mtp(checkpoint: Checkpoint, host: HeadTarget) -> HeadModel:
    """Build a head in which the first MTP layer drafts every token."""
    _, family = read_family(checkpoint)
    number, naming, own = _first_mtp_layer(family, checkpoint)
    if not own.tensors:
        raise ModelError(f"{checkpoint.name} has no MTP layer")
    target, width, count = host.decoder, family.hidden_size, family.num_hidden_layers
    needs = HeadRequirements(width, width, count, (), family.vocab_size)
    require_fit(checkpoint.name, needs, host)
    readout = Readout(vocab_size=target.vocab_size, logit_count=target.vocab_size)
    if isinstance(layer := replace(family.layer(count), number=number), GatedStreamLayer):
        return HeadModel("MTP", *build_stream_mtp(layer, target, own, naming), readout)
    head = Mtp(
        layers=(_as_head_layer(layer),),
        aux_layers=(FINAL_STATE,),
        embedding=target.embedding,
        output=target.output,
        borrowed=(target.embedding, target.output),
        max_positions=target.max_positions,
        output_norm=layer.name("out_norm"),
        feeds_normed=True,
    )
    tensors = bind(own, naming, Inventory.of_head(head).weights())
    return HeadModel("MTP", head, tensors, readout)


def _as_head_layer(layer: Layer) -> HeadLayer | LatentHeadLayer:
    if not isinstance(layer.attention, MultiHeadLatentAttention):
        return HeadLayer.of(layer, first=FIRST_POSITION)
    attention = replace(layer.attention, first=FIRST_POSITION, exact_key_matrices=False)
    return LatentHeadLayer(**vars(replace(layer, attention=attention)))


def _first_mtp_layer(family: Family, checkpoint: Checkpoint) -> tuple[int, Naming, Checkpoint]:
    """Return the layer's number and naming, and a checkpoint of just its tensors, if any."""
    naming, checkpoint = family.naming_in(checkpoint), family.adapted(checkpoint)
    if _APART in naming.other_parts:
        inner = {_APART + m: held for m, held in naming.modules.items() if "#" in m}
        number, naming = 0, Naming(inner | _APART_MODULES, naming.prefixes)
        names = [n for n in checkpoint.tensors if naming.address(n).module.startswith(_APART)]
        names = [n for n in names if naming.address(n).numbers[:1] in ([], [number])]
    else:
        number = family.num_hidden_layers
        naming = replace(naming.plus(_MTP_MODULES), unused=naming.unused + _MTP_COPIES)
        names = list(checkpoint.tensors) if family.mtp_layers else []
        names = [n for n in names if naming.address(n).numbers[:1] == [number]]
    tensors = {name: checkpoint.tensors[name] for name in names}
    return number, naming, replace(checkpoint, tensors=tensors)
