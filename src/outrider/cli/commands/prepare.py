"""`outrider prepare`: the slow part of a first start, ahead of time."""

import sys
from argparse import Namespace

from outrider.loading.prepare import prepare
from outrider.system.disk_cache import cache_folder


def run(arguments: Namespace) -> None:
    names = " and ".join(prepare(arguments.settings.config()))
    print(f"Prepared {names} in {cache_folder()}. Serve with the same flags.", file=sys.stderr)
