"""One FedAvg workload on each simulator: python simulators.py WORKLOAD NAME prints a JSON line.

Each gets a process of its own, the same clients and the same starting weights. All but fedlib
get their images already standardised.
"""

import copy
import json
import os
import statistics
import sys
import time
import types

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

RATE = 0.05


def as_usually_written(model):
    """ReLU before pooling."""
    layers = list(copy.deepcopy(model))
    for index, layer in enumerate(model[:-1]):
        if isinstance(layer, nn.MaxPool2d) and isinstance(model[index + 1], nn.ReLU):
            layers[index : index + 2] = layers[index + 1], layers[index]
    return nn.Sequential(*layers)


class Shuffled:
    def __init__(self, x, y, size, generator=None):
        self.x, self.y, self.size, self.generator = x, y, size, generator

    def __iter__(self):
        order = torch.randperm(len(self.y), generator=self.generator).to(self.y.device)
        return zip(self.x[order].split(self.size), self.y[order].split(self.size), strict=True)


def plain(work, tick, resident=False):
    """One client after another, with state dicts averaged."""
    server, local = work.model, copy.deepcopy(work.model)
    shards = work.shards if resident else [(x.cpu(), y.cpu()) for x, y in work.shards]
    total = sum(len(y) for _, y in shards)
    tick()
    for _ in range(work.rounds):
        mean = {}
        for x, y in shards:
            local.load_state_dict(server.state_dict())
            optimiser = torch.optim.SGD(local.parameters(), RATE)
            loader = DataLoader(TensorDataset(x, y), work.batch, shuffle=True)
            for inputs, labels in Shuffled(x, y, work.batch) if resident else loader:
                optimiser.zero_grad()
                inputs = work.augment(inputs) if work.augment else inputs
                F.cross_entropy(local(inputs.to(work.device)), labels.to(work.device)).backward()
                optimiser.step()
            for name, value in local.state_dict().items():
                mean[name] = mean.get(name, 0) + value * (len(y) / total)
        server.load_state_dict(mean)
        tick()
    return server


def pfl(work, tick, dtype=None):
    os.environ["PFL_PYTORCH_DEVICE"] = work.device
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    class Net(nn.Sequential):
        def loss(self, x, y):
            return F.cross_entropy(self(x), y)

        def metrics(self, x, y):  # pfl scores every user in round 1; nobody else has to
            return {"unused": Weighted(0, 1)}

    class Ticker(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            tick()
            return False, Metrics()

    def user(index):
        x, y = work.shards[index]
        order = torch.randperm(len(y)).to(y.device)
        return Dataset((x[order], y[order]), user_id=str(index))

    net, sizes = Net(*work.model), dict(enumerate(len(y) for _, y in work.shards))
    model = PyTorchModel(
        net, torch.optim.SGD, torch.optim.SGD(net.parameters(), 1), amp_dtype=dtype
    )
    users = FederatedDataset(
        user, get_user_sampler("minimize_reuse", list(sizes)), user_id_to_weight=sizes
    )
    tick()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=work.rounds,
            evaluation_frequency=work.rounds + 1,
            train_cohort_size=len(sizes),
            val_cohort_size=None,
        ),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_batch_size=work.batch, local_num_epochs=1, local_learning_rate=RATE
        ),
        NNEvalHyperParams(local_batch_size=None),
        [Ticker()],
        send_metrics_to_platform=False,
    )
    return net


def blazefl(work, tick):
    """Its thread pool, which its authors recommend."""
    from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer

    def loader(type_, cid, batch_size, generator):
        return Shuffled(*work.shards[cid], batch_size, generator)

    shared = {
        "model_selector": types.SimpleNamespace(
            select_model=lambda *_, **__: copy.deepcopy(work.model)
        ),
        "dataset": types.SimpleNamespace(get_dataloader=loader),
        "model_name": "cnn",
        "num_clients": len(work.shards),
        "device": work.device,
        "batch_size": work.batch,
        "seed": 0,
    }
    workers = 4 if work.device == "cuda" else torch.get_num_threads()
    if work.device == "cpu":
        torch.set_num_threads(1)
    server = FedAvgBaseServerHandler(global_round=work.rounds, sample_ratio=1.0, **shared)
    trainer = FedAvgThreadPoolClientTrainer(num_parallels=workers, epochs=1, lr=RATE, **shared)
    tick()
    while not server.if_stop():
        trainer.local_process(server.downlink_package(), server.sample_clients())
        for update in trainer.uplink_package():
            server.load(update)
        tick()
    return server.model


