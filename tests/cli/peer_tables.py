"""The guides' tables of flags. `python -m tests.cli.peer_tables` writes them anew."""

import re
from itertools import groupby
from pathlib import Path

from outrider.cli.peers import adaptive, llama_cpp, llama_cpp_sampling, vllm, vllm_speculation

GUIDES = Path(__file__).parents[2] / "docs" / "guides"
TABLES = {
    "vllm.md": {
        "flags": vllm.FLAGS,
        "speculation": vllm_speculation.FLAGS,
        "adaptive": adaptive.FLAGS,
        "image": adaptive.IMAGE_VARIABLES,
    },
    "llama-cpp.md": {"flags": llama_cpp.FLAGS, "sampling": llama_cpp_sampling.FLAGS},
}
_PREFIXES = re.compile(r"^\$|--[a-z-]+-config\.")


def table(flags):
    lines = ["| Given | Here |", "|---|---|"]
    for meaning, alike in groupby(flags, lambda flag: flag.meaning):
        names = "; ".join(
            " ".join(f"`{_PREFIXES.sub('', each)}`" for each in flag.spellings) for flag in alike
        )
        lines.append(f"| {names} | {meaning} |")
    return "\n".join(lines)


def guide_with_tables(name):
    def filled(match):
        return f"{match[1]}{table(TABLES[name][match[2]])}\n"

    text, count = re.subn(
        r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*", filled, (GUIDES / name).read_text()
    )
    assert count == len(TABLES[name])
    return text


if __name__ == "__main__":
    for guide in TABLES:
        (GUIDES / guide).write_text(guide_with_tables(guide))
