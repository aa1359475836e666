"""Resuming an epoch on another world size, or under other settings."""

import json
import warnings
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import omniloader as ol
from tests.helpers import ROOT, at_epoch, flat, some_lengths
from tests.sampling.test_resuming import PINNED, PINNED_LENGTHS, restored, state_after

SIZE = 300
LENGTHS = some_lengths(SIZE)
STREAMS = {
    "shuffled": lambda: ol.ShuffledSampler(SIZE),
    "repeating": lambda: ol.OmniSampler(ol.TemperatureStrategy([SIZE - 20, 20])),
}
policies = st.one_of(
    st.builds(ol.Buckets, st.integers(2, 9), remainder=st.sampled_from(["single", "spread"])),
    st.builds(ol.Budget, st.integers(40, 120)),
    st.builds(ol.Packs, st.integers(40, 120)),
)
setups = st.fixed_dictionaries(
    {
        "policy": policies,
        "window": st.sampled_from([None, None, 7, 40, 128]),
        "shuffle": st.booleans(),
    }
)


def world(size, stream="shuffled", grid=None, **options):
    """`size` ranks, or for 0 one sampler that is not sharded."""
    inner = ol.PlannedBatchSampler(STREAMS[stream](), LENGTHS, **options)
    return [ol.DistributedBatchSampler(inner, size, r, **grid or {}) for r in range(size)] or [
        inner
    ]


def fits(policy, batch):
    if isinstance(policy, ol.Buckets):
        return len(batch) <= policy.batch_size
    size = LENGTHS[batch].sum() if policy.packed else len(batch) * LENGTHS[batch].max()
    return size <= policy.max_tokens


@settings(max_examples=70)
@given(
    st.sampled_from(list(STREAMS)),
    st.lists(
        st.tuples(st.integers(0, 5), st.none() | setups, st.integers(0, 9)), min_size=2, max_size=5
    ),
    setups,
)
def test_any_chain_of_changes_serves_each_sample_once(stream, chain, setup):
    served, state, steps, left_out = [], None, 0, 0
    for link, (size, new_setup, count) in enumerate(chain, 1):
        setup = new_setup or setup
        ranks = world(size, stream, **setup)
        for rank in ranks if state else []:
            rank.load_state_dict(json.loads(json.dumps(state)), replan=new_setup is not None)
        if state and state["finished"]:
            break
        (length,) = {len(rank) for rank in ranks}
        totals = ranks[0].step_totals(LENGTHS).tolist() if size else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            shares = [list(islice(rank, None if link == len(chain) else count)) for rank in ranks]
        notes = {str(note.message) for note in caught if "left out" in str(note.message)}
        left_out = max([0, *(int(note.split()[0]) for note in notes)])
        new = list(zip(*shares, strict=True))
        assert all(fits(setup["policy"], batch) for batch in flat(new))
        assert not size or totals[: len(new)] == [LENGTHS[flat(step)].sum() for step in new]
        served, steps, state = served + flat(flat(new)), steps + len(new), ranks[0].state_dict()
        assert all(rank.state_dict() == state for rank in ranks)
        assert (steps == length) >= state["finished"]
        assert not size or len(totals) == length - steps + len(new)

    missing = Counter(STREAMS[stream]())
    missing.subtract(served)
    assert (min(missing.values()) >= 0, missing.total()) == (True, left_out)
    assert left_out < 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert at_epoch(ranks[-1], 1) == at_epoch(world(size, stream, **setup)[-1], 1)


def test_another_world_size_keeps_the_batches_and_balances_them_again():
    def costs(steps):
        return np.array([[len(batch) * LENGTHS[batch].max() for batch in step] for step in steps])

    eight = world(8, policy=ol.Buckets(2))
    unserved = flat(list(rank)[5:] for rank in world(8, policy=ol.Buckets(2)))
    state = state_after(eight[0], 5)
    steps = list(
        zip(*(restored(rank, state) for rank in world(7, policy=ol.Buckets(2))), strict=True)
    )
    assert sorted(flat(steps)) == sorted(unserved)
    assert costs(steps).max(axis=1).sum() == np.sort(costs(steps).ravel())[6::7].sum()


