"""Code that nobody vouches for does what it would do in a plain loop."""

import random
from dataclasses import dataclass
from functools import partialmethod

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torchvision import transforms
from torchvision.transforms import v2

import fedlib as fl
from fedlib.engine.simulation import Resources, Simulation

from support import assert_same_model, blobs, plain_loop, small_recipe, smooth

FEDERATION = blobs(sizes=(24, 24, 24, 24, 17, 9))


def check(algorithm, model=smooth, device="cpu", loss=None, **changes):
    def gradient(local, x, y, round_, **_):
        (loss(local, x, y, round_) if loss else algorithm.loss(local, x, y, {})).backward()

    recipe = small_recipe(model=model, **changes)
    run = fl.train(FEDERATION, algorithm, recipe, device=device)
    assert_same_model(run.model, plain_loop(FEDERATION, recipe, gradient=gradient))
    return run


def with_loss(loss):
    return type("Own", (fl.FedAvg,), {"loss": lambda _, model, x, y, terms: loss(model, x, y)})()


LOSSES = {
    "class weights": lambda m, x, y: F.cross_entropy(m(x), y, torch.tensor([1.0, 19, 3])),
    "labels as a list": lambda m, x, y: F.cross_entropy(m(x), y) * (1 + y.tolist().count(1)) / 4,
    "a view of the input": lambda m, x, y: F.cross_entropy(m(x.view(len(x), -1)), y),
    "one value in a vector": lambda m, x, y: F.cross_entropy(m(x), y)[None],
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses(name):
    check(with_loss(LOSSES[name]))


def test_what_begin_keeps_in_python_reaches_that_clients_steps():
    now, calls = {}, []

    class Keeping(fl.FedAvg):
        def begin(self, client, server):
            now["scale"] = client.weight * server.round
            calls.append(client.index)
            return {}

        def loss(self, model, x, y, terms):
            return now["scale"] * F.cross_entropy(model(x), y)

    def gradient(local, x, y, client, round_, **_):
        share = FEDERATION.sizes[client] / FEDERATION.sizes.sum()
        (share * round_ * F.cross_entropy(local(x), y)).backward()

    recipe = small_recipe(model=smooth)
    run = fl.train(FEDERATION, Keeping(), recipe, lanes=4)
    assert_same_model(run.model, plain_loop(FEDERATION, recipe, gradient=gradient))
    assert calls == list(range(6)) * 3  # and never for a trial


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.first, self.spare, self.last = nn.Linear(72, 8), nn.Linear(8, 8), nn.Linear(8, classes)

    def forward(self, x):
        return self.last(self.between(self.first(x.flatten(1)).tanh()))


class Unused(Net):
    def between(self, hidden):
        return hidden


class Sometimes(Net):
    def between(self, hidden):
        return self.spare(hidden) if len(hidden) == 8 and hidden[0, 0] > 0 else hidden


class MaxNorm(Net):
    def between(self, hidden):
        self.last.weight.data = torch.renorm(self.last.weight.data, 2, 0, 0.5)
        return self.spare(hidden)


class WarmingUp(Net):
    def between(self, hidden):
        self.calls = getattr(self, "calls", 0) + self.training
        return self.spare(hidden) * min(1, (1 + self.calls) / 5)


@pytest.mark.parametrize("model", [Unused, Sometimes, MaxNorm, WarmingUp])
@pytest.mark.parametrize(
    "changes", [{"momentum": 0.5}, {"optimiser": "adam"}, {"optimiser": "adamw"}, {}], ids=str
)
def test_models(model, changes, device):
    check(fl.FedAvg(), model, device, weight_decay=0.1, **changes)


def test_a_correction_reaches_a_parameter_that_the_loss_does_not():
    class Pushing(fl.FedAvg):
        def correct(self, gradient, weights, terms):
            gradient += 1

    runs = [fl.train(FEDERATION, a, small_recipe(model=Unused)) for a in (Pushing(), "fedprox")]
    pushed, kept = (run.model[-1].spare.bias for run in runs)
    assert (pushed < kept - 0.5).all()


def test_a_loss_may_freeze_layers_as_it_goes():
    def loss(model, x, y):
        model[1].requires_grad_(len(y) == 8)
        return F.cross_entropy(model(x), y)

    check(with_loss(loss), weight_decay=0.1)


def test_gradients_go_where_a_plain_loop_puts_them():
    def two_views(model, x, y):
        F.cross_entropy(model(x / 2), y).backward()
        return F.cross_entropy(model(x), y)

    class Peeking(fl.FedAvg):
        def gradient(self, replica, backward):
            backward()
            return torch.cat([p.grad.flatten() for p in replica.model.parameters()])

    check(with_loss(two_views))
    check(Peeking())


def test_a_hook_that_is_no_plain_function_is_still_a_users():
    def weighted(self, model, x, y, terms, weight):
        return F.cross_entropy(model(x), y, torch.tensor([1.0, weight, 3]))

    check(type("Partial", (fl.FedAvg,), {"loss": partialmethod(weighted, weight=19)})())


@pytest.mark.parametrize("replay", [None, True])
def test_pruning_and_gradient_hooks_hold(replay):
    model = smooth(3)
    prune.l1_unstructured(model[1], "weight", 0.5)
    model[3].weight.register_hook(torch.zeros_like)
    run = fl.train(FEDERATION, "fedavg", small_recipe(model=model, weight_decay=0), replay=replay)
    run.predict(FEDERATION.dataset.x_test)
    assert (run.model[-1][1].weight == 0).float().mean() == 0.5
    assert run.model[-1][3].weight.allclose(model[3].weight)


def test_numpys_seed_means_what_it_does_outside():
    seen = []

    def loss(model, x, y):
        np.random.seed(0)  # noqa: NPY002
        seen.append(np.random.randn())  # noqa: NPY002
        return F.cross_entropy(model(x), y)

    fl.train(FEDERATION, with_loss(loss), small_recipe(rounds=1))
    assert set(seen) == {np.random.RandomState(0).randn()}


class Closing(Net):
    def __init__(self, classes):
        super().__init__(classes)
        self.between = lambda hidden: self.spare(hidden)


class Averaging(Net):
    def __init__(self, classes):
        super().__init__(classes)
        self.spare.requires_grad_(False)

    def between(self, hidden):
        self.spare.bias.data.lerp_(hidden.detach().mean(0), 0.1 * self.training)
        return self.spare(hidden)


@pytest.mark.parametrize(("model", "cause"), [(Closing, "lambda"), (Averaging, "spare.bias")])
def test_what_could_not_train_as_written_is_refused(model, cause):
    with pytest.raises(fl.InputError, match=cause):
        fl.train(FEDERATION, "fedavg", small_recipe(model=model))


def test_a_record_that_rests_on_a_promise_is_served_only_under_it(trained_rounds):
    job = (FEDERATION, "fedavg", small_recipe(model=Unused, rounds=1))
    for replay in (True, True, None, True):
        fl.sweep([job], replay=replay)
    assert trained_rounds == [1, 1]


def test_a_replaced_parameter_is_refused():
    class Replacing(Net):
        def between(self, hidden):
            self.spare.bias = nn.Parameter(self.spare.bias.detach() * 0.9)
            return self.spare(hidden)

    with pytest.raises(fl.InputError, match="Linear.bias was replaced"):
        fl.train(FEDERATION, "fedavg", small_recipe(model=Replacing))


def test_checkpointed_dropout_has_the_same_gradient(device):
    class Dropping(Net):
        def between(self, hidden):
            return F.dropout(self.spare(hidden), 0.5, self.training).tanh()

    class Checkpointed(Dropping):
        def between(self, hidden):
            return checkpoint(super().between, hidden, use_reentrant=len(hidden) == 8)

    runs = [
        fl.train(FEDERATION, "fedavg", small_recipe(model=m), device="cpu")
        for m in (Dropping, Checkpointed)
    ]
    assert_same_model(runs[0].model, runs[1].model)


def test_a_loss_gets_the_whole_output_unless_it_wants_only_logits():
    class Pair(Unused):
        def forward(self, x):
            return super().forward(x), x.mean()

    whole = check(with_loss(lambda m, x, y: F.cross_entropy(m(x)[0], y)), Pair)
    logits = fl.train(FEDERATION, with_loss(lambda m, x, y: F.cross_entropy(m(x), y)), whole.recipe)
    assert_same_model(whole.model, logits.model)


DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": np.random.rand,
    "python": random.random,
}
DRAWING_HOOKS = {
    "begin": lambda draw, client, server: {"scale": draw()},
    "transform": lambda draw, x, terms: x * draw(),
    "loss": lambda draw, model, x, y, terms: F.cross_entropy(model(x), y) * draw(),
    "gradient": lambda draw, replica, backward: backward() * draw(),
    "correct": lambda draw, gradient, weights, terms: gradient * draw(),
    "finish": lambda draw, client, trained, server: {"drawn": draw()},
    "send": lambda draw, client, upload, server: upload._replace(weights=upload.weights * draw()),
    "combine": lambda draw, server, uploads: uploads[int(draw() * len(uploads))],
    "aggregate": lambda draw, server, mean, sums: mean * draw(),
    "scored": lambda draw, server: server.weights * draw(),
    "test_transform": lambda draw, server: nn.Hardtanh(-1, draw()),
    "personal": lambda draw, layers: [list(layers)[draw() > 0.5]],
}


