"""Starts the container image, which serves unless its first argument is another command."""

import os
import sys

from outrider.cli.main import run
from outrider.cli.options.help import COMMANDS


def main(port: int = 8000) -> None:
    words = sys.argv[1:]
    if not (words and words[0] in (*COMMANDS, "--version")):
        words = ["serve", *words]
    run(words, os.environ, image_port=port)


if __name__ == "__main__":
    main()
