"""What batch samplers, `Loader` and streams all promise: alone, and on real ranks and workers."""

import json
import pickle
from itertools import islice, product

import pytest

import omniloader as ol
from tests.helpers import flat
from tests.loading.common import POLICIES, augmented, ids, rows, shards
from tests.ranks import on_ranks

SIZE, EPOCHS = 37, 2
ROWS = rows(SIZE)


def sampler(policy, seed=0, **options):
    lengths, order = [len(row["input_ids"]) for row in ROWS], ol.ShuffledSampler(SIZE, seed)
    return ol.DistributedBatchSampler(
        ol.PlannedBatchSampler(order, lengths, policy, seed=seed, **options)
    )


def loader(data, kind=ol.Loader, **settings):
    settings |= {"load": augmented, "collate_fn": list}
    return lambda policy, **options: kind(data, policy, **settings, **options)


SAMPLERS = {
    "sampler": sampler,
    "sampler with windows": lambda policy, **options: sampler(policy, window=16, **options),
}
LOADERS = {
    "indexed": loader(ROWS),
    "windows": loader(ROWS, window=16),
    "steps": loader(ROWS, step_size=8),
    "stream": loader(shards(SIZE), window=16),
    "StreamLoader": loader(shards(SIZE), ol.StreamLoader, window=16),
}
KINDS = SAMPLERS | LOADERS
every_kind = pytest.mark.parametrize("kind", KINDS)


def build(kind, policy="budget", **options):
    return KINDS[kind](POLICIES[policy], **options)


def loop(source):
    """Run one loop, and yield the samples of each batch, or with a step size of each step."""
    if isinstance(source, ol.PlannedBatchSampler):
        return ([ROWS[index] for index in batch] for batch in source)
    if source.arguments.get("step_size"):
        return (flat(batch for batch, weight in step if weight) for step in source.steps("samples"))
    return iter(source)


def run(source):
    """Return each item with its epoch, and each state with the number of items before it."""
    served, states = [], [(0, source.state_dict())]
    for epoch in range(source.epoch, EPOCHS):
        for item in loop(source):
            served.append((epoch, item))
            states.append((len(served), source.state_dict()))
        states.append((len(served), source.state_dict()))
    return served, states


def resumed(source, state):
    source.load_state_dict(json.loads(json.dumps(state)))
    return source


def one_rank(kind, policy, method=None):
    """Check that workers change nothing, and that every state resumes exactly."""
    served, states = run(build(kind, policy))
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    source = build(kind, policy, **options if method else {})
    assert run(source) == (served, states)
    if method == "fork":
        assert run(source.replace(persistent_workers=False)) == (served, states)
    for done, state in states:
        source = resumed(source if method else build(kind, policy), state)
        rest = [(epoch, item) for epoch in range(source.epoch, EPOCHS) for item in loop(source)]
        assert rest == served[done:], (kind, policy, method, done)
    return served, states


def check_ranks(case, ranks):
    """Check that ranks take equally many items, each sample once, and save the same states."""
    orders = []
    for epoch in range(EPOCHS):
        shares = [[item for at, item in served if at == epoch] for served, _ in ranks]
        assert len(set(map(len, shares))) == 1, case
        orders.append(ids(flat(flat(shares))))
        assert sorted(orders[-1]) == list(range(SIZE)), case
    assert orders[0] != orders[1], case
    assert all(states == ranks[0][1] for _, states in ranks), case
    assert len({tuple(state) for _, state in ranks[0][1]}) == 1, case
    if case[0] in LOADERS:
        noise = [sample["noise"] for served, _ in ranks for _, item in served for sample in item]
        assert len(set(flat(noise))) == 3 * SIZE * EPOCHS, case


@every_kind
@pytest.mark.parametrize("policy", POLICIES)
def test_alone(kind, policy):
    check_ranks((kind, policy), [one_rank(kind, policy)])


def all_cases(cases):
    return [one_rank(*case) for case in cases]


def check_on_ranks(size, cases):
    for case, ranks in zip(cases, zip(*on_ranks(size, all_cases, cases), strict=True), strict=True):
        check_ranks(case, ranks)


@pytest.mark.processes
@pytest.mark.parametrize("size", [2, 3])
def test_on_ranks(size):
    check_on_ranks(size, list(product(KINDS, POLICIES)))


@pytest.mark.processes
@pytest.mark.parametrize("size", [1, 2, 3])
def test_with_forked_workers(size):
    check_on_ranks(size, list(product(["indexed", "steps", "stream"], POLICIES, ["fork"])))


# Each spawned worker imports torch, so these take turns at the kinds, policies and sizes.
@pytest.mark.processes
@pytest.mark.parametrize(
    ("size", "kind", "policy"), [(1, "stream", "packs"), (2, "indexed", "budget")]
)
def test_with_spawned_workers(size, kind, policy):
    check_on_ranks(size, [(kind, policy, "spawn")])


@every_kind
def test_each_loop_is_the_next_epoch_unless_one_is_chosen(kind):
    source = build(kind)
    epochs = [list(loop(source)) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]
    source = build(kind)
    assert list(islice(loop(source), 2)) == epochs[0][:2]
    assert (source.epoch, list(loop(source))) == (1, epochs[1])
    source.set_epoch(0)
    assert list(loop(source)) == epochs[0]


@every_kind
def test_a_second_resume_goes_on_and_the_next_epoch_is_whole(kind):
    unbroken, source, served = build(kind), build(kind), []
    for count in (2, 2, None):
        source = resumed(build(kind), source.state_dict())
        served += islice(loop(source), count)
    assert (served, list(loop(source))) == (list(loop(unbroken)), list(loop(unbroken)))


@every_kind
def test_another_epoch_replaces_a_loaded_place(kind):
    saving, fresh = build(kind), build(kind)
    list(islice(loop(saving), 2))
    source = resumed(build(kind), saving.state_dict())
    source.set_epoch(4), fresh.set_epoch(4)
    assert list(loop(source)) == list(loop(fresh))


@every_kind
def test_consumed_goes_back_for_a_loop_that_reads_ahead(kind):
    source = build(kind)
    items = loop(source)
    ahead = list(islice(items, 4))
    assert next(loop(resumed(build(kind), source.state_dict(consumed=1)))) == ahead[1]
    with pytest.raises(ValueError, match="consumed=5"):
        source.state_dict(consumed=5)


@every_kind
def test_a_refused_state_changes_nothing(kind):
    other, source = build(kind, seed=1), build(kind)
    list(islice(loop(other), 2))
    items = loop(source)
    served, before = list(islice(items, 2)), source.state_dict()
    for state, cause in [(other.state_dict(), "seed"), (before | {"epoch": 1}, "damaged")]:
        with pytest.raises(ValueError, match=cause):
            source.load_state_dict(state)
    assert (source.state_dict(), [*served, *items]) == (before, list(loop(build(kind))))


@every_kind
def test_an_iterator_is_never_older_than_the_state(kind):
    (served, states), source = run(build(kind)), build(kind)
    started = loop(source)
    next(started)
    source.load_state_dict(states[3][1])
    with pytest.raises(RuntimeError, match=r"out of date|before load_state_dict"):
        next(started)
    assert next(loop(source)) == served[3][1]


@every_kind
def test_a_pickled_copy_goes_on_alike(kind):
    source = build(kind)
    list(loop(source)), next(loop(source))
    assert list(loop(pickle.loads(pickle.dumps(source)))) == list(loop(source))
