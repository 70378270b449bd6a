import os
import platform
import subprocess
import sys

import torch

from fedlib.store import checkpoints
from fedlib.store.files import atomic_write

KILLED_WRITER = """
import os, pathlib, sys
from fedlib.store.files import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def save(path):
    checkpoints.save(path, checkpoints.Checkpoint({"weights": torch.ones(2)}, []))


def test_saving_clears_a_killed_writers_draft_and_leaves_a_live_ones(tmp_path):
    path = tmp_path / "run.checkpoint"
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=True)
    [abandoned] = tmp_path.iterdir()
    with atomic_write(path) as draft:
        draft.write(b"the last to finish")
        save(path)
        assert not abandoned.exists()
    assert path.read_bytes() == b"the last to finish"


def test_another_machines_draft_is_cleared_only_when_it_is_old(tmp_path):
    draft = tmp_path / f".run.checkpoint.0a0a0a0a.not-{platform.node()}.99999999.tmp"
    draft.touch()
    save(tmp_path / "run.checkpoint")
    assert draft.exists()
    os.utime(draft, (0, 0))
    save(tmp_path / "run.checkpoint")
    assert not draft.exists()
