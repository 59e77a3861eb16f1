"""A rank that the first on its machine has started. Its settings come on standard input."""

import json
import os
import sys
from pathlib import Path

from outrider.api.config import Config
from outrider.api.errors import OutriderError
from outrider.backends.torch.parallel.follower import follow

if __name__ == "__main__":
    given = json.load(sys.stdin)
    # The first rank here shows the progress, and hears of any failure over the links.
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115 (it stays open)
    try:
        follow(Config(**given["config"]), given["rank"])
    except OutriderError:
        sys.exit(1)