@pytest.mark.parametrize("replay", [None, True])
@pytest.mark.parametrize("hook", DRAWING_HOOKS)
def test_every_hook_is_seeded_in_every_generator(hook, replay, device):
    def run(seed):
        drawn = []

        def draw():
            drawn.append(np.mean([source() for source in DRAWS.values()]))
            return float(drawn[-1])

        kind = type("Drawing", (fl.FedAvg,), {hook: lambda _, *a: DRAWING_HOOKS[hook](draw, *a)})
        recipe = small_recipe(model=smooth, rounds=2)
        fl.train(FEDERATION, kind(), recipe, seed, device=device, replay=replay, stacked=False)
        return sorted(drawn)

    before = random.getstate(), torch.get_rng_state().tolist()
    assert run(0) == run(0) != run(1)
    assert before == (random.getstate(), torch.get_rng_state().tolist())


@dataclass(frozen=True)
class Vouched(fl.FedAvg):
    replayable = True

    def loss(self, model, x, y, terms):
        return F.cross_entropy(model(x), y)


class Retuned(Vouched):
    worth_trying = {}


class Overriding(Vouched):
    def aggregate(self, server, mean, sums):
        return mean


class Mixing(Vouched, type(with_loss(None))): ...


class VouchedNet(Unused):
    replayable = True


