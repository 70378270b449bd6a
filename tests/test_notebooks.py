import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fedlib as fl
from fedlib.notebooks import run

nbformat = pytest.importorskip("nbformat")
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_committed_notebooks_are_executed_and_clean(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    # nbval compares nothing in a cell that was saved unexecuted.
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output.get("name") == "stderr" for cell in cells for output in cell.outputs)
    for trace in ("papermill", "injected-parameters", "jupyter.widget", str(ROOT)):
        assert trace not in path.read_text(encoding="utf-8")


def test_nbval_fails_a_wrong_similarity_formula(tmp_path):
    shutil.copytree(ROOT / "fedlib", tmp_path / "fedlib")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    shutil.copytree(ROOT / "data/results", tmp_path / "data/results")
    source = tmp_path / "fedlib/selection/fingerprints.py"
    right = "np.sqrt((first @ first) * (second @ second))"
    # Dice's coefficient: as plausible as the cosine, and also 1 for equal fingerprints.
    wrong = source.read_text(encoding="utf-8").replace(
        right, "((first @ first + second @ second) / 2)"
    )
    source.write_text(wrong, encoding="utf-8")
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "--nbval",
            "--nbval-current-env",
            "notebooks/04_selection.ipynb",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.search(r"Cell outputs differ\s+Input:\s+\S*def similarities", done.stdout)


@pytest.fixture
def folder(tmp_path):
    new = nbformat.v4.new_code_cell
    cells = [
        new("scale = 'study'\nfresh = False\nloud = False", metadata={"tags": ["parameters"]}),
        new("scale = 'left over'", metadata={"tags": ["injected-parameters"]}),
        new("assert not loud, 'too loud'\nscale"),
    ]
    kernel = {"name": "python3", "language": "python", "display_name": "Python"}
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "notebooks/01_a.ipynb")
    return tmp_path / "notebooks"


def result(path):
    return nbformat.read(path, 4).cells[-1].outputs[0].data["text/plain"]


def test_only_a_successful_default_run_rewrites_a_notebook(folder):
    path = folder / "01_a.ipynb"
    before = path.read_bytes()
    [demo] = run(folder, ["01"], {"scale": "demo"})
    assert (demo, result(demo)) == (folder.parent / "output/demo/01_a.ipynb", "'demo'")
    with pytest.raises(fl.InputError, match="too loud"):
        list(run(folder, [], {"loud": True}))
    assert path.read_bytes() == before
    assert list(run(folder, [], {})) == [path]
    assert result(path) == "'study'"
    assert "papermill" not in path.read_text()


@pytest.mark.parametrize(
    ("names", "parameters", "named"),
    [([], {"scael": "demo"}, "'scale'"), ([], {"scale": "dmeo"}, "'demo'"), (["09"], {}, "01_a")],
)
def test_mistyped_names_are_refused(folder, names, parameters, named):
    with pytest.raises(fl.InputError, match=named):
        list(run(folder, names, parameters))
