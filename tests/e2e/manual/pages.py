"""The manual's pages, and the commands in them."""

import re
import shlex
from pathlib import Path

REPOSITORY = Path(__file__).parents[3]
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])


def blocks(page: Path, *languages: str) -> list[str]:
    found = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"\\\n\s*", "", text) for language, text in found if language in languages]


def transcript(page: Path) -> list[tuple[str, list[str]]]:
    """Each command after a `$`, with the lines shown below it."""
    steps = []
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ "):
            steps.append((line[2:], []))
        elif line.strip():
            steps[-1][1].append(line)
    return steps


def listed_commands(page: Path) -> list[str]:
    """The calls to Ringyard in blocks that show no output."""
    return [line for line in "".join(blocks(page, "sh", "")).splitlines() if line.startswith(("ringyard ", "curl "))]


def ringyard_calls(page: Path) -> list[list[str]]:
    """The arguments of every call in a block, apart from synopses."""
    lines = [*"".join(blocks(page, "sh")).splitlines(), *(command for command, _ in transcript(page))]
    calls = []
    for line in lines:
        for call in re.findall(
            r"(?:^|[|&;(=] ?)\s*ringyard ((?:'[^']*'|\"[^\"]*\"|\$\([^)]*\)|[^|&;<>)#])+)", line.replace(" 2>", " >")
        ):
            if "[-" not in call:
                calls.append(shlex.split(re.sub(r"\$\([^)]*\)| \.\.\.", "", call)))
    return calls
