"""Run the study's notebooks through papermill, leaving nothing of the run but its outputs."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fedlib.errors import InputError, check_choice
from fedlib.store.files import atomic_write

SCALES = ("study", "demo", "paper")


def output_folder(root: Path, scale: str, fresh: bool) -> Path | None:
    """Where a run writes in place of the committed files. None for the defaults."""
    check_choice("scale", scale, SCALES)
    if scale == "study" and not fresh:
        return None
    return root / "output" / (f"{scale}-fresh" if fresh else scale)


def run(folder: Path, names: Sequence[str], parameters: dict[str, Any]) -> Iterator[Path]:
    """Execute the notebooks whose names start with any of `names`, yielding each once saved."""
    try:
        import papermill
    except ImportError as error:
        raise InputError("notebooks need papermill: pip install -r requirements.txt") from error
    chosen = _choose(folder, names)
    for path in chosen:  # papermill would only warn
        for name in parameters:
            check_choice("parameter", name, papermill.inspect_notebook(path))
    scale = parameters.get("scale", "study")
    fresh = parameters.get("fresh", False)
    if fresh not in (True, False):
        raise InputError(f"fresh must be true or false, not {fresh!r}")
    root = folder.resolve().parent
    elsewhere = output_folder(root, scale, fresh)
    if not elsewhere and parameters.keys() - {"scale", "fresh", "scheduler"}:
        elsewhere = root / "output" / scale
    for path in chosen:
        target = elsewhere / path.name if elsewhere else path
        _execute(path, target, parameters, (elsewhere or root) / "figures", elsewhere is not None)
        yield target


def _choose(folder: Path, names: Sequence[str]) -> list[Path]:
    present = sorted(folder.glob("*.ipynb"))
    if not present:
        raise InputError(f"{folder} has no notebooks; run this in the repository, or use --folder")
    starts = tuple(Path(name).name for name in names) or ("",)
    for start in starts:
        if not any(path.name.startswith(start) for path in present):
            check_choice("notebook", start, [path.stem for path in present])
    return [path for path in present if path.name.startswith(starts)]


def _execute(
    source: Path, target: Path, parameters: dict[str, Any], figures: Path, keep_parameters: bool
) -> None:
    import nbformat
    import papermill
    from nbclient.exceptions import DeadKernelError

    def without_injected(cells: list) -> list:
        return [c for c in cells if "injected-parameters" not in c.metadata.get("tags", [])]

    notebook = nbformat.read(source, 4)
    notebook.cells = without_injected(notebook.cells)  # they would outlive the run that set them
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, source.name)
        before = dict(os.environ)
        nbformat.write(notebook, draft)
        os.environ["TQDM_DISABLE"] = "1"  # for the kernel: a saved bar is only clutter
        os.environ["FEDLIB_FIGURES"] = str(figures)  # run by hand, a notebook saves none
        try:
            notebook = papermill.execute_notebook(
                draft, draft, parameters, cwd=str(source.parent), progress_bar=False
            )
        except DeadKernelError as error:
            cells = [c for c in nbformat.read(draft, 4).cells if c.cell_type == "code"]
            number = sum(cell.metadata.papermill.get("start_time") is not None for cell in cells)
            first_line = cells[number - 1].source.partition("\n")[0]
            raise InputError(
                f"{source} is unchanged: its kernel died in cell {number}, `{first_line}`"
            ) from error
        except papermill.PapermillExecutionError as error:
            where = f"{source} stopped in cell {error.exec_count} and is unchanged"
            raise InputError(f"{where}: {error.ename}: {error.evalue}") from error
        finally:
            os.environ.clear()
            os.environ.update(before)
    # papermill answers Ctrl-C by returning the notebook as far as it got.
    if any(cell.metadata.papermill.get("status") != "completed" for cell in notebook.cells):
        raise KeyboardInterrupt
    if not keep_parameters:
        notebook.cells = without_injected(notebook.cells)
    kernel = notebook.metadata.kernelspec
    notebook.metadata = {"kernelspec": kernel, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        tags = cell.metadata.get("tags")
        cell.metadata = {"tags": tags} if tags else {}
    with atomic_write(target) as file:
        file.write(nbformat.writes(notebook).encode() + b"\n")
