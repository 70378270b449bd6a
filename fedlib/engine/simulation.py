"""A whole federation in one process: both halves, the data, and as many lanes as fit."""

from contextlib import ExitStack
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedlib.algorithms.base import FedAvg, Wrapper, decides_by_prior, overrides
from fedlib.algorithms.context import Server
from fedlib.data import holdout
from fedlib.data.federation import Federation
from fedlib.data.preparation import Standardise, to_pixels
from fedlib.engine import hardware, networks
from fedlib.engine.client import ClientHalf
from fedlib.engine.fast import planning, streams
from fedlib.engine.fast.threads import Threads
from fedlib.engine.feed import Feed
from fedlib.engine.folds import FoldedFeed
from fedlib.engine.personal import Personal
from fedlib.engine.plan import Plan, Resources, Setup
from fedlib.engine.randomness import Draw, Generators, derived_seed
from fedlib.engine.replica import Replica
from fedlib.engine.server import ServerHalf, new_server
from fedlib.engine.state import State
from fedlib.errors import InputError, check_count, check_number
from fedlib.memory import check_memory
from fedlib.recipe import Recipe


class Simulation:
    """Making one only checks the settings. A `with` block sets the run up, and owns its lanes."""

    model: nn.Module
    feed: Feed
    personal: Personal | None
    plan: Plan
    needs: planning.Needs
    lanes: Threads | streams.Streams
    server_half: ServerHalf
    client_half: ClientHalf
    state: State

    def __init__(
        self,
        federation: Federation,
        algorithm: FedAvg,
        recipe: Recipe | None,
        seed: int,
        resources: Resources,
        *,
        by_prior: bool = True,
    ) -> None:
        check_count("seed", seed, 0)
        check_number("seed", seed, f"[0, {2**127}]")
        if resources.lanes is not None:
            check_count("lanes", resources.lanes)
        if resources.replay not in (None, True, False):
            raise InputError(f"replay must be True, False or None, not {resources.replay!r}")
        self.federation = federation
        self.algorithm = algorithm
        self.recipe = federation.resolve(recipe)
        algorithm.check(self.recipe)
        if algorithm.is_private and federation.validation:
            raise InputError(
                f"ε would not cover choosing {algorithm.name} or its settings by validation; "
                "choose them on public data, and train once"
            )
        self.seed = int(seed)
        self.resources = resources
        self.device = hardware.pick_device(resources.device)
        self.sizes = federation.sizes
        if isinstance(algorithm, Wrapper):
            algorithm.check_clients(len(self.sizes), self.recipe.cohort_size(len(self.sizes)))
        self.prior = None  # each class's share, where it has a say in which class is chosen
        if by_prior and decides_by_prior(algorithm, self.recipe):
            self.prior = np.bincount(federation.dataset.y_train) / self.sizes.sum()
        self.has_started = False
        self.memory_is_checked = False

    def __enter__(self) -> "Simulation":
        with ExitStack() as stack:
            stack.enter_context(hardware.engine_settings())
            if self.device.type == "cuda":
                stack.enter_context(streams.on_own_stream(self.device))
            data = self.federation.dataset
            self.model = networks.initial_model(
                self.recipe, data, self.seed, self.algorithm.is_private
            )
            self.feed = feed_of(self.federation, self.recipe, self.model, self.device, self.seed)
            self.personal = self._personal()
            setup = Setup(self.model, self.algorithm, self.feed, seed=self.seed)
            self.plan, self.needs = planning.make_plan(setup, self.resources)
            setup = setup._replace(plan=self.plan)
            self.lanes = planning.open_lanes(setup, self.needs, self.resources)
            stack.callback(self.lanes.close)
            self._make_halves(setup)
            self._exit = stack.pop_all()
        self.has_started = True
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    @property
    def server(self) -> Server:
        return self.state.server

    def check_cancelled(self) -> None:
        if self.resources.cancel.is_set():
            raise KeyboardInterrupt

    def cores_for(self, share: float) -> int:
        """How many of a CPU's cores a client gets, with this share of the round's work."""
        cores = hardware.most_lanes(self.device)
        if self.needs.is_small:
            return 1
        if self.plan.as_written:  # it is the only one at work
            return min(cores, self.resources.lanes or cores)
        return max(1, int(cores * share + 0.25)) if self.resources.spread else 1

    @cached_property
    def x_test(self) -> Tensor:
        """The test samples, which take the clients' levels of noise in turn."""
        samples = len(self.federation.dataset.y_test)
        return self._test_samples(np.resize(self.federation.noise_levels, samples))

    @cached_property
    def x_test_of_clients(self) -> Tensor:
        """The test samples, each at its own client's level of noise."""
        if self.feed.noise is None:
            return self.x_test
        return self._test_samples(self.federation.noise_levels[self.federation.test_owners])

    def _test_samples(self, noise_levels: np.ndarray) -> Tensor:
        x = self.federation.dataset.tensors[2].to(self.feed.x.dtype)
        if self.feed.noise is not None:
            x = to_pixels(x)
            generator = torch.Generator().manual_seed(int(self.federation.seed))
            deviation = torch.from_numpy(noise_levels).float().view(-1, *[1] * (x.ndim - 1))
            x = x + torch.randn(x.shape, generator=generator) * deviation
        return x.to(self.device)

    def _personal(self) -> Personal | None:
        offsets = ["offsets"] if keeps_offsets(self.federation, self.recipe) else []
        if self.federation.pooled or not (offsets or overrides(self.algorithm, "personal")):
            return None
        layers = networks.layers_as_called(self.model, self.federation.dataset)
        with Generators(seed=derived_seed(self.seed, Draw.SERVER)):
            chosen = self.algorithm.personal(layers)
            personal = Personal(Replica(self.model, self.device), chosen, layers, offsets)
        return personal if personal.count else None

    def _make_halves(self, setup: Setup) -> None:
        sizes, names = self.sizes, self.federation.assignment[0].tolist()
        server = new_server(self.model, self.device, self.recipe, len(sizes), self.feed.shape)
        self.server_half = ServerHalf(
            self.algorithm, server, names, sizes, self.personal, self.seed
        )
        self.client_half = ClientHalf(setup, server, self.personal)
        self.client_half.forgers = self.federation.forgers
        self.server_half.has_forgers = bool(self.federation.forgers)
        self.state = State(server, self.client_half.states, self.client_half.kept)
        self.state.best_shared = self.server_half.best
        self.state.best_personal = self.client_half.best


