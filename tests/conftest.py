import os

import pytest

os.environ["TQDM_DISABLE"] = "1"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for name in ("DATA", "RESULTS", "CACHE"):
        monkeypatch.setenv(f"FEDLIB_{name}", str(tmp_path / f"fedlib-{name.lower()}"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def trained_rounds(monkeypatch):
    """The rounds that this process trains from now on."""
    from fedlib.engine import rounds

    trained, train_round = [], rounds.train_round

    def counted(simulation, *arguments):
        trained.append(simulation.server.round + 1)
        return train_round(simulation, *arguments)

    monkeypatch.setattr(rounds, "train_round", counted)
    return trained
