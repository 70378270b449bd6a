"""The figures that only the study draws. Those that users want too are in `fl.plots`."""

import base64
import io
import os

import numpy as np
from IPython.display import HTML, Markdown, display
from matplotlib.colors import LogNorm

import fedlib as fl
from fedlib.display import bar
from fedlib.plots import COLOURS, OTHER_COLOURS, panels

import judging
import kernel_study
import selection_study

SLIDER_HINT = "Run this cell to get a slider for β."
# Jupyter strips styles and handlers from a notebook that it does not trust, and leaves the hint.
SLIDER = """<div class="skew-slider">
<style>.skew-slider p {{display: none}} .skew-slider label {{display: block !important}}</style>
<p><em>{hint}</em></p>
<label style="display: none">more skew <input type="range" max="{last}" value="{start}"
  oninput="this.closest('div').querySelectorAll('img').forEach(
    (image, place) => image.style.display = place == this.value ? 'block' : 'none')"> less</label>
{images}
</div>"""


def best_accuracy(runs):
    means = selection_study.scores(runs, "best").groupby(["recipe", "federation"]).mean()
    colours = [COLOURS.get(name.partition(":")[0], "#BB5566") for name in means]
    with panels(1, 2, (4.6, 2.8), sharey=True) as (figure, axes):
        for ax, (recipe, own) in zip(axes, means.groupby("recipe"), strict=False):
            own.droplevel(0).plot.bar(ax=ax, color=colours, rot=0, width=0.8, legend=False)
            for bars in ax.containers:
                ax.bar_label(bars, fmt="%.0f", fontsize=8)
            ax.set(title=f"{recipe} recipe", xlabel="", ylabel="best test accuracy (%)")
        figure.legend(axes[0].containers, means.columns, loc="outside upper center", ncols=6)
    return figure


def settling(by_round, by_tau, between):
    with panels(1, 2, (4.2, 2.8), sharey=True) as (figure, axes):
        labels = ["round", "τ, the subsets scored of each size"]
        for ax, table, label in zip(axes, [by_round, by_tau], labels, strict=True):
            ax.plot(table.index.astype(str), table, "o-", label=list(table))
            ax.axhline(between, color="grey", linestyle="--", label="F1 against F2")
            ax.set(xlabel=label)
        axes[0].set(ylabel="similarity to the last point")
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def skew_and_fingerprint(beta):
    federation = fl.Federation("digits", fl.partition.ClientDirichlet(beta), clients=8)
    found = fl.fingerprint(federation, fl.Recipe("mlp:64"), max_subsets=30, progress=False)
    with panels(1, 3, (3.2, 2.6)) as (figure, (counts, spread, mean)):
        figure.colorbar(
            counts.imshow(federation.label_counts.T, cmap="Blues", aspect="auto", vmin=0),
            label="images",
        )
        counts.set(title=f"ClientDirichlet({beta})", xlabel="client", ylabel="digit")
        spread.plot(range(1, 9), 100 * np.sqrt(found.variances), "o-", clip_on=False)
        spread.set(xlabel="clients averaged", ylabel="deviation of accuracy (points)", ylim=(0, 14))
        mean.plot(range(1, 9), 100 * found.means, "o-")
        mean.set(xlabel="clients averaged", ylabel="mean accuracy (%)", ylim=(0, 100))
    return figure


def skew_slider(betas=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100), start=2):
    """Every figure is drawn beforehand. A widget would die with its kernel, and take them along."""
    if os.environ.get("TQDM_DISABLE"):  # a committed notebook holds one figure
        return display(skew_and_fingerprint(betas[start]), Markdown(f"*{SLIDER_HINT}*"))
    images = []
    for place, beta in enumerate(bar(betas, "Fingerprints")):
        skew_and_fingerprint(beta).savefig(png := io.BytesIO(), format="png")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        shown = "block" if place == start else "none"
        images.append(f'<img src="{source}" alt="β = {beta}" style="display: {shown}">')
    return HTML(
        SLIDER.format(hint=SLIDER_HINT, last=len(betas) - 1, start=start, images="".join(images))
    )


