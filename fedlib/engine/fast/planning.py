"""Choosing how a run goes fastest, by its sizes. No clock has a say, so that a seed repeats."""

import importlib.util
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedlib.algorithms.authorship import is_built_in
from fedlib.algorithms.base import STEP_HOOKS, overrides
from fedlib.engine import hardware
from fedlib.engine.fast import trust
from fedlib.engine.fast.internals import hooks_on
from fedlib.engine.fast.replay import ReplayingWorker
from fedlib.engine.fast.stacking import StackingWorker
from fedlib.engine.fast.streams import Streams
from fedlib.engine.fast.threads import Threads
from fedlib.engine.fast.trial import check_step_fits, try_model
from fedlib.engine.plan import Plan, Resources, Setup
from fedlib.engine.step import Worker

# Measured on a CPU, in the bytes that one client's step touches: docs/performance.md has the table.
SMALL_UP_TO = 6 * 2**20
STACKED_UP_TO = 4 * 2**20
THREADS_FROM = 2 * 2**20  # in a smaller step, threads only queue for the interpreter
STACK_BYTES = {"cpu": 6 * 2**20, "cuda": 8 * 2**30}
LEAST_STACK, MOST_STACK = 6, 128
CACHED_BYTES = 2**21  # of a scoring batch's activations
GPU_SCORING_BYTES = 2**28
PACKED_FROM_STEPS = 4  # a client's, to repay turning its weights channels-last and back
COMPILED_FROM_STEPS = 500_000  # on a GPU, about where a faster step repays half a minute
VECTORS_IN_A_LANE = 12  # weights, gradients, the optimiser's state, terms and uploads


class Needs(NamedTuple):
    """In bytes."""

    vector: int  # the weights
    sample: int  # its activations
    step: int
    lane: int

    @property
    def is_small(self) -> bool:
        return self.step <= SMALL_UP_TO


def make_plan(setup: Setup, resources: Resources) -> tuple[Plan, Needs]:
    plan, sample = try_model(setup._replace(plan=_by_authorship(setup, resources.replay)))
    plan = replace(
        plan,
        random=plan.random or plan.own_step or plan.as_written,
        random_eval=plan.random_eval or plan.as_written or not is_built_in(setup.algorithm),
        scoring_batch=_scoring_batch(setup, sample),
    )
    needs = _needs(setup, plan, sample)
    plan = _with_formats(setup, plan, needs)
    if not plan.as_written and resources.replay in (None, True):
        plan = replace(plan, captured=needs.is_small or not _on_cpu(setup))
        plan = _with_stack(setup, plan, needs, resources.stacked)
    if _compiles(setup, plan, resources):
        plan = replace(plan, compiled=True, captured=plan.captured and not _on_cpu(setup), stack=1)
    if _on_cpu(setup) and (plan.captured or plan.as_written):
        resources.is_small.set()
    return plan, needs


