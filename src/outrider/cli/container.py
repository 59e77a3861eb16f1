"""The image's entry point, which serves unless its first argument is another command."""

import os
import sys

from outrider.cli.main import run
from outrider.cli.parsing import COMMANDS
from outrider.cli.settings.gathering import Surroundings


def main(port: int = 8000) -> None:
    words = sys.argv[1:]
    if not (words and words[0] in (*COMMANDS, "--version")):
        words = ["serve", *words]
    # A container's loopback cannot be reached from outside it.
    run(words, Surroundings(os.environ, in_image=True, defaults={"host": "0.0.0.0", "port": port}))


if __name__ == "__main__":
    main()