def match_and_transfer(similar, checked):
    with panels(1, 2, (4.6, 3.3)) as (figure, (left, right)):
        for (recipe, name), own in similar.groupby(["recipe", "query"]):
            colour = OTHER_COLOURS[selection_study.QUERIES.index(name)]
            face = colour if recipe == "default" else "none"
            left.scatter(
                own["F1"],
                own["F2"],
                45,
                face,
                edgecolors=colour,
                label=f"{name}, {recipe} recipe",
                clip_on=False,
            )
        left.scatter(
            *selection_study.PUBLISHED_SIMILARITY.T.to_numpy(),
            45,
            "black",
            marker="x",
            label="the paper's F3 and F4",
        )
        span = (similar[selection_study.TARGETS].min(axis=None) - 0.1, 1)
        left.axline((1, 1), slope=1, color="grey", linewidth=0.8)
        left.set(title="The match: F3 belongs below the line, F4 above", xlim=span, ylim=span)
        left.set(xlabel="similarity to F1 (Dirichlet)", ylabel="similarity to F2 (labels)")
        left.legend(loc="lower right", fontsize=8)
        styles = [
            ("regret", "the paper's selector", "#BB5566"),
            ("regret of FedAvg", "always FedAvg", "#333333"),
        ]
        for shift, (column, label, colour) in zip((-0.2, 0.2), styles, strict=True):
            seeds = checked[column].unstack()
            places = np.arange(len(seeds)) + shift
            right.bar(places, seeds.mean(axis=1), 0.38, color=colour, label=label)
            right.plot(
                places,
                seeds,
                "o",
                color="white",
                markeredgecolor="black",
                markersize=3.5,
                clip_on=False,
            )
        right.set_xticks(range(len(seeds)), [f"{name}\n{recipe}" for recipe, name in seeds.index])
        right.set(title="The transfer (a dot is a seed)", ylabel="regret (points)")
        right.legend()
    return figure


