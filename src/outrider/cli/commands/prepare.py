"""`outrider prepare`: the slow part of a first start, ahead of time."""

import sys
from argparse import Namespace

from outrider.core.disk_cache import cache_folder
from outrider.service.preparation import prepare


def run(arguments: Namespace) -> None:
    names = " and ".join(prepare(arguments.settings.config()))
    print(f"Ready: {names}, with the same flags, from {cache_folder()}", file=sys.stderr)
