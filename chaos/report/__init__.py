"""Tell a person what a run showed: in the terminal, and as one HTML page."""

from pathlib import Path

from chaos.checker import Judgement
from chaos.history import FILE_NAME, History
from chaos.report.figures import summarize
from chaos.report.page import render

PAGE_NAME = "report.html"

__all__ = ["PAGE_NAME", "save", "summarize", "write_page"]


def write_page(history: History, judgement: Judgement, path: Path) -> None:
    path.write_text(render(history, judgement), encoding="utf-8")


def save(history: History, judgement: Judgement, folder: Path) -> None:
    """Write the history and its page."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILE_NAME).write_bytes(history.to_bytes())
    write_page(history, judgement, folder / PAGE_NAME)