def branches(layer):
    kernels = {"×".join(map(str, branch.kernel_size)): branch.weight for branch in layer.branches}
    kernels["folded"] = fl.kernels.fold(layer).weight
    with panels(1, len(kernels), (2, 2.2)) as (figure, axes):
        for ax, (name, kernel) in zip(axes, kernels.items(), strict=True):
            kernel = np.pad(
                kernel.detach()[0, 0],
                [((layer.size - side) // 2,) * 2 for side in kernel.shape[2:]],
            )
            ax.pcolormesh(
                kernel, cmap="Blues", vmin=0, vmax=3.5, edgecolors="lightgrey", linewidth=0.3
            )
            for row, column in np.argwhere(kernel):
                colour = "white" if kernel[row, column] > 1 else "black"
                ax.text(
                    column + 0.5,
                    row + 0.5,
                    f"{kernel[row, column]:.0f}",
                    ha="center",
                    va="center",
                    color=colour,
                )
            ax.set(title=name, aspect="equal")
            ax.axis("off")
    return figure


def receptive_fields(fields):
    with panels(1, len(fields), (3.4, 3)) as (figure, axes):
        for ax, (name, field) in zip(axes, fields.items(), strict=True):
            image = ax.imshow(field + 1e-9, norm=LogNorm(1e-6, 1e-2))
            ax.set(
                title=f"{name}: 90% within {kernel_study.radius(field):.0f} pixels",
                xticks=[],
                yticks=[],
            )
        figure.colorbar(image, label="share of the gradient")
    return figure


def three_skews(runs):
    counts, skews = (
        runs.drop_duplicates("skew")
        .set_index("skew")["record"]
        .map(lambda r: np.array(r["label_counts"])),
        kernel_study.SKEWS,
    )
    disc = 0.25 + 0.5 * (np.hypot(*(np.indices((42, 42)) - 20.5)) < 13)
    noisy = [
        disc + np.random.default_rng(0).normal(0, skews["noise"].sigma * k / 9, disc.shape)
        for k in (0, 4, 9)
    ]
    with panels(1, 3, (3.3, 2.5)) as (figure, (left, middle, right)):
        figure.colorbar(left.imshow(counts["label"].T, cmap="Blues", aspect="auto"), label="images")
        left.set(title=f"label: {skews['label']}", xlabel="client", ylabel="class")
        middle.imshow(np.hstack(noisy), cmap="gray", vmin=0, vmax=1)
        middle.set(title=f"noise: {skews['noise']}", xlabel="client", yticks=[])
        middle.set_xticks([21, 63, 105], [0, 4, 9])
        right.bar(range(10), counts["quantity"].sum(1))
        right.set(title=f"quantity: {skews['quantity']}", xlabel="client", ylabel="images")
    return figure


def gains(table, effects):
    with panels(size=(7, 5.4)) as (figure, [ax]):
        places, below = np.arange(len(table)), np.arange(len(effects)) + len(table) + 0.7
        ax.scatter(
            table["our gain"],
            places,
            color=[COLOURS[name] for _, name in table.index],
            label="ours, one seed",
        )
        ax.scatter(table["the paper's gain"], places, color="grey", marker="x", label="the paper's")
        ax.errorbar(
            effects["gain"],
            below,
            xerr=effects["high"] - effects["gain"],
            fmt="D",
            capsize=3,
            label="mean and 95% interval",
        )
        ax.axvline(0, color="grey", linewidth=0.8)
        ax.set_yticks([*places, *below], [*map(", ".join, table.index), *effects.index])
        ax.set(xlabel="gain from sparse kernels (points of accuracy)", ylim=(below[-1] + 1, -1))
        figure.legend(loc="outside upper center", ncols=3)
    return figure


def costs(table):
    with panels(size=(5, 3)) as (figure, [ax]):
        for (kernels, seeds), marker in zip(
            table.groupby(level=0, sort=False), "osD^", strict=False
        ):
            ax.plot(
                seeds["parameters (millions)"],
                seeds["score (%)"],
                marker,
                label=kernels,
                alpha=0.85,
            )
        ax.set(
            xlabel="parameters (millions)", ylabel="score (%), a mark for each seed", xlim=(0, None)
        )
        figure.legend(loc="outside upper center", ncols=4)
    return figure


def taps(sizes):
    with panels(1, 2, (3.2, 2.7)) as (figure, axes):
        for ax, (name, values) in zip(axes, sizes.items(), strict=True):
            image = ax.imshow(values, cmap="Blues", vmin=0, vmax=np.max(list(sizes.values())))
            ax.set(
                title=f"{name}: centre {kernel_study.centre_over_arms(values):.2f} × the arms",
                xticks=[],
                yticks=[],
            )
        figure.colorbar(image, label="root mean square weight")
    return figure


def _bars(ax, regrets):
    table = judging.summarise(regrets)
    colours = ["#BBBBBB"] * (len(table) - 2) + ["#BB5566", "#004488"]
    spread = [table["mean"] - table["low"], table["high"] - table["mean"]]
    ax.barh(table.index, table["mean"], xerr=spread, color=colours, error_kw={"linewidth": 0.9})
    ax.set_ylim(len(table) - 0.4, -0.6)


def regret(judged):
    with panels(1, len(judged), (2.4, 2.4), sharex=True, sharey=True) as (figure, axes):
        for ax, (name, rows) in zip(axes, judged.items(), strict=True):
            _bars(ax, rows[list(judging.RULES)])
            ax.set(title=name)
        figure.supxlabel(
            "mean regret: points behind the best of six algorithms, with 95% intervals", fontsize=9
        )
    return figure


def search_regret(regrets):
    with panels(size=(7, 2.5)) as (figure, [ax]):
        _bars(ax, regrets)
        ax.set(xlabel="points behind the best of 24 runs, with 95% intervals")
    return figure
