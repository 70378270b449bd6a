import numpy as np
import pytest

import fedlib as fl
from fedlib.partition import IID, ById, ClientDirichlet, Dirichlet, Labels, Noise, Quantity, parse


def federate(labels, split, clients=None, seed=0):
    x = np.zeros((len(labels), 1))
    return fl.Federation(fl.Dataset(x, labels, x, labels), split, clients, seed)


BALANCED = np.arange(4000) % 10


@pytest.mark.parametrize("seed", range(25))
def test_no_sample_is_lost_or_repeated(seed):
    rng = np.random.default_rng(seed)
    classes, clients = rng.integers(2, 12), rng.integers(1, 14)
    labels = rng.permutation(np.repeat(np.arange(classes), rng.integers(40, 300, classes)))
    beta, k = rng.choice([0.5, 2, 50]), rng.integers(-(-classes // clients), classes + 1)
    splits = [IID(), Dirichlet(beta, 1), ClientDirichlet(beta / 50), Labels(k), Quantity(beta, 1)]
    for split in [*splits, Noise(0.1, Labels(k))]:
        federation = federate(labels, split, clients, seed)
        assert sorted(np.concatenate(federation.indices)) == list(range(len(labels)))
        assert len(federation.indices) == clients
        counts = federation.label_counts.to_numpy()
        assert (
            counts == [np.bincount(labels[i], minlength=classes) for i in federation.indices]
        ).all()
        if isinstance(split, IID | ClientDirichlet):
            assert np.ptp(federation.sizes) <= 1
        if isinstance(split, Labels):
            assert ((counts > 0).sum(1) == k).all()
            assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def concentration(split, clients=10):
    """The chance that two of a client's samples share a class, over seeds."""
    counts = np.concatenate([federate(BALANCED, split, clients, s).label_counts for s in range(20)])
    sizes = counts.sum(1)
    return np.mean((counts * (counts - 1)).sum(1) / (sizes * (sizes - 1)))


# With few clients, classes run out before the priors are met.
@pytest.mark.parametrize(("kind", "clients"), [(Dirichlet, 10), (ClientDirichlet, 200)])
@pytest.mark.parametrize("beta", [0.2, 1, 20])
def test_label_skew_has_the_strength_asked_for(kind, clients, beta):
    assert concentration(kind(beta), clients) == pytest.approx(
        (beta + 1) / (10 * beta + 1), rel=0.2
    )


@pytest.mark.parametrize("beta", [1, 10])
def test_quantity_skews_sizes_and_not_labels(beta):
    shares = [federate(BALANCED, Quantity(beta), 10, seed).sizes / 4000 for seed in range(60)]
    assert np.var(shares) == pytest.approx(0.09 / (10 * beta + 1), rel=0.2)
    assert concentration(Quantity(beta)) < 0.115


def test_noise_keeps_the_split_beneath_it():
    noisy, plain = (federate(BALANCED, s, 5) for s in (Noise(0.2, Labels(2)), Labels(2)))
    assert noisy.label_counts.equals(plain.label_counts)
    assert noisy.noise_levels == pytest.approx([0, 0.05, 0.1, 0.15, 0.2])


def test_ids_may_be_names():
    federation = federate([0, 1, 0, 1], ById(["oslo", "lima", "oslo", "oslo"]))
    assert federation.clients == 2
    assert federation.label_counts.loc["oslo"].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("split", "clients", "named"),
    [
        (Labels(11), 10, "lower k"),
        (Labels(2), 4, "raise k or clients"),
        (Labels(10), 500, "lower k or clients"),
        (IID(), 4001, "lower clients"),
        (Quantity(0.5), 100, "raise beta"),
        (ById([0, 1]), None, "2 ids for 4,000 samples"),
        (ById(BALANCED), 3, "clients=3"),
        (ById(), None, "names no clients"),
    ],
    ids=str,
)
def test_an_impossible_split_names_the_setting(split, clients, named):
    with pytest.raises(fl.InputError, match=named):
        federate(BALANCED, split, clients).indices  # noqa: B018


def test_splits_are_read_from_text():
    assert parse("labels:2") == Labels(2)
    assert parse("noise:0.3+Dirichlet:.1,min_size=2") == Noise(0.3, Dirichlet(0.1, 2))
    for text, named in [
        ("label:2", "labels"),
        ("labels:two", "k"),
        ("iid:3", "iid:3"),
        ("iid+iid", "noise"),
    ]:
        with pytest.raises(fl.InputError, match=named):
            parse(text)


def test_the_seed_draws_who_holds_what_with_fewer_clients_than_classes():
    held = [
        fl.Federation("digits", fl.partition.Labels(2), 5, s).label_counts > 0 for s in range(4)
    ]
    assert len({frozenset(map(tuple, table.to_numpy())) for table in held}) == 4
