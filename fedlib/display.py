"""Progress bars and HTML, for terminals and notebooks."""

import html
import os
from collections.abc import Iterable
from typing import Any

import pandas as pd
from tqdm.auto import tqdm


def bar(items: Iterable | None, title: str, show: bool = True, **options: Any) -> tqdm:
    # tqdm's widget ignores this variable, and would be saved in the notebook.
    hidden = not show or bool(os.environ.get("TQDM_DISABLE"))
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