def test_the_saved_grid_keeps_its_steps_and_another_chosen_grid_needs_replan():
    def on(size, grid_size):
        return world(size, grid={"grid_size": grid_size}, policy=ol.Buckets(5))[0]

    state = state_after(on(2, None), 3)
    assert list(restored(on(1, 2), state)) == list(on(1, 2))[6:]
    with pytest.raises(ValueError, match=r"grid_size was 2 and is now 4.*replan=True"):
        restored(on(1, 4), state)
    sampler = on(1, 4)
    sampler.load_state_dict(state, replan=True)
    assert sorted(flat(sampler)) == sorted(flat(list(on(1, 2))[6:]))


def test_replan_without_a_change_changes_nothing():
    (saving,), (loading,) = (world(0, policy=ol.Budget(50)) for _ in range(2))
    loading.load_state_dict(state_after(saving, 4), replan=True)
    assert list(loading) == at_epoch(saving, 0)[4:]


def test_a_ramp_keeps_batches_full_and_restores_order():
    (small,), (large,) = (world(0, policy=ol.Buckets(size), window=50) for size in (4, 16))
    first = flat(islice(small, 5))
    large.load_state_dict(small.state_dict(), replan=True)
    rest = list(large)
    assert [len(batch) for batch in rest] == [16] * 17 + [8]
    assert large.restore_order(rest) == [None if i in first else i for i in range(SIZE)]


def test_too_few_samples_for_a_step_are_repeated_with_a_warning():
    (last,) = list(world(0, policy=ol.Buckets(3))[0])[99:]
    state = state_after(world(0, policy=ol.Buckets(3))[0], 99)
    for sampler in world(4, policy=ol.Buckets(3)):
        restored(sampler, state)
        with pytest.warns(UserWarning, match="3 batches of epoch 0 are served twice"):
            assert (len(sampler), list(sampler)) == (100, [last])
        assert sampler.state_dict()["finished"]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"policy": ol.Budget(50)}, {"policy": ol.Budget(40), "seed": 1}, "seed was 0"),
        (
            {"policy": ol.Budget(50, regime=ol.NativeLength(8))},
            {"policy": ol.Budget(40, regime=ol.NativeLength(4))},
            "regime has changed",
        ),
        (
            {"policy": ol.Budget(cost=np.square, max_cost=900)},
            {"policy": ol.Buckets(4)},
            "cost has changed",
        ),
    ],
)
def test_replan_refuses_an_old_plan_that_it_cannot_rebuild(before, after, message):
    (saving,), (loading,) = world(0, **before), world(0, **after)
    with pytest.raises(ValueError, match=message):
        loading.load_state_dict(state_after(saving, 4), replan=True)
    assert list(loading) == list(world(0, **after)[0])


def test_what_a_state_cannot_hold_comes_from_the_loading_sampler():
    def build(max_cost):
        policy = ol.Budget(cost=np.square, max_cost=max_cost, regime=ol.NativeLength(4))
        return world(0, policy=policy, apart=np.arange(SIZE) % 50)[0]

    saving, loading = build(900), build(400)
    first = flat(islice(saving, 4))
    loading.load_state_dict(saving.state_dict(), replan=True)
    assert sorted(first + flat(loading)) == list(range(SIZE))


@pytest.mark.parametrize("replan", [False, True])
@pytest.mark.parametrize("name", ["bucket", "spread", "budget", "packing"])
def test_format_1_resumes_on_another_world_size(name, replan):
    saved = json.loads((ROOT / "tests/fixtures/state_format_1.json").read_text())[name]
    inner = PINNED[name]()
    if replan:
        regime = ol.TieredLength([8, 16, 24])
        inner = ol.PackingBatchSampler(
            inner.sampler, PINNED_LENGTHS, 50, regime=regime, seed=inner.seed
        )
    ranks = [ol.DistributedBatchSampler(inner, 2, rank) for rank in range(2)]
    for rank in ranks:
        rank.load_state_dict(saved["mid_epoch"], replan=replan)
    first = [next(iter(rank)) for rank in ranks]
    alone = restored(ol.DistributedBatchSampler(inner, 1, 0), ranks[0].state_dict())
    assert sorted(flat([*first, *alone])) == sorted(flat(saved["rest"]))


@pytest.mark.filterwarnings("ignore:skipping")
@pytest.mark.parametrize("policy", [ol.Budget(15, oversize="skip"), ol.Buckets(64, drop_last=True)])
def test_new_settings_serve_what_the_old_ones_left_out(policy):
    (before,), (after,) = world(0, policy=policy), world(0, policy=ol.Buckets(8))
    served = list(islice(before, 2))
    after.load_state_dict(before.state_dict(), replan=True)
    assert sorted(flat(served + list(after))) == list(range(SIZE))
