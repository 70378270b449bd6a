"""Choosing clients, logging, and counting what is sent."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector as flat

import fedlib as fl
from fedlib.engine.networks import initial_model
from fedlib.engine.rounds import train_round
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, plain_loop, small_recipe, smooth

FEDERATION, RECIPE = blobs(), small_recipe(participation=0.5)
WEIGHTS, BUFFERS, NORM, HEAD = 631, 8, 16, 27  # values in the model, and in two of its layers
MODEL = WEIGHTS + BUFFERS


def choosing(chosen, kind=fl.FedAvg):
    return type("Choosing", (kind,), {"select": lambda *_: chosen})()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, [2 * MODEL] * 3) for name in ("fedavg", "feddyn", "fednova", "fedadam", "moon")),
        ("scaffold", [2 * MODEL + WEIGHTS, 2 * MODEL + 2 * WEIGHTS, 2 * MODEL + 2 * WEIGHTS]),
        ("harmofl", [2 * MODEL + 2] * 3),
        ("fedbn", [2 * (MODEL - NORM)] * 3),
        ("fedper", [2 * (MODEL - HEAD)] * 3),
        ("alone", [0] * 3),
    ],
)
def test_megabytes_count_each_clients_messages_so_far(name, values):
    history = fl.train(FEDERATION, name, RECIPE).history
    assert history["megabytes"].tolist() == pytest.approx(np.cumsum(values) * 2 * 4 / 1e6)


@pytest.mark.parametrize("chosen", [[3, 0, 1], np.array([3, 0, 1]), torch.tensor([3, 0, 1])])
def test_select_may_choose_clients_that_were_not_drawn(chosen, device):
    sent = {}
    with Simulation(FEDERATION, choosing(chosen), RECIPE, 0, Resources(device)) as simulation:
        train_round(simulation, observe=sent.__setitem__)
        expected = (23 * sent[0].weights + 9 * sent[1].weights + 5 * sent[3].weights) / 37
        torch.testing.assert_close(simulation.server.weights, expected)
    assert sent.keys() == {0, 1, 3}


@pytest.mark.parametrize("chosen", [[0, 0], [4], [-1], [0.5], None, 2, "01", [True, False]])
def test_select_must_name_distinct_clients(chosen):
    with pytest.raises(fl.InputError, match="`select` must return"):
        fl.train(FEDERATION, choosing(chosen), RECIPE)


@pytest.mark.parametrize("kind", [fl.FedAvg, fl.FedDyn, fl.FedNova, fl.Scaffold, fl.Robust])
def test_a_round_without_clients_leaves_the_model_as_it_was(kind):
    run = fl.train(FEDERATION, choosing([], kind), RECIPE)
    assert_same_model(run.model, initial_model(RECIPE, FEDERATION.dataset, 0))
    assert run.history["train_loss"].isna().all()
    assert not run.history["megabytes"].any()


class Logging(fl.FedAvg):
    def select(self, server, drawn):
        server.log(clients=len(drawn), draw=np.random.rand())  # noqa: NPY002
        return drawn

    def aggregate(self, server, mean, sums):
        if server.round > 1:
            server.log(step=(mean - server.weights).norm())
        return mean


def test_what_is_logged_reaches_the_history_checkpoints_records_and_plots(tmp_path):
    run = fl.train(FEDERATION, Logging(), RECIPE, checkpoint=tmp_path)
    assert run.history["clients"].tolist() == [2, 2, 2]
    assert run.history["step"].isna().tolist() == [True, False, False]
    assert run.history["draw"].nunique() == 3
    assert fl.train(FEDERATION, Logging(), RECIPE, checkpoint=tmp_path).history.equals(run.history)
    curves = fl.curves(fl.sweep([fl.Job(FEDERATION, Logging(), RECIPE)]))
    assert curves["draw"].tolist() == pytest.approx(run.history["draw"].tolist(), 1e-4)
    assert curves["clients_logged"].tolist() == [2, 2, 2]
    for source in (run, curves):
        [line] = fl.plots.curves(source, x="megabytes", y="step").axes[0].lines
        expected = run.history[["megabytes", "step"]].to_numpy()[1:]
        assert line.get_xydata() == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("hook", "values", "message"),
    [
        ("aggregate", {"accuracy": 1}, "already has 'accuracy'"),
        ("aggregate", {"many": torch.ones(2)}, "single numbers"),
        ("aggregate", {"text": "1"}, "single numbers"),
        ("begin", {"own": 1}, "only the server's hooks"),
    ],
)
def test_what_cannot_be_logged_is_refused(hook, values, message):
    def logs(self, *arguments):
        [server] = [argument for argument in arguments if isinstance(argument, fl.Server)]
        server.log(**values)

    with pytest.raises(fl.InputError, match=message):
        fl.train(FEDERATION, type("Logs", (fl.FedAvg,), {hook: logs})(), RECIPE)


def test_a_hook_can_pass_over_the_clients_samples(device):
    seen = {}

    class Passing(fl.FedAvg):
        def finish(self, client, trained, server):
            x, y = map(torch.cat, zip(*client.batches(), strict=True))
            seen[client.index] = x.cpu(), y.cpu(), client.network(trained)(x).cpu()

    run = fl.train(FEDERATION, Passing(), small_recipe(rounds=1), device=device)
    alone = fl.train(FEDERATION, fl.Alone(), small_recipe(rounds=1), device=device)
    assert_same_model(run.model, fl.train(FEDERATION, "fedavg", run.recipe, device=device).model)
    with pytest.raises(fl.InputError, match="name another model"):
        fl.train(blobs(shape=(4,)), Passing(), device=device)
    for client, rows in enumerate(FEDERATION.indices):
        x, y, logits = seen[client]
        own_x, own_y = (tensor[rows] for tensor in FEDERATION.dataset.tensors[:2])
        order, own_order = (values[:, 0, 0, 0].argsort() for values in (x, own_x))
        assert x[order].equal(own_x[own_order])
        assert y[order].equal(own_y[own_order])
        torch.testing.assert_close(logits, alone.model.of(client)(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("replay", [None, True])
def test_a_hook_can_train_a_second_model(replay, device):
    class Again(fl.FedProx):
        """It sends a model trained without the pull."""

        def correct(self, gradient, weights, terms):
            gradient += terms["pull"] * (weights - terms["anchor"])

        def begin(self, client, server):
            return {"anchor": server.weights, "pull": 1.0}

        def send(self, client, upload, server):
            second = client.train(client.start, {"anchor": server.weights, "pull": 0.0})
            return upload._replace(weights=second.weights, buffers=second.buffers)

    run = fl.train(FEDERATION, Again(), RECIPE, replay=replay, device=device)
    assert_same_model(run.model, fl.train(FEDERATION, "fedavg", RECIPE, device=device).model)


@pytest.fixture(scope="module")
def examples():
    """The classes of docs/algorithms.md."""
    page = (Path(__file__).parents[2] / "docs/algorithms.md").read_text(encoding="utf-8")
    scope = {"__name__": "__main__"}
    for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(re.sub(r"(?m)^.*fl\.train\(.*", "", code), scope)
    return scope


def test_the_docs_ditto_shares_fedavgs_model_and_pulls_each_clients_to_it(examples):
    recipe = small_recipe(model=smooth, participation=0.75, clip_norm=None)
    shared = [initial_model(recipe, FEDERATION.dataset, 0)]
    shared += [plain_loop(FEDERATION, replace(recipe, rounds=rounds)) for rounds in (1, 2, 3)]

    def gradient(local, x, y, round_, **_):
        gap = flat(local.parameters()) - flat(shared[round_ - 1].parameters()).detach()
        (F.cross_entropy(local(x), y) + 2 * gap.square().sum() / 2).backward()

    run = fl.train(FEDERATION, examples["Ditto"](2), recipe)
    assert_same_model(run.model, shared[-1])
    personal = plain_loop(FEDERATION, recipe, gradient=gradient, own=lambda _: True)
    for client, model in enumerate(personal):
        assert_same_model(run.model.of(client), model)


def test_the_docs_fedproto_pulls_features_to_each_classs_mean(examples):
    recipe, prototypes = small_recipe(model=smooth), []
    all_x, all_y = FEDERATION.dataset.tensors[:2]

    def gradient(local, x, y, **_):
        gap = F.mse_loss(local[:-1](x), prototypes[-1][y]) if prototypes else 0
        (F.cross_entropy(local(x), y) + 2 * gap).backward()

    def after(models):
        each = [models[i][:-1](all_x[rows]) for i, rows in enumerate(FEDERATION.indices)]
        features = torch.cat(each).detach()
        prototypes.append(torch.stack([features[all_y == c].mean(0) for c in range(3)]))

    run = fl.train(FEDERATION, examples["FedProto"](2), recipe)
    for client, model in enumerate(plain_loop(FEDERATION, recipe, 0, gradient, after, bool)):
        assert_same_model(run.model.of(client), model)
    assert run.history["megabytes"].iloc[-1] == pytest.approx(5 * 4 * (3 * 8 + 3) * 4e-6)


def test_an_attacker_scales_the_docs_dittos_shared_update(examples):
    attacked, updates = replace(FEDERATION, attack=fl.Attack("sign", 0.5, -3)), []
    recipe = small_recipe(model=smooth)
    for federation in (FEDERATION, attacked):
        with Simulation(federation, examples["Ditto"](), recipe, 0, Resources("cpu")) as simulation:
            w, sent = simulation.server.weights, {}
            train_round(simulation, observe=sent.__setitem__)
        shares = FEDERATION.sizes / FEDERATION.sizes.sum()
        updates.append(torch.stack([sent[i].extras["shared"] - shares[i] * w for i in range(4)]))
    updates[0][attacked.attackers] *= -3
    torch.testing.assert_close(*updates)


def test_the_docs_power_of_choice_takes_the_highest_losses(examples):
    losses = dict.fromkeys(range(4), np.inf)
    algorithm = examples["PowerOfChoice"]()
    with Simulation(FEDERATION, algorithm, small_recipe(), 0, Resources("cpu")) as simulation:
        for _ in range(5):
            sent = {}
            train_round(simulation, observe=sent.__setitem__)
            assert sent.keys() == set(sorted(losses, key=losses.get, reverse=True)[:2])
            losses |= {client: float(upload.loss) for client, upload in sent.items()}
    assert simulation.server.state["losses"].tolist() == list(losses.values())


@pytest.mark.parametrize("spoilt", [None, 2, 3])
def test_the_training_loss_is_the_clients_whatever_send_and_combine_return(spoilt):
    class Careless(fl.FedAvg):
        def send(self, client, upload, server):
            loss = upload.loss * torch.nan if client.index == spoilt else upload.loss
            return upload._replace(samples=1, loss=loss)

        def combine(self, server, uploads):
            return uploads[0]._replace(weights=server.weights)

    with Simulation(FEDERATION, Careless(), small_recipe(), 0, Resources("cpu")) as simulation:
        sent = {}
        loss = train_round(simulation, observe=sent.__setitem__)
    sent.pop(spoilt, None)
    losses = [float(upload.loss) for upload in sent.values()]
    assert loss == pytest.approx(np.average(losses, weights=FEDERATION.sizes[list(sent)]))


@pytest.mark.parametrize("kind", [fl.FedDyn, fl.FedNova])
@pytest.mark.parametrize("hook", ["finish", "aggregate"])
def test_a_subclass_that_may_expect_the_update_in_the_sums_is_told_what_to_do(kind, hook):
    def subclass(*hooks):
        passed_on = {h: lambda *given, h=h: getattr(kind, h)(*given) for h in hooks}
        return type("Mine", (kind,), passed_on)()

    with pytest.raises(fl.InputError, match="Give Mine a `send`"):
        fl.train(FEDERATION, subclass(hook), RECIPE)
    runs = [fl.train(FEDERATION, a, RECIPE) for a in (kind(), subclass(hook, "send"))]
    assert_same_model(*(run.model for run in runs))


@pytest.mark.parametrize(
    ("hooks", "sent"),
    [
        ({}, set()),
        ({"begin": fl.FedProx.begin, "mu": 0, "correct": fl.FedProx.correct}, {"h", "mean"}),
    ],
)
def test_server_only_is_inherited_until_a_clients_hook_is_added(hooks, sent):
    algorithm = type("Mine", (fl.FedDyn,), hooks)()
    with Simulation(FEDERATION, algorithm, RECIPE, 0, Resources("cpu")) as simulation:
        train_round(simulation)
        assert simulation.server_half.begin_round().state.keys() == sent


def test_feddyn_stays_put_in_a_later_round_without_clients():
    class Once(fl.FedDyn):
        def select(self, server, drawn):
            return drawn if server.round == 1 else []

    with Simulation(FEDERATION, Once(), RECIPE, 0, Resources("cpu")) as simulation:
        train_round(simulation)
        before = {name: tensor.clone() for name, tensor in simulation.state.tensors().items()}
        train_round(simulation)
    torch.testing.assert_close(simulation.state.tensors(), before)