def jitted(work, tick):
    """The yardstick for an MLP: a whole round written by hand in JAX, and compiled.

    Clients are padded to the largest, and their batches are not shuffled.
    """
    import jax
    import jax.numpy as jnp

    def loss(w, x, y, real):
        for weight, bias in zip(w[:-2:2], w[1:-2:2], strict=True):
            x = jax.nn.relu(x @ weight.T + bias)
        picked = jnp.take_along_axis(jax.nn.log_softmax(x @ w[-2].T + w[-1]), y[:, None], 1)
        return -(picked[:, 0] * real).sum() / jnp.maximum(1, real.sum())

    def step(w, batch):
        return [a - RATE * g for a, g in zip(w, jax.grad(loss)(w, *batch), strict=True)], None

    @jax.jit
    def round_(w, data, shares):
        trained = jax.lax.map(lambda client: jax.lax.scan(step, w, client)[0], data)
        return [jnp.tensordot(shares, each, 1) for each in trained]

    def padded(tensors):
        whole = nn.utils.rnn.pad_sequence(list(tensors), batch_first=True)
        spare = whole.new_zeros(len(whole), -whole.shape[1] % work.batch, *whole.shape[2:])
        return jnp.array(
            torch.cat([whole, spare], 1).unflatten(1, (-1, work.batch)).numpy(force=True)
        )

    xs, ys = zip(*work.shards, strict=True)
    data = padded(xs), padded(ys), padded(torch.ones(len(y)) for y in ys)
    w = [jnp.array(parameter.numpy(force=True)) for parameter in work.model.parameters()]
    shares = data[2].sum((1, 2)) / data[2].sum()
    tick()
    for _ in range(work.rounds):
        w = jax.block_until_ready(round_(w, data, shares))
        tick()
    for parameter, value in zip(work.model.parameters(), w, strict=True):
        parameter.data = torch.tensor(value.tolist())
    return work.model


PEERS = {
    "plain loop": plain,
    "plain loop, no DataLoader": lambda *arguments: plain(*arguments, resident=True),
    "pfl": pfl,
    "pfl, bfloat16": lambda *arguments: pfl(*arguments, dtype=torch.bfloat16),
    "BlazeFL": blazefl,
    "JAX": jitted,
}
OURS = {
    "fedlib": {},
    "fedlib, float32": {"precision": "float32"},
    "fedlib, compiled": {},
}


def run_ours(work, name):
    import fedlib as fl

    federation = fl.Federation(fl.Dataset(*work.arrays), fl.partition.ById(work.owners))
    settings = {"weight_decay": 0, "clip_norm": None, "augment": work.augment, **OURS[name]}
    recipe = fl.Recipe(work.model, work.rounds, 1, work.batch, RATE, **settings)
    start = time.perf_counter()
    run = fl.train(federation, "fedavg", recipe, device=work.device, compile="compiled" in name)
    return run.seconds.tolist(), time.perf_counter() - start, run.history["accuracy"].iloc[-1]


def run_peer(work, name):
    marks, start = [], time.perf_counter()

    def tick():
        if work.device == "cuda":
            torch.cuda.synchronize()
        marks.append(time.perf_counter())

    x, y, x_test, y_test = (tensor.to(work.device) for tensor in work.arrays)
    if x.dtype == torch.uint8:
        x, x_test = (images.permute(0, 3, 1, 2).contiguous().float() for images in (x, x_test))
        deviation, mean = torch.std_mean(x, (0, 2, 3), keepdim=True)
        x, x_test = (x - mean) / deviation, (x_test - mean) / deviation
    work.shards = [(x[work.owners == k], y[work.owners == k]) for k in work.owners.unique()]
    work.model = as_usually_written(work.model).to(work.device)
    if work.augment:
        from torchvision.transforms import v2

        crop = v2.RandomCrop(x.shape[2:], x.shape[2] // 8, padding_mode="reflect")
        one = v2.Compose([crop, v2.RandomHorizontalFlip()])
        work.augment = lambda batch: torch.stack([one(image) for image in batch])
    model = PEERS[name](work, tick).to(work.device).eval()
    with torch.no_grad():
        answers = torch.cat([model(batch).argmax(1) for batch in x_test.split(500)])
    rounds = torch.tensor(marks, dtype=torch.float64).diff().tolist()
    return rounds, time.perf_counter() - start, (answers == y_test).float().mean().item()


if __name__ == "__main__":
    path, name = sys.argv[1:]
    torch.manual_seed(0)
    work = torch.load(path, weights_only=False)  # written a moment ago by bench.py
    rounds, whole, accuracy = (run_ours if name in OURS else run_peer)(work, name)
    print(
        json.dumps(
            {
                "round (s)": statistics.median(rounds[1 + len(rounds) // 8 :]),
                "whole call (s)": whole,
                "accuracy": accuracy,
            }
        )
    )
