"""The planner against the best fixed length, on a recorded noisy machine and held-out text."""

from functools import cache

import pytest

from tests.replay.noisy import NoisyRig
from tests.replay.rig import traces


def speed(rig, texts):
    """Return the tokens in a second of decoding."""
    replies = rig.serve(texts)
    return sum(r.sequence.generated - 1 for r in replies) / sum(r.quiet_decoding for r in replies)


@cache
def best_fixed(drafter, kind):
    """A fixed length heeds no clock, so one run on any stretch of the recording will do."""
    lengths = {"held out": (1, 2, 3), "edit": (3, 5, 8), "grounded": (1, 2, 3)}[kind]
    rigs = (NoisyRig(drafter, fixed=n, lookup=on) for n in lengths for on in (False, True))
    return max(speed(rig, traces(kind)) for rig in rigs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("drafter", "kind"),
    [("model", "held out"), ("head", "held out"), ("model", "edit"), ("model", "grounded")],
)
def test_a_new_server_matches_the_best_fixed_length_and_lookup_alone(drafter, kind, seed):
    texts = traces(kind) * (1 if kind == "held out" else 2)
    planned, fixed = speed(NoisyRig(drafter, seed), texts), best_fixed(drafter, kind)
    lookup = speed(NoisyRig(seed=seed), texts)
    print(f"{planned / fixed:.3f} of the best fixed length, {planned / lookup:.3f} of lookup alone")
    assert planned > 0.98 * fixed
    assert planned > 0.97 * lookup


def test_two_hours_of_requests_bring_no_drift():
    rig, shares = NoisyRig("model", seed=7), []
    while rig.now < 2 * 3600:
        shares.append(speed(rig, traces("held out")) / best_fixed("model", "held out"))
        rig.serve([traces("edit")[len(shares) % 3], traces("grounded")[len(shares) % 3]])
    print(
        f"{min(shares):.3f} to {max(shares):.3f} of the best fixed length, in {len(shares)} rounds"
    )
    assert min(shares) > 0.99
    assert sum(shares) / len(shares) > 1.01


@pytest.mark.parametrize("wall", ["rows", "draft"])
def test_a_seed_that_was_timed_in_a_stall_is_overcome(wall):
    class Misled(NoisyRig):
        def run_pass(self, model, load):
            stalled = load.rows > 2 and model == "target" if wall == "rows" else model == "draft"
            return super().run_pass(model, load) * (1.6 if stalled and not self.is_serving else 1)

        @property
        def is_serving(self):
            return hasattr(self, "engine")

    rig = Misled("model")
    rig.serve(traces("held out")[:6])
    assert speed(rig, traces("held out")) > 0.99 * best_fixed("model", "held out")
