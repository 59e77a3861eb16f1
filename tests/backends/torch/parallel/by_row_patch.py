"""Makes a feature's bits in `by_row` independent of its place in the row. It belongs there."""

import inspect

from outrider.backends.torch import by_row

_CHANGES = {
    "matrix @ x[row].clone()": "(matrix * x[row]).sum(dim=1)",
    "_each_row(_ACTIVATIONS[function], x)": "_evenly(_ACTIVATIONS[function], x.float())",
    "functional.silu((inputs[:, : rule.channels] * taps).sum(dim=0))": (
        "_evenly(functional.silu, reduce(torch.add, inputs[:, : rule.channels] * taps))"
    ),
    "functional.softplus(forgetting": "_evenly(functional.softplus, forgetting",
    "writing.sigmoid()": "_evenly(torch.sigmoid, writing)",
}
_ADDED = """
from functools import reduce

def _evenly(function, x):
    padded = functional.pad(x.flatten(), (0, -x.numel() % 64))
    return function(padded)[: x.numel()].view(x.shape)
"""


def patched():
    source, names = inspect.getsource(by_row), {}
    for old, new in _CHANGES.items():
        source = source.replace(old, new)
    exec(source + _ADDED, names)
    return {name: names[name] for name in ("linear", "activate", "gated_delta_rule")}


if __name__ == "__main__":  # outrider.cli.container, with the patch
    from outrider.cli.container import main

    vars(by_row).update(patched())
    main()