class Deeper(VouchedNet):
    def between(self, hidden):
        return self.spare(hidden)


def hooked(classes):
    model = smooth(classes)
    model[1].register_forward_hook(lambda *_: None)
    return model


def own_activation(classes):
    layer = nn.TransformerEncoderLayer(4, 2, 8, activation=lambda x: x, batch_first=True)
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (18, 4)), layer, *smooth(classes))


@pytest.mark.parametrize(
    ("algorithm", "model", "unvouched"),
    [
        (Vouched(), smooth, ()),
        (Retuned(), VouchedNet, ()),
        (Overriding(), smooth, ("Overriding",)),
        (Mixing(), smooth, ("Mixing",)),
        (fl.Moon(), Deeper, ("Deeper",)),
        (fl.FedAvg(), hooked, ("Linear",)),
        (fl.FedAvg(), own_activation, ("TransformerEncoderLayer",)),
        (fl.FedAvg(), "cnn:4,kernel=5", ()),
    ],
)
def test_a_promise_is_not_inherited_and_the_run_says_who_made_none(algorithm, model, unvouched):
    recipe = small_recipe(model=model, rounds=1)
    for replay, captured in [(None, not unvouched), (True, True), (False, False)]:
        with Simulation(FEDERATION, algorithm, recipe, 0, Resources(replay=replay)) as simulation:
            assert simulation.plan.captured == captured
    run = fl.train(FEDERATION, algorithm, recipe)
    assert run.unvouched == unvouched
    assert ("replay=True" in repr(run)) == ("replay=True" in run._repr_html_()) == bool(unvouched)


@pytest.mark.parametrize("kind", [transforms.Normalize, v2.Normalize])
def test_a_model_that_normalises_is_given_plain_pixels(kind):
    def model(classes):
        return nn.Sequential(kind([0.3], [0.4]), nn.Flatten(), nn.Linear(64, classes))

    digits = fl.Federation(fl.Subset("digits", size=200), fl.partition.IID(), 2)
    runs = [fl.train(digits, "fedavg", fl.Recipe(model, 1, standardise=s)) for s in (True, False)]
    assert runs[0].history.equals(runs[1].history)


def test_a_users_algorithm_never_goes_on_from_a_shorter_run(tmp_path, trained_rounds):
    for rounds in (2, 3):
        fl.train(FEDERATION, Overriding(), small_recipe(rounds=rounds), checkpoint=tmp_path)
    assert trained_rounds == [1, 2, 1, 2, 3]


def test_a_run_with_its_own_test_transform_and_builder_loads(tmp_path):
    class Squash(fl.FedAvg):
        def test_transform(self, server):
            return nn.Tanh()

    run = fl.train(FEDERATION, Squash(), small_recipe(model=smooth, rounds=1))
    fl.save(run, tmp_path)
    with pytest.raises(fl.InputError, match="transform"):
        fl.load_model(tmp_path, smooth)
    x = FEDERATION.dataset.x_test
    assert np.allclose(
        fl.load_model(tmp_path, smooth, nn.Tanh()).predict_proba(x), run.predict_proba(x)
    )
