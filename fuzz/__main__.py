"""Usage: python -m fuzz TARGET [libFuzzer's flags, such as -max_total_time=600]

Runs for a minute unless told otherwise. An input that fails is saved as crash-* in the working folder.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ring", "scheduler", "coordinator", "ringyard", "fuzz"]):
    from fuzz.targets import TARGETS


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    target = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory(prefix="ringyard-fuzz-") as corpus:
        for number, seed in enumerate(target.seeds()):
            Path(corpus, f"seed-{number}").write_bytes(seed)
        atheris.Setup([sys.argv[0], "-max_total_time=60", "-timeout=10", *sys.argv[2:], corpus], target.check)
        atheris.Fuzz()


main()