def open_lanes(setup: Setup, needs: Needs, resources: Resources) -> Threads | Streams:
    """As many as the work and the memory allow."""
    plan, feed = setup.plan, setup.feed
    free = hardware.usable_memory(feed.device) - 4 * needs.vector
    lane = needs.lane * plan.stack
    check_step_fits(lane, free)
    together = min(plan.stack, feed.recipe.cohort_size(len(feed.rows)))
    light = _on_cpu(setup) and not _convolves(setup) and needs.step * together < THREADS_FROM
    wanted = resources.lanes or (1 if light else hardware.most_lanes(feed.device))
    count = 1 if plan.as_written else int(min(wanted, free // lane))
    kind = ReplayingWorker if plan.captured else Worker
    kind = StackingWorker if plan.stack > 1 else kind
    workers = [kind(setup) for _ in range(count)]
    # While the longest client trains, the other lanes' uploads wait their turn to be summed.
    spare = min(free - count * lane, 2**28) // (2 * needs.vector * plan.stack)
    backlog = 2 * count + int(min(spare, 256))
    return Threads(workers, backlog) if _on_cpu(setup) else Streams(workers, backlog)


def _on_cpu(setup: Setup) -> bool:
    return setup.feed.device.type == "cpu"


def _convolves(setup: Setup) -> bool:
    return any(parameter.ndim > 3 for parameter in setup.model.parameters())


def _by_authorship(setup: Setup, replay: bool | None) -> Plan:
    own_algorithm = not is_built_in(setup.algorithm)
    own_code = own_algorithm or trust.has_own_layers(setup.model)
    vouched = not trust.unvouched(setup.algorithm, setup.model) if replay is None else replay
    return Plan(
        own_code=own_code,
        own_step=own_algorithm and overrides(setup.algorithm, *STEP_HOOKS),
        as_written=not vouched and (own_code or replay is None),
    )


def _scoring_batch(setup: Setup, sample: int) -> int:
    if setup.feed.members > 1:
        return 100 * setup.feed.members
    least = max(setup.feed.recipe.batch_size, 32)
    if _on_cpu(setup):
        return max(2 * least, CACHED_BYTES // (sample + 64))
    return int(np.clip(GPU_SCORING_BYTES // (sample + 64), 2 * least, 20 * least))


def _needs(setup: Setup, plan: Plan, sample: int) -> Needs:
    feed = setup.feed
    vector = sum(p.nbytes for p in setup.model.parameters() if p.requires_grad)
    batch = min(feed.recipe.batch_size, max(map(len, feed.rows.values())))
    activations = 3 * batch * sample
    lane = VECTORS_IN_A_LANE * vector + activations
    if not _on_cpu(setup):  # where a graph keeps its own memory while others are scored
        lane += plan.scoring_batch * sample
    return Needs(vector, sample, step=3 * vector + activations, lane=lane)


def _with_formats(setup: Setup, plan: Plan, needs: Needs) -> Plan:
    feed = setup.feed
    casting_costs_more = _on_cpu(setup) and needs.is_small and not _convolves(setup)
    if casting_costs_more and feed.recipe.precision == "auto":
        plan = replace(plan, mixed=False)
    sees_weights = plan.own_step or overrides(setup.algorithm, "gradient", "correct")
    steps = np.mean([feed.steps(client) for client in list(feed.rows)[:100]])
    repays = bool(steps >= PACKED_FROM_STEPS)
    return replace(plan, packed=plan.channels_last and repays and not sees_weights)


def _with_stack(setup: Setup, plan: Plan, needs: Needs, wanted: bool | None) -> Plan:
    if wanted is None:
        dense = not _convolves(setup) and not plan.mixed
        wanted = _on_cpu(setup) and dense and needs.step <= STACKED_UP_TO
    draws = plan.random and not plan.own_step  # a user's hooks are only presumed to
    has_state = list(setup.model.buffers()) or overrides(setup.algorithm, "gradient")
    hooked = any(map(hooks_on, setup.model.modules()))  # vmap would skip those of gradients
    if not wanted or draws or has_state or hooked or plan.guarded:
        return plan
    fitting = STACK_BYTES[setup.feed.device.type] // needs.step
    stack = min(max(fitting, LEAST_STACK), MOST_STACK, len(setup.feed.rows))
    if stack * needs.lane > hardware.usable_memory(setup.feed.device) - 4 * needs.vector:
        return plan
    padded = (
        not plan.own_step and setup.feed.members == 1 and trust.keeps_samples_apart(setup.model)
    )
    return replace(plan, stack=stack, padded=padded, packed=False)


def _compiles(setup: Setup, plan: Plan, resources: Resources) -> bool:
    if plan.guarded or not (_on_cpu(setup) or importlib.util.find_spec("triton")):
        return False
    if resources.compile is not None:
        return bool(resources.compile)
    feed, recipe = setup.feed, setup.feed.recipe
    epoch = len(feed.y) / len(feed.rows) / recipe.batch_size
    each = recipe.local_steps or recipe.local_epochs * epoch
    steps = resources.runs_alike * recipe.rounds * recipe.cohort_size(len(feed.rows)) * each
    return not _on_cpu(setup) and plan.captured and steps >= COMPILED_FROM_STEPS
