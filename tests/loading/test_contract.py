"""What every loader promises, on real ranks and workers."""

import json
from itertools import product

import pytest

from omniloader import Loader
from tests.helpers import flat
from tests.loading.common import POLICIES, augmented, ids, rows, shards
from tests.ranks import on_ranks

SIZE, EPOCHS = 37, 2
KINDS = {"indexed": lambda: (rows(SIZE), None), "stream": lambda: (shards(SIZE), 16)}


def build(kind, policy, **options):
    data, window = KINDS[kind]()
    return Loader(data, POLICIES[policy], window=window, load=augmented, collate_fn=list, **options)


def run(loader):
    """Return each batch with its epoch, and each state with the number of batches before it."""
    served, states = [], [(0, loader.state_dict())]
    for epoch in range(loader.epoch, EPOCHS):
        for batch in loader:
            served.append((epoch, batch))
            states.append((len(served), loader.state_dict()))
        states.append((len(served), loader.state_dict()))
    return served, states


def rest_of(loader):
    return [(epoch, batch) for epoch in range(loader.epoch, EPOCHS) for batch in loader]


def one_case(kind, policy, method):
    served, states = run(build(kind, policy))
    options = {}
    if method:
        options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
    loader = build(kind, policy, **options)
    assert run(loader) == (served, states)
    if method == "fork":
        assert run(loader.replace(persistent_workers=False)) == (served, states)
    for done, state in states:
        loader = loader if method else build(kind, policy)
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert rest_of(loader) == served[done:], (kind, policy, method, done)
    return served, states


def all_cases(cases):
    return [one_case(*case) for case in cases]


def check(size, cases):
    for case, ranks in zip(cases, zip(*on_ranks(size, all_cases, cases), strict=True), strict=True):
        orders = []
        for epoch in range(EPOCHS):
            shares = [[batch for at, batch in served if at == epoch] for served, _ in ranks]
            assert len(set(map(len, shares))) == 1, case
            orders.append(ids(flat(flat(shares))))
            assert sorted(orders[-1]) == list(range(SIZE)), case
        assert orders[0] != orders[1], case
        assert all(states == ranks[0][1] for _, states in ranks), case
        noise = [sample["noise"] for served, _ in ranks for _, batch in served for sample in batch]
        assert len(set(flat(noise))) == 3 * SIZE * EPOCHS, case


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_contract(size, kind):
    check(size, list(product([kind], POLICIES, [None, "fork"])))


# Each spawned worker imports torch, so these take turns at the kinds, policies and sizes.
@pytest.mark.parametrize(
    ("size", "kind", "policy"),
    [(1, "indexed", "buckets"), (1, "stream", "packs"), (2, "indexed", "budget")],
)
def test_the_contract_with_spawned_workers(size, kind, policy):
    check(size, [(kind, policy, "spawn")])
