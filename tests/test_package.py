import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fedlib
from fedlib import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

UNTOUCHED = """
import random, sys, warnings
import matplotlib, numpy, torch

def state():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
        torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic,
        torch.get_float32_matmul_precision(), torch.is_grad_enabled(),
        numpy.random.get_state()[1].tolist(), numpy.geterr(), numpy.get_printoptions(),
        random.getstate(), {k: v for k, v in dict.items(matplotlib.rcParams)},
    )

before = state()
from fedlib import *
assert state() == before
assert not {"papermill", "distributed", "nbformat"} & set(sys.modules)
"""


def test_importing_everything_changes_no_global_state():
    done = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def examples(page, language):
    """The page's code blocks, but for those that need a cluster or the reader's files."""
    pattern = rf"(<!-- not run -->\n)?```{language}\n(.*?)```"
    found = re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
    return [code for skipped, code in found if not skipped]


@pytest.mark.filterwarnings("ignore:no test set")
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_the_docs_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for code in examples(page, "python"):
        exec(code, scope)
    # Whatever an example trains must have learnt something, and whatever it sweeps must be done.
    for value in scope.values():
        if isinstance(value, fedlib.Run):
            assert value.score > 1.2 / value.federation.dataset.classes
        if isinstance(value, pd.DataFrame) and "status" in value:
            assert set(value["status"]) == {"done"}


COMMANDS = [
    line
    for page in PAGES
    for code in examples(page, "sh")
    for line in code.splitlines()
    if re.match(r"fedlib .*\bdigits\b", line)
]


@pytest.mark.parametrize("line", dict.fromkeys(COMMANDS))
def test_the_docs_commands_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", shlex.split(line, comments=True))
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def layers():
    """The rows of docs/architecture.md's table of folders."""
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    return {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)", cell)}


def imports_in(node):
    """The first name after `fedlib` in every import that runs, wherever it stands."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    if isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            yield from re.findall(r"^fedlib\.(\w+)", prefix + alias.name)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


def test_the_import_check_sees_every_form():
    code = "import fedlib.a.b\nfrom fedlib import c, d\ndef f():\n    from fedlib.e import g"
    assert list(imports_in(ast.parse(code))) == ["a", "c", "d", "e"]


def test_imports_point_one_way():
    level = layers()
    for path in set((ROOT / "fedlib").rglob("*.py")) - {ROOT / "fedlib/__init__.py"}:
        own = path.relative_to(ROOT / "fedlib").parts[0].removesuffix(".py")
        used = imports_in(ast.parse(path.read_text("utf-8")))
        assert [name for name in used if level[name] > level[own]] == [], path


def test_private_calls_of_torch_are_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    found = [
        p.name for p in (ROOT / "fedlib").rglob("*.py") if private.search(p.read_text("utf-8"))
    ]
    assert found == ["internals.py"]


@pytest.mark.parametrize("name", ["Client", "Server", "Snapshot", "Upload"])
def test_every_field_that_a_hook_is_handed_is_documented(name):
    kind = getattr(fedlib, name)
    assert re.findall(r"^\s*(\w+): ", kind.__doc__, re.M) == list(kind.__annotations__)
