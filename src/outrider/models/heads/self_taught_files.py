"""Builds a self-taught head from its folder."""

from outrider.api.errors import ModelError
from outrider.models.binding import Naming, bind
from outrider.models.heads.copying import FEATURES, PATTERNS, CopyMechanism
from outrider.models.heads.fit import HeadRequirements, HeadTarget, require_fit
from outrider.models.heads.model import HeadModel
from outrider.models.heads.readout import Readout
from outrider.models.heads.self_taught import SelfTaughtConfig
from outrider.models.inventory import Inventory
from outrider.models.ops import FINAL_STATE
from outrider.models.specs import Vector
from outrider.weights.checkpoint import Checkpoint

# These are read on the host. The shortlist has the target's token for each of the head's logits.
SHORTLIST, COPY_WEIGHTS, RARITY = "d2t", "copy.weight", "rarity.weight"


def build_self_taught(checkpoint: Checkpoint, host: HeadTarget) -> HeadModel:
    name = checkpoint.name
    config = SelfTaughtConfig.read(name, checkpoint.config)
    needs = HeadRequirements(
        width=config.target.hidden_size,
        borrowed_width=None,
        layers=config.target.num_hidden_layers,
        aux_layers=[layer for layer in config.aux_layers if layer != FINAL_STATE],
        vocab_size=config.target.vocab_size,
    )
    require_fit(name, needs, host, config.target.name)
    head, vocab_size = config.head(host.decoder), config.target.vocab_size
    shortlist = Vector(f"{SHORTLIST}.weight", config.draft_vocab_size)
    on_host = shortlist, Vector(COPY_WEIGHTS, PATTERNS * FEATURES), Vector(RARITY, vocab_size)
    weights = Inventory.of_head(head).weights() | {each.name: each for each in on_host}
    tensors = bind(checkpoint, Naming({}, native=True), weights)
    tokens = tensors[shortlist.name].token_ids(name, vocab_size)
    if not (tokens[1:] > tokens[:-1]).all():
        raise ModelError(f"{name}: the tokens in {SHORTLIST} are not in rising order")
    copy_weights = tensors[COPY_WEIGHTS].floats().reshape(PATTERNS, FEATURES)
    return HeadModel(
        "self-taught",
        head,
        tensors,
        Readout(vocab_size=vocab_size, logit_count=len(tokens), tokens=tokens),
        copying=CopyMechanism(copy_weights, tensors[RARITY].floats()),
    )
