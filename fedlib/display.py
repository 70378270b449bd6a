"""Progress bars, notes and HTML, for terminals and notebooks."""

import functools
import html
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
from tqdm import tqdm


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def _show_warning(as_usual: Callable, message: Warning, *details: Any, **options: Any) -> None:
    """Print the library's own warnings as notes. A notebook would paint them red."""
    raised_in = sys._getframe(2).f_globals.get("__name__", "")  # frame 1 is in `warnings`
    if raised_in.startswith("fedlib.") and type(message) is UserWarning:
        print(f"Note: {message}")
    else:
        as_usual(message, *details, **options)


if in_notebook():
    warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)


class NotebookBar(tqdm):
    """A bar as an output that is rewritten and then emptied. A widget would not survive saving."""

    shown: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        text = {"text/plain": str(self)} if msg is None else {}
        if self.shown is None:
            self.shown = display(text, raw=True, display_id=True)
        else:
            self.shown.update(text, raw=True)


def bar(items: Iterable | None, title: str, show: bool = True, **options: Any) -> tqdm:
    hidden = not show or bool(os.environ.get("TQDM_DISABLE"))
    if in_notebook():
        return NotebookBar(items, title, leave=False, disable=hidden, ncols=90, **options)
    if not sys.stderr.isatty():  # a log gets a line a minute
        options |= {"delay": 60, "mininterval": 60, "maxinterval": 600}
    return tqdm(items, title, leave=False, disable=hidden, **options)


def as_html(*parts: str | pd.DataFrame, **table_options: Any) -> str:
    """Paragraphs and tables, the first in bold, in which users' names stay text."""
    title, *rest = (
        f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.to_html(**table_options)
        for part in parts
    )
    return _without_formulas(f"<b>{title}</b>{''.join(rest)}")


class NamedTable(pd.DataFrame):
    """A DataFrame whose labels a notebook will not typeset."""

    def _repr_html_(self) -> str:
        return _without_formulas(super()._repr_html_() or "")


def _without_formulas(markup: str) -> str:
    # MathJax pairs dollar signs only within one element.
    return markup.replace("$", "<span>$</span>")


def as_csv(table: pd.DataFrame) -> str:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def inert(cell: Any) -> Any:
        formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell)
        return f"'{cell}" if formula and not re.fullmatch(r"[-+]?[\d.]*", cell) else cell

    texts = {name: column.map(inert) for name, column in table.items() if column.dtype.kind == "O"}
    return table.assign(**texts).rename(columns=inert).to_csv(index=False, lineterminator="\n")