def keeps_offsets(federation: Federation, recipe: Recipe) -> bool:
    return recipe.is_folded and vars(recipe.network)["offsets"] and federation.names_clients


def feed_of(
    federation: Federation, recipe: Recipe, model: nn.Module, device: torch.device, seed: int = 0
) -> Feed:
    data = federation.dataset
    if recipe.augment and not data.is_images:
        raise InputError("augment=True crops and flips images, and this data is other numbers")
    if device.type == "cuda":
        size = sum(tensor.nbytes for tensor in data.tensors)
        remedy = "use a smaller image_size, or the CPU"
        check_memory("the data", size, remedy, hardware.free_memory(device))
    x, y = data.tensors[0], torch.tensor(federation.training_labels)
    integers, tokens = networks.inputs_of(recipe, model, data)
    if x.dtype == torch.int64 and not integers:
        x = x.float()
    standardise = None
    if recipe.standardise and not integers and not networks.normalises(model):
        standardise = Standardise.fitted_to(x, tokens)
    noise = None
    if federation.noise_levels.any():
        if integers or tokens is not None:
            raise InputError("Noise cannot be added to tokens")
        noise = torch.from_numpy(federation.noise_levels[federation.assignment[1]]).float()
    rows = dict(enumerate(federation.indices))
    kind = FoldedFeed if recipe.is_folded else Feed
    feed = kind(x, y, rows, data.classes, recipe, device, standardise, noise)
    if isinstance(feed, FoldedFeed):
        owners, draw = federation.assignment[1], derived_seed(seed, Draw.FOLDS)
        feed.deal(holdout.folds(data.y_train, owners, data.together(), feed.members, draw))
    return feed
