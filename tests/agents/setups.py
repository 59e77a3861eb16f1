"""The table of agents, and their pages with its lines filled in."""

import re
import tomllib
from pathlib import Path

SETUPS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
PAGES = Path(__file__).parents[2] / "docs" / "agents"


def page_with_lines(name):
    """The lines are the page's first block."""
    text, block = (PAGES / f"{name}.md").read_text(), f"```sh\n{SETUPS[name]['lines']}```"
    return re.sub(r"```sh\n.*?```", lambda _: block, text, count=1, flags=re.DOTALL)


if __name__ == "__main__":
    for agent in SETUPS:
        (PAGES / f"{agent}.md").write_text(page_with_lines(agent))
