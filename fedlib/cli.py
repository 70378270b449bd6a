"""The `fedlib` command. Commands import what they need, so that `--help` answers at once."""

import dataclasses
import functools
import inspect
import json
import runpy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fedlib as fl
from fedlib.errors import Diverged, InputError, check_choice
from fedlib.recipe import Recipe
from fedlib.specs import scalar

KEYWORD_ONLY = inspect.Parameter.KEYWORD_ONLY
PLAIN: dict[str, Any] = {"rich_markup_mode": None, "no_args_is_help": True}
app = typer.Typer(help=fl.__doc__, add_completion=False, pretty_exceptions_enable=False, **PLAIN)
catalogue_app = typer.Typer(help="Build or extend the catalogue of known federations.", **PLAIN)
app.add_typer(catalogue_app, name="catalogue")

SPLIT_HELP = (
    "iid, dirichlet:0.5, client-dirichlet:0.5, labels:2, quantity:0.5, noise:0.1, or a sum such as "
    "labels:2+noise:0.1. By default the data's own clients, or iid if it names none."
)
ALGORITHM_HELP = (
    "Such as feddyn:alpha=0.1 or robust+moon. By default fedavg, or for tables fedadam."
)
RECIPE_HELP = {
    "model": "ensemble, linear, mlp, cnn, small-cnn, resnet18 or resnet34; with options, "
    "resnet18:width=16,kernel=7. auto is cnn for images and ensemble for tables. ensemble and "
    "linear have defaults of their own.",
    "patience": "Stop ensemble or linear after so many rounds with no gain in validation.",
    "local_steps": "In place of --local-epochs.",
    "optimiser": "sgd, adam or adamw.",
    "learning_rate": "For Adam the default is 0.001.",
    "clip_norm": "0 turns clipping off.",
    "participation": "The share of clients in a round.",
    "augment": "Crop and flip.",
    "precision": "auto, float32 or bfloat16.",
    "schedule": "constant or cosine.",
    "metric": "accuracy, balanced_accuracy or auc. auto is balanced where classes are uneven.",
}
LabelColumn = Annotated[str | None, Option(help="If not `label`, `target` or `class`.")]
ClientColumn = Annotated[str | None, Option(help="If not `client` or `client_id`.")]
GroupColumn = Annotated[str | None, Option(help="People's ids: each one's rows stay together.")]
Ignore = Annotated[list[str] | None, Option(help="A column to leave out; repeat for more.")]
Categories = Annotated[list[str] | None, Option(help="A column whose numbers are codes.")]
Layout = Annotated[str | None, Option(help="The outer folders are: classes or clients.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
OwnCatalogue = Annotated[Path | None, Option(help="A file of your own entries.")]
Scheduler = Annotated[str | None, Option(help="A Dask scheduler's address, to train there.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default a GPU if there is one.")]
Candidates = Annotated[list[str] | None, Option("--candidate", help="Repeat for each algorithm.")]


def read_federation(
    data: Annotated[
        str, Argument(help="digits, cifar10, cifar100, mini-imagenet, heart, or a path.")
    ],
    split: Annotated[str | None, Option(help=SPLIT_HELP)] = None,
    clients: Annotated[int | None, Option(help="10, unless the data names its own.")] = None,
    label_column: LabelColumn = None,
    client_column: ClientColumn = None,
    group_column: GroupColumn = None,
    ignore: Ignore = None,
    categories: Categories = None,
    schema: Annotated[Path | None, Option(help="A file that says what each column is.")] = None,
    layout: Layout = None,
    classes: Annotated[int | None, Option(help="Keep this many classes.")] = None,
    size: Annotated[int | None, Option(help="Keep this many training samples.")] = None,
    test_size: Annotated[str | None, Option(help="Keep this many test samples, or all.")] = None,
    image_size: Annotated[int | None, Option(help="Resize images to this side.")] = None,
    attack: Annotated[str | None, Option(help="sign:share=0.2 or labels:share=0.2.")] = None,
    seed: int = 0,
) -> "fl.Federation":
    partition = fl.partition.parse(split or "by-id")
    source = fl.load(  # once here, and not again by each step that follows
        data,
        classes=classes,
        size=size,
        test_size=scalar(test_size) if test_size else None,
        image_size=image_size,
        label_column=label_column,
        client_column=client_column,
        group_column=group_column,
        ignore=ignore or (),
        categories=categories or (),
        schema=schema,
        layout=layout,
        seed=seed,
    )
    if split is None and source.clients is None:
        warnings.warn("the data names no clients, so it is split IID; see --split", stacklevel=1)
        partition = fl.partition.IID()
    attacking = fl.Attack.parse(attack) if attack else None
    return fl.Federation(source, partition, clients, seed, attack=attacking)


def recipe_option(field: dataclasses.Field) -> inspect.Parameter:
    """The option for one of `Recipe`'s settings. It is None unless the user gives it."""
    kind: Any = str if field.name == "model" else field.type
    text = RECIPE_HELP.get(field.name, "")
    if field.default is not None:
        text += f"  [default: {field.default}]"
    annotation = Annotated[kind | None, Option(help=text.strip(), show_default=False)]
    return inspect.Parameter(field.name, KEYWORD_ONLY, default=None, annotation=annotation)


def read_recipe(**options: Any) -> Recipe:
    given = {name: value for name, value in options.items() if value is not None}
    if given.get("clip_norm") == 0:
        given["clip_norm"] = None
    return Recipe(**given)


def with_work_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that describe its first two parameters: federation and recipe."""
    of_federation = inspect.signature(read_federation).parameters
    of_recipe = {field.name: recipe_option(field) for field in dataclasses.fields(Recipe)}
    own = list(inspect.signature(command).parameters.values())[2:]

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        recipe = read_recipe(**{name: options.pop(name) for name in of_recipe})
        federation = read_federation(**{name: options.pop(name) for name in of_federation})
        command(federation, recipe, **options)

    listed = [*own, *of_federation.values(), *of_recipe.values()]
    parameters = [parameter.replace(kind=KEYWORD_ONLY) for parameter in listed]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def show(
    found: "fl.Recommendation | fl.Search", federation: "fl.Federation", as_json: bool
) -> None:
    if as_json:
        print(json.dumps(found.to_json(), indent=2))
    else:
        print(f"{federation}\n\n{found.findings()}\n")
        print(f"Train it by `fedlib train` with the same options and {found.options}")


@app.command()
@with_work_options
def recommend(
    federation: "fl.Federation",
    recipe: Recipe,
    verify: Annotated[bool, Option("--verify", help="Train the shortlist too.")] = False,
    as_json: Json = False,
    candidates: Candidates = None,
    method: Annotated[str, Option(help="forest, or paper for the published rule.")] = "forest",
    catalogue: OwnCatalogue = None,
    scheduler: Scheduler = None,
    device: Device = None,
) -> None:
    """Say which algorithm to train a federation with, from ten rounds of FedAvg."""
    found = fl.recommend(
        federation,
        recipe,
        candidates or None,
        method=method,
        catalogue=catalogue,
        verify=verify,
        seed=federation.seed,
        executor=scheduler,
        device=device,
    )
    show(found, federation, as_json)


@app.command()
@with_work_options
def search(
    federation: "fl.Federation",
    recipe: Recipe,
    budget: Annotated[float, Option(help="The cost, in full runs.")] = 6,
    as_json: Json = False,
    candidates: Candidates = None,
    catalogue: OwnCatalogue = None,
    plot: Annotated[Path | None, Option(help="An image file to draw the trials in.")] = None,
    scheduler: Scheduler = None,
    device: Device = None,
) -> None:
    """Choose an algorithm and its settings. If it is stopped, the same command goes on."""
    found = fl.search(
        federation,
        recipe,
        candidates or None,
        budget,
        catalogue=catalogue,
        seed=federation.seed,
        executor=scheduler,
        device=device,
    )
    show(found, federation, as_json)
    if plot:
        fl.plots.trials(found).savefig(plot, dpi=150)


@app.command()
@with_work_options
def train(
    federation: "fl.Federation",
    recipe: Recipe,
    algorithm: Annotated[str | None, Option(help=ALGORITHM_HELP)] = None,
    out: Annotated[Path | None, Option(help="By default a new folder under runs/.")] = None,
    baselines: Annotated[bool, Option("--baselines", help="Report what joining gains.")] = False,
    device: Device = None,
) -> None:
    """Train, and save the model. The same command resumes, and with more --rounds goes on."""
    from fedlib.display import as_csv
    from fedlib.runs import folders, saving
    from fedlib.store.files import atomic_write

    recipe = federation.resolve(recipe)
    chosen = fl.algorithms.resolve(algorithm or fl.algorithms.default_for(federation, recipe))
    work = (federation, chosen, recipe, federation.seed)
    folder = folders.choose(work, out)
    if saving.is_finished(folder, work) and not baselines:
        print(f"This run is finished, and saved in {folder}")
        return
    if federation.source.is_table:  # its display says how the columns were read
        print(f"{federation.source!r}\n")
    run = folders.train_into(folder, work, device)
    print(run)
    if baselines:
        table = fl.report(
            run, folder / "report.html", checkpoint=folder / "baselines", device=device
        )
        with atomic_write(folder / "baselines.csv") as file:
            file.write(as_csv(table.reset_index()).encode())
        print(f"\n{table!r}\n\nThe report is {folder / 'report.html'}")
    print(f"Saved the model, its history and each client's scores in {folder}")


@app.command()
def schema(
    data: Annotated[Path, Argument(help="A table, or a folder of them.")],
    out: Annotated[Path, Option(help="The TOML file to write.")] = Path("schema.toml"),
    label_column: LabelColumn = None,
    client_column: ClientColumn = None,
    group_column: GroupColumn = None,
    ignore: Ignore = None,
    categories: Categories = None,
    layout: Layout = None,
) -> None:
    """Infer what each column is, and write that down to be read, edited and sent to other sites."""
    from fedlib.data import readers
    from fedlib.data.names import Reading
    from fedlib.data.tables import reading as tables

    if out.exists():
        raise InputError(
            f"{out} exists, and may have been edited; remove it, or give another --out"
        )
    reading = Reading(
        label_column=label_column,
        client_column=client_column,
        group_column=group_column,
        ignore=ignore or (),
        categories=categories or (),
        layout=layout,
    )
    opened = tables.open_files(data, readers.table_files(data), reading)
    inferred = tables.infer(opened, reading)
    inferred.save(out)  # before it is tried, as a line in it may be what settles a doubt
    print(f"Wrote {out}", flush=True)
    tables.read(opened, Reading(schema=inferred))


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A folder that `fedlib train` saved.")],
    file: Annotated[Path, Argument(help="A table, an image, or a folder of images.")],
    out: Annotated[Path | None, Option(help="The CSV to write. By default it is printed.")] = None,
    client: Annotated[str | None, Option(help="Whose model, if it is personalised.")] = None,
) -> None:
    """Write each sample's predicted class, and each class's probability, as CSV."""
    from fedlib.display import as_csv
    from fedlib.store.files import atomic_write

    if out and out.exists() and out.samefile(file):
        raise InputError(f"--out would overwrite {file}")
    text = as_csv(fl.load_model(run).predictions(file, client))
    if out is None:
        print(text, end="")
        return
    with atomic_write(out) as written:
        written.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))  # as Excel needs


@app.command()
def notebooks(
    names: Annotated[list[str] | None, Argument(help="Such as 02 04. By default all.")] = None,
    scale: Annotated[
        str | None, Option(help="study (recorded), demo (digits) or paper (train what is missing).")
    ] = None,
    fresh: Annotated[bool, Option("--fresh", help="Ignore the records and train again.")] = False,
    scheduler: Scheduler = None,
    parameter: Annotated[list[str] | None, Option("-p", help="Any other: NAME=VALUE.")] = None,
    folder: Path = Path("notebooks"),
) -> None:
    """Run the notebooks and redraw the figures. Another scale, or --fresh, writes to output/."""
    from fedlib.notebooks import run

    given = {"scale": scale, "fresh": fresh, "scheduler": scheduler}
    parameters: dict[str, Any] = {name: value for name, value in given.items() if value}
    for name, _, value in (item.partition("=") for item in parameter or ()):
        parameters[name] = scalar(value)
    for path in run(folder, names or (), parameters):
        print(path, flush=True)


@catalogue_app.command()
def build(
    out: Annotated[Path, Argument(help="The file to write, or to add to.")],
    scale: Annotated[
        str, Option(help="study or real (as shipped), or paper (full size).")
    ] = "study",
    results: Annotated[Path | None, Option(help="Records. By default data/results.")] = None,
    scheduler: Scheduler = None,
    folder: Annotated[Path, Option(help="The study's notebooks.")] = Path("notebooks"),
) -> None:
    """Add the standard entries to a catalogue, from records, training those that are missing."""
    from fedlib.selection import cataloguing

    check_choice("scale", scale, ("study", "real", "paper"))
    design = folder / "catalogue_study.py"
    if not design.exists():
        raise InputError(f"{design} is not here; run this in the repository, or use --folder")
    sys.path.insert(0, str(folder))
    listed = runpy.run_path(str(design))["jobs"](scale)
    catalogue = cataloguing.add(out, listed, results=results, executor=scheduler, any_copy=True)
    print(f"{out}: {catalogue}")


@catalogue_app.command()
@with_work_options
def add(
    federation: "fl.Federation",
    recipe: Recipe,
    to: Annotated[Path, Option(help="Your catalogue file.")] = Path("catalogue.json"),
    scheduler: Scheduler = None,
    device: Device = None,
) -> None:
    """Train every candidate on a federation, and add it to your own catalogue."""
    print(f"{to}: {fl.add_to_catalogue(to, federation, recipe, executor=scheduler, device=device)}")


def main() -> None:
    def one_line(kind: str, message: object) -> None:
        print(f"{kind}: {' '.join(str(message).split())}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: one_line("note", message)
        try:
            app()
        except (InputError, Diverged, OSError) as error:
            one_line("error", error)
            sys.exit(1)
