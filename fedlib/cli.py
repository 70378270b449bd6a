"""The `fedlib` command. Commands import what they need, so that `--help` answers at once."""

import functools
import inspect
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fedlib as fl
from fedlib.errors import Diverged, InputError
from fedlib.specs import scalar

PLAIN: dict[str, Any] = {"rich_markup_mode": None, "no_args_is_help": True}
app = typer.Typer(help=fl.__doc__, add_completion=False, pretty_exceptions_enable=False, **PLAIN)
catalogue_app = typer.Typer(help="Build or extend the catalogue of known federations.", **PLAIN)
app.add_typer(catalogue_app, name="catalogue")

SPLIT_HELP = (
    "iid, dirichlet:0.5, client-dirichlet:0.5, labels:2, quantity:0.5, noise:0.1, or a sum such as "
    "labels:2+noise:0.1. By default the data's own clients, or iid if it names none."
)
MODEL_HELP = "cnn, small-cnn, mlp, resnet18 or resnet34; with options, resnet18:width=16,kernel=7."
Scheduler = Annotated[str | None, Option(help="A Dask scheduler's address, to train there.")]
Device = Annotated[str | None, Option(help="cpu or cuda. By default a GPU if there is one.")]
Candidates = Annotated[list[str] | None, Option("--candidate", help="Repeat for each algorithm.")]


def describe_work(
    data: Annotated[str, Argument(help="digits, cifar10, cifar100, mini-imagenet, or a path.")],
    split: Annotated[str | None, Option(help=SPLIT_HELP)] = None,
    clients: Annotated[int | None, Option(help="10, unless the data names its own.")] = None,
    client_column: Annotated[str | None, Option(help="If not `client` or `client_id`.")] = None,
    classes: Annotated[int | None, Option(help="Keep this many classes.")] = None,
    size: Annotated[int | None, Option(help="Keep this many training samples.")] = None,
    image_size: Annotated[int | None, Option(help="Resize images to this side.")] = None,
    model: Annotated[str, Option(help=MODEL_HELP)] = "cnn",
    rounds: int = 60,
    local_epochs: int = 5,
    batch_size: int = 50,
    learning_rate: float = 0.05,
    momentum: float = 0.0,
    weight_decay: float = 1e-3,
    clip_norm: Annotated[float, Option(help="0 turns clipping off.")] = 10.0,
    participation: Annotated[float, Option(help="The share of clients in a round.")] = 1.0,
    augment: Annotated[bool, Option(help="Crop and flip.")] = False,
    precision: Annotated[str, Option(help="auto, float32 or bfloat16.")] = "auto",
    schedule: Annotated[str, Option(help="constant or cosine.")] = "constant",
    standardise: bool = True,
    seed: int = 0,
) -> tuple[Any, Any]:
    """The federation and the recipe that the shared options describe."""
    recipe = fl.Recipe(
        *(model, rounds, local_epochs, batch_size, learning_rate, momentum, weight_decay),
        *(clip_norm or None, participation, augment, precision, schedule, standardise),
    )
    partition = fl.partition.parse(split or "by-id")
    # Read once here, and not again by each step that follows.
    subset: dict[str, Any] = {
        "classes": classes,
        "size": size,
        "image_size": image_size,
        "seed": seed,
    }
    source = fl.load(data, client_column=client_column, **subset)
    if split is None and source.clients is None:
        warnings.warn("the data names no clients, so it is split IID; see --split", stacklevel=1)
        partition = fl.partition.IID()
    return fl.Federation(source, partition, clients, seed), recipe


def with_work_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `describe_work` in place of its first two parameters."""
    shared = inspect.signature(describe_work).parameters
    own = list(inspect.signature(command).parameters.values())[2:]

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        command(*describe_work(**{name: options.pop(name) for name in shared}), **options)

    data, *rest = shared.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (data, *own, *rest)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@app.command()
@with_work_options
def recommend(
    federation: Any,
    recipe: Any,
    verify: Annotated[bool, Option("--verify", help="Train the shortlist too.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    candidates: Candidates = None,
    method: Annotated[str, Option(help="forest, or paper for the published rule.")] = "forest",
    catalogue: Annotated[Path | None, Option(help="A file of your own entries.")] = None,
    scheduler: Scheduler = None,
    device: Device = None,
) -> None:
    """Say which algorithm to train a federation with."""
    answer = fl.recommend(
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
    option = f"--algorithm {fl.algorithms.label(answer.algorithm)}"
    text = f"{federation}\n\n{answer}\nor `fedlib train` with the same options and {option}"
    print(json.dumps(answer.to_json(), indent=2) if as_json else text)


@app.command()
@with_work_options
def train(
    federation: Any,
    recipe: Any,
    algorithm: Annotated[str, Option(help="A name, such as feddyn:alpha=0.1.")] = "fedavg",
    out: Annotated[Path | None, Option(help="By default a new folder under runs/.")] = None,
    device: Device = None,
) -> None:
    """Train; save the model, history and a plot. If it is stopped, the same command resumes."""
    from fedlib import saving
    from fedlib.engine.training import key_of

    work = (federation, fl.algorithms.resolve(algorithm), recipe, federation.seed)
    key = key_of(*work)
    out = out or Path("runs", f"{work[1].name}-{key}")
    saving.check_free(out, key)
    run = fl.train(*work, checkpoint=out, device=device)
    saving.save(run, out)
    (out / f"{key}.checkpoint").unlink(missing_ok=True)
    print(f"{run}\nSaved model.pt, history.csv, history.png and run.json in {out}")


@app.command()
def notebooks(
    names: Annotated[list[str] | None, Argument(help="Such as 02 04. By default all.")] = None,
    scale: Annotated[str | None, Option(help="study (recorded), demo (digits) or paper.")] = None,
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
    out: Annotated[Path, Argument(help="The file to write.")],
    scale: Annotated[str, Option(help="study (as shipped) or paper (full size).")] = "study",
    results: Annotated[Path | None, Option(help="Records. By default data/results.")] = None,
    scheduler: Scheduler = None,
) -> None:
    """Make the standard catalogue from recorded runs, training those that are missing."""
    from fedlib.experiments import cataloguing

    cases = cataloguing.design(scale)
    built = cataloguing.build(cases, results=results, executor=scheduler, any_copy=True)
    built.save(out)
    print(f"{out}: {built}")


@catalogue_app.command()
@with_work_options
def add(
    federation: Any,
    recipe: Any,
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
