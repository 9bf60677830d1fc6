"""The command `ringyard chaos simulate`. Light to import: every `ringyard` command loads it."""

import contextlib
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console

    from chaos.simulation.run import Run

_SEEDS = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_FAILURES_KEPT = 20


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    seeds: Annotated[str, typer.Argument(metavar="[SEEDS]", help="One seed, or a range such as 1-10000.")] = "1-100",
    faults: Annotated[
        str, typer.Option(metavar="KIND,...", help="Use only these faults. By default, each seed chooses a few.")
    ] = "",
    jobs: Annotated[int, typer.Option(min=1, max=256, help="How many processes share the seeds.")] = 1,
    out: Annotated[
        Path, typer.Option(file_okay=False, help="Where a single seed's run, and those that fail, are saved.")
    ] = Path("chaos-runs"),
) -> None:
    """Run a whole cluster in this process, on a virtual clock. One seed always gives the same history.

    Example: ringyard chaos simulate 1-100 --jobs 2
    """
    from rich.console import Console

    numbers, kinds, console = (
        _parse_seeds(seeds),
        _parse_faults(faults),
        Console(highlight=False, markup=False, emoji=False),
    )
    passed = (
        _run_one(numbers[0], kinds, out, console)
        if len(numbers) == 1
        else _run_many(numbers, kinds, jobs, out, console)
    )
    raise typer.Exit(0 if passed else 1)


def _parse_seeds(text: str) -> range:
    match = _SEEDS.fullmatch(text)
    if not match or not (seeds := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise typer.BadParameter(f"{text!r} is neither a seed nor a rising range such as 1-100", param_hint="SEEDS")
    return seeds


def _parse_faults(text: str) -> list[str]:
    from chaos.simulation.faults import FAULTS

    kinds = [kind.strip() for kind in text.split(",")] if text else []
    for kind in kinds:
        if kind not in FAULTS:
            raise typer.BadParameter(f"there is no fault {kind!r}; use {', '.join(FAULTS)}", param_hint="--faults")
    return kinds


def _run_one(seed: int, kinds: list[str], out: Path, console: "Console") -> bool:
    from chaos import report
    from chaos.simulation import run

    result = run.simulate(seed, kinds)
    report.summarize(result.history, result.judgement, console)
    for error in result.errors:
        console.print(f"A replica logged an error, which fails the run:\n{error}", soft_wrap=True)
    console.print(f"Saved in {_save(result, out)}", soft_wrap=True)
    return result.passed


def _run_many(seeds: range, kinds: list[str], jobs: int, out: Path, console: "Console") -> bool:
    from rich.progress import track

    from chaos.simulation.run import sweep

    operations, failed, struck = 0, 0, Counter[str]()
    with contextlib.closing(sweep(seeds, kinds, jobs)) as results:
        for result in track(
            results, "Seeds", len(seeds), console=console, transient=True, disable=not console.is_terminal
        ):
            operations += result.operations
            struck.update(result.faults)
            if run := result.failure:
                failed += 1
                saved = f" ({_save(run, out)})" if failed <= _FAILURES_KEPT else ""
                console.print(f"seed {run.seed}: {run.cause}{saved}", soft_wrap=True)
    console.print(", ".join(f"{count:,} {kind}" for kind, count in sorted(struck.items())))
    totals = f"{operations:,} calls and {struck.total():,} faults"
    console.print(f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed, with {totals}")
    return not failed


def _save(run: "Run", out: Path) -> Path:
    from chaos import report

    folder = out.expanduser() / f"simulation-{run.seed}"
    report.save(run.history, run.judgement, folder)
    (folder / "replicas.log").write_text("".join(f"{line}\n" for line in run.log), encoding="utf-8")
    return folder
