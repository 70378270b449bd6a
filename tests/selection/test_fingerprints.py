import copy
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector

import fedlib as fl
from fedlib.engine.server import ServerHalf
from fedlib.selection.fingerprints import subsets

from support import blobs, normed, plain_loop, small_recipe


def test_equals_brute_force_from_a_federation_and_from_state_dicts(device):
    federation, last = blobs(sizes=(23, 9, 40, 5, 12)), {}
    plain_loop(federation, small_recipe(learning_rate=0.01), after=last.update)
    start = plain_loop(federation, small_recipe(learning_rate=0.01, rounds=2))
    x, y = torch.tensor(federation.dataset.x_test), torch.tensor(federation.dataset.y_test)
    sizes, states = federation.sizes, [model.state_dict() for model in last.values()]

    def measure(subset):
        model, total = copy.deepcopy(start), sum(sizes[i] for i in subset)
        model.load_state_dict(
            {k: sum(states[i][k] * sizes[i] / total for i in subset) for k in states[0]}
        )
        return (model(x).argmax(1) == y).double().mean().item(), F.cross_entropy(model(x), y).item()

    scores = [np.array([*map(measure, itertools.combinations(range(5), n))]) for n in range(1, 6)]
    updates = [
        parameters_to_vector(m.parameters()) - parameters_to_vector(start.parameters())
        for m in last.values()
    ]
    cosines = [F.cosine_similarity(a, b, 0).item() for a, b in itertools.combinations(updates, 2)]
    for found in (
        fl.fingerprint(federation, small_recipe(learning_rate=0.01), rounds=3, device=device),
        fl.fingerprint_from_states(normed(3), states, sizes, x, y, start=start.state_dict()),
    ):
        assert found.variances[0] > 0
        assert found.variances[-1] == 0
        assert found.variances == pytest.approx([s[:, 0].var() for s in scores], abs=1e-9)
        assert found.means == pytest.approx([s[:, 0].mean() for s in scores])
        assert found.losses == pytest.approx([s[:, 1].mean() for s in scores], abs=1e-4)
        assert found.agreement == pytest.approx(np.mean(cosines), abs=1e-4)


def test_subsets_are_all_up_to_the_cap_and_distinct_beyond_it():
    assert subsets(10, 2, 45, seed=0) == list(itertools.combinations(range(10), 2))
    for clients, size, most in [(10, 2, 44), (20, 10, 100)]:
        chosen = subsets(clients, size, most, seed=0)
        assert len({frozenset(subset) for subset in chosen if len(set(subset)) == size}) == most
        assert (
            chosen == subsets(clients, size, most, seed=0) != subsets(clients, size, most, seed=1)
        )


@pytest.mark.parametrize(("clients", "last"), [(10, 10), (30, 20)])
def test_the_last_round_trains_everyone_or_twenty(clients, last, monkeypatch):
    cohorts, cohort = [], ServerHalf.draw_cohort
    monkeypatch.setattr(
        ServerHalf, "draw_cohort", lambda *a: cohorts.append(len(cohort(*a))) or cohort(*a)
    )
    recipe = small_recipe(participation=0.2, local_epochs=1)
    found = fl.fingerprint(blobs(sizes=[4] * clients), recipe, max_subsets=2)
    assert cohorts == [clients // 5] * 9 + [last]
    assert (len(found.variances), len(found.curve)) == (last, 9)


def test_similarity_is_the_cosine_of_the_common_part():
    assert fl.similarity([3, 4], [4, 3, 100]) == pytest.approx(24 / 25)
    assert fl.similarity([1e-9, 2e-9], [1, 2]) == pytest.approx(1)
    with pytest.raises(fl.InputError, match="no direction"):
        fl.similarity([1, 2], [0, 0, 5])


def test_bad_states_are_named():
    model, x, y = normed(3), torch.rand(6, 2, 6, 6), torch.arange(6) % 3
    good = model.state_dict()
    for states, sizes, named in [
        ([good, good], [1], "2 states but 1 sizes"),
        ([good, None], [1, 1], "at least 2"),
        ([good, good], [1, 0], "size of client 1"),
        ([good, {}], [1, 1], "client 1 does not fit"),
        ([good, good | {"0.bias": torch.full([4], torch.nan)}], [1, 1], "client 1 has NaN"),
    ]:
        with pytest.raises(fl.InputError, match=named):
            fl.fingerprint_from_states(model, states, sizes, x, y)
