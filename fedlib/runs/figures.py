"""The figure that is saved with a run."""

from matplotlib.figure import Figure

from fedlib import algorithms, metrics, style
from fedlib.runs.training import Run


def history(run: Run) -> Figure:
    name = algorithms.label(run.algorithm)
    colour = style.line_colours({name: name})[name]
    scored = run.history.dropna(subset=run.metric)
    with style.panels(size=(5.5, 3.3)) as (figure, [ax]):
        [line] = ax.plot(scored["round"], 100 * scored[run.metric], color=colour)
        style.by_round(ax, f"test {metrics.NAMES[run.metric]} (%)")
        style.add_legend(figure, {name: line})
    return figure
