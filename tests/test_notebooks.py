import os
import re
import shutil
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import matplotlib
import pytest
from bs4 import BeautifulSoup
from IPython.core.error import StdinNotImplementedError

import fedlib as fl
from fedlib.data.builtin import BUILT_IN
from fedlib.notebooks import run

import common
import kernel_study
import pictures
import selection_study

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


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_reader_meets_short_cells_public_names_and_no_assertion(path):
    cells = nbformat.read(path, 4).cells
    code = [cell.source for cell in cells if cell.cell_type == "code"]
    lengths = [len(source.splitlines()) for source in code]
    assert statistics.median(lengths) <= 6
    assert max(lengths) <= 20
    assert not re.search(r"\bassert\b|from fedlib\.(?!partition)", "\n".join(code))
    links = re.findall(
        r"\]\((?!http)([^)#]+)", "\n".join(c.source for c in cells if c.cell_type == "markdown")
    )
    assert [link for link in links if not (path.parent / link).exists()] == []


def test_nbval_fails_a_wrong_similarity_formula(tmp_path):
    shutil.copytree(ROOT / "fedlib", tmp_path / "fedlib")
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    (tmp_path / "data").symlink_to(ROOT / "data")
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
    assert re.search(r"Cell outputs differ\s+Input:\s+\S*similar = paper", done.stdout)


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
    [([], {"scael": "demo"}, "'scale'"), ([], {"scale": "dmeo"}, "'demo'"), (["10"], {}, "01_a")],
)
def test_mistyped_names_are_refused(folder, names, parameters, named):
    with pytest.raises(fl.InputError, match=named):
        list(run(folder, names, parameters))


def test_a_dead_kernel_is_named_and_soon_fails_nbval(folder):
    notebook = nbformat.read(path := folder / "01_a.ipynb", 4)
    notebook.cells.insert(2, nbformat.v4.new_code_cell("import os\nos._exit(1)"))
    nbformat.write(notebook, path)
    with pytest.raises(
        fl.InputError, match="01_a.ipynb is unchanged: its kernel died in cell 2, `import os`"
    ):
        list(run(folder, [], {}))
    shutil.copy(ROOT / "notebooks/conftest.py", folder)
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert "the kernel died" in done.stdout


def test_a_change_with_no_records_is_priced_at_once_and_writes_nothing_committed(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(common, "ROOT", tmp_path)
    before = set(common.RECORDS.iterdir())
    with matplotlib.rc_context():
        study = common.Study()
    with pytest.raises(
        common.NotRecorded,
        match=r"16 of these runs .*cifar10 \(a download of 170 MB\).*hours.*\n.*demo",
    ):
        study.sweep(selection_study.training_jobs("study", ["fedavg", "fedprox"]))
    quick = fl.Job(fl.Federation("digits", fl.partition.IID()), recipe=fl.Recipe("mlp:3", 1, 1))
    assert study.sweep([quick])["status"].tolist() == ["done"]
    assert set(common.RECORDS.iterdir()) == before
    assert len(list(tmp_path.glob("output/*/results/*.json"))) == 1


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """Each attempt to fetch mini-ImageNet. They all fail."""
    attempts = []

    def fetch(folder):
        attempts.append(folder)
        raise ConnectionError("no network")

    entry = BUILT_IN["mini-imagenet"]._replace(fetch=fetch)
    monkeypatch.setitem(BUILT_IN, "mini-imagenet", entry)
    monkeypatch.setenv("FEDLIB_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(common, "ROOT", tmp_path)
    with matplotlib.rc_context():
        yield attempts


@pytest.mark.parametrize(("scale", "fresh"), [("study", True), ("paper", False)])
def test_a_download_is_priced_waits_for_a_yes_and_is_tried_once(
    scale, fresh, downloads, monkeypatch, capsys
):
    study, jobs = common.Study(scale, fresh), kernel_study.experiment("full").tuning()
    monkeypatch.setattr("builtins.input", lambda _: "")
    with pytest.raises(common.NotRecorded, match="Nothing was downloaded"):
        study.sweep(jobs)
    assert re.search(r"3 runs .* 6\.8 GB.* hours on two CPU cores", capsys.readouterr().out)
    assert downloads == []
    monkeypatch.setattr("builtins.input", lambda _: "yes")
    with pytest.warns(match="downloading"), pytest.raises(fl.InputError, match="no network"):
        study.sweep(jobs)
    assert len(downloads) == 1


def test_with_nobody_to_ask_only_the_papers_scale_downloads(downloads, monkeypatch):
    monkeypatch.setattr("builtins.input", Mock(side_effect=StdinNotImplementedError))
    jobs = kernel_study.experiment("small").tuning()
    with pytest.raises(common.NotRecorded, match="6.8 GB.*--scale paper"):
        common.Study(fresh=True).sweep(jobs)
    assert downloads == []
    with pytest.warns(match="downloading"), pytest.raises(fl.InputError, match="no network"):
        common.Study("paper", fresh=True).sweep(jobs)


def test_a_kernel_shows_notes_and_input_errors_plainly():
    sources = [
        "import fedlib as fl\n_ = fl.Dataset([[0.0], [1.0]] * 10, [0, 1] * 10)",
        "import warnings\nwarnings.warn('not from fedlib')",
        "with warnings.catch_warnings(record=True) as caught:\n"
        "    warnings.simplefilter('always')\n"
        "    fl.Dataset([[0.0], [1.0]] * 10, [0, 1] * 10)\n"
        "print(caught[0].message)",
        "fl.Recipe(rounds=0)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    pytest.importorskip("nbclient").execute(notebook, allow_errors=True)
    [note], [other], [caught], [error] = (cell.outputs for cell in notebook.cells)
    text = "no test set was given: 4 of 20 samples are held out as one\n"
    assert (note.name, note.text) == ("stdout", f"Note: {text}")
    assert other.name == "stderr"
    assert caught.text == text
    assert error.traceback == ["InputError: rounds must be a whole number of at least 1, not 0"]


def test_the_slider_needs_no_kernel_to_show_a_figure(monkeypatch):
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    page = BeautifulSoup(pictures.skew_slider((0.1, 10), start=1).data, "html.parser")
    first, second = page.find_all("img")
    assert (first["style"], second["style"]) == ("display: none", "display: block")
    assert first["src"] != second["src"]
    assert "Run this cell" in page.p.text


def test_the_missing_kernel_runs_are_trained_in_order_and_then_shown(tmp_path, monkeypatch):
    demo = kernel_study.experiment("demo")
    tiny = replace(
        demo,
        data=fl.Subset("digits", size=400),
        recipe=replace(demo.recipe, rounds=1),
        rates=(0.1,),
    )
    wanted = tiny.most_wanted_first()
    assert [(j.tags["skew"], j.algorithm.name) for j in wanted[:8:2]] == [
        ("label", "fedavg"),
        ("noise", "fedavg"),
        ("quantity", "fedavg"),
        ("label", "fedprox"),
    ]
    monkeypatch.setattr(kernel_study, "experiment", lambda _: tiny)
    monkeypatch.setattr(common, "RECORDS", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            kernel_study.Experiment,
            "most_wanted_first",
            lambda plan: plan.pairs(kernel_study.CELLS[:2])[:3],
        )
        kernel_study.train_missing(10, results=str(tmp_path))
    with matplotlib.rc_context():
        table = kernel_study.full_size(common.Study())
    assert table["seeds"].tolist() == [1] + ["no record"] * 11
