"""The image's entry point, which serves unless its first argument is another command."""

import os
import sys
from collections.abc import Mapping

from outrider.cli.main import run
from outrider.cli.options.help import COMMANDS
from outrider.cli.peers import llama_cpp
from outrider.cli.settings.effective import Settings
from outrider.cli.settings.gathering import Surroundings


def main(port: int = 8000) -> None:
    words = sys.argv[1:]
    if not (words and words[0] in (*COMMANDS, "--version")):
        words = ["serve", *words]
    run(words, image_surroundings(os.environ, port))


def image_surroundings(environment: Mapping[str, str], port: int) -> Surroundings:
    def defaults(given: Settings) -> dict[str, object]:
        # Whoever names the model in llama.cpp's way expects its port.
        model = given.chosen.get("model")
        replaces_llama_cpp = model and model.origin in llama_cpp.MODEL_SPELLINGS
        # A container's loopback cannot be reached from outside it.
        return {"host": "0.0.0.0", "port": llama_cpp.PORT if replaces_llama_cpp else port}

    return Surroundings(environment, in_image=True, defaults=defaults)


if __name__ == "__main__":
    main()
