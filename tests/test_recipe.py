import copy
import json
import pickle
from dataclasses import asdict, replace

import pytest

import fedlib as fl

from support import blobs

TABLE = blobs(sizes=(320, 320), shape=(4,))


@pytest.mark.parametrize(
    ("recipe", "rate"),
    [
        (replace(fl.Recipe(), optimiser="adam"), 0.001),
        (replace(fl.Recipe(optimiser="adam"), optimiser="sgd"), 0.05),
        (replace(fl.Recipe(learning_rate=0.05), optimiser="adam"), 0.05),
        (fl.Recipe(optimiser="adam", learning_rate=fl.Recipe().learning_rate), 0.05),
    ],
)
def test_a_default_follows_the_other_settings_and_a_given_one_stays(recipe, rate):
    assert recipe.learning_rate == blobs().resolve(recipe).learning_rate == rate


@pytest.mark.parametrize("keep", [replace, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_copies_know_what_was_given(keep):
    assert keep(fl.Recipe(rounds=60, augment=True)).given == {"rounds": 60, "augment": True}


def test_its_dict_holds_plain_values():
    values = asdict(fl.Recipe())
    assert list(map(type, values.values())) == list(
        map(type, json.loads(json.dumps(values)).values())
    )


def test_a_table_gets_its_own_defaults_but_for_what_is_given():
    usual = TABLE.resolve()
    assert (usual.model, usual.local_steps, usual.given) == ("ensemble", 10, {})
    assert TABLE.resolve(usual) == usual
    given = TABLE.resolve(replace(usual, rounds=60, local_epochs=5, batch_size=50))
    assert (given.rounds, given.patience, given.local_steps, given.batch_size) == (
        60,
        None,
        None,
        50,
    )
    assert TABLE.resolve(replace(usual, model="mlp")) == fl.Recipe("mlp", metric=usual.metric)
