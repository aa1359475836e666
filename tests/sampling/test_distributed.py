"""Ranks simulated in one process, and real ones."""

import warnings
from contextlib import nullcontext
from functools import partial
from itertools import permutations

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler

from omniloader import (
    Buckets,
    DistributedBatchSampler,
    LengthBucketBatchSampler,
    OmniSampler,
    ProportionalStrategy,
    ShuffledSampler,
    StreamLoader,
    TokenBudgetBatchSampler,
)
from tests.helpers import (
    SAMPLERS,
    at_epoch,
    chunks,
    copies_may_meet,
    drawn,
    flat,
    padded_size,
    some_lengths,
    streams,
)
from tests.ranks import on_ranks

LENGTHS = some_lengths(60)
inner_samplers = st.sampled_from([SAMPLERS[name] for name in ("bucket", "budget", "packing")])
tails = st.sampled_from(["split", "drop", "uneven"])


def bucketed(size=60, batch_size=4, **options):
    return LengthBucketBatchSampler(ShuffledSampler(size), LENGTHS, batch_size, **options)


def world(inner, size, **options):
    return [DistributedBatchSampler(inner, size, rank, **options) for rank in range(size)]


def steps_of(ranks, per_step):
    """Each step's batches, rank after rank."""
    shares = [chunks(list(rank), per_step) for rank in ranks]
    return [
        flat(share[step] for share in shares if step < len(share)) for step in range(len(shares[0]))
    ]


@copies_may_meet
@settings(max_examples=40)
@given(inner_samplers, streams, st.integers(24, 60), tails, st.booleans())
def test_steps_are_the_same_on_every_world_size(build, stream, size, tail, balance):
    def ranks(count):
        return world(build(stream(size), LENGTHS), count, grid_size=6, tail=tail, balance=balance)

    expected = steps_of(ranks(1), 6)
    for count in (2, 3, 6):
        assert steps_of(ranks(count), 6 // count) == expected
        assert [len(rank) for rank in ranks(count)] == [len(list(rank)) for rank in ranks(count)]
        assert tail == "uneven" or len(set(map(len, ranks(count)))) == 1
        totals = [LENGTHS[flat(step)].sum() for step in expected]
        assert ranks(count)[-1].step_totals(LENGTHS).tolist() == totals
    original = list(build(stream(size), LENGTHS))
    if tail == "drop":
        assert len(expected) == len(original) // 6
        assert all(batch in original for batch in flat(expected))
    else:
        assert sorted(flat(flat(expected))) == sorted(drawn(stream(size), LENGTHS))
        assert all(any(set(piece) <= set(batch) for batch in original) for piece in flat(expected))
    if not balance and tail != "drop":
        assert flat(flat(expected)) == flat(original)


@pytest.mark.filterwarnings("ignore:tail='split' makes short batches")
@given(st.integers(12, 60), st.sampled_from([1, 2, 3, 6]), tails)
def test_concatenating_gives_one_global_batch(size, count, tail):
    inner = bucketed(size, 2, drop_last=True)
    ranks = world(inner, count, grid_size=6, tail=tail, concatenate=True)
    expected = steps_of(world(inner, 1, grid_size=6, tail=tail), 6)
    steps = steps_of(ranks, 1)
    assert list(map(flat, steps)) == list(map(flat, expected))
    assert tail != "drop" or {len(batch) for batch in flat(steps)} == {12 // count}


@settings(max_examples=30)
@given(st.lists(st.integers(1, 20), min_size=12, max_size=12), st.sampled_from([2, 3]))
def test_balancing_is_the_brute_force_best_grouping(lengths, count):
    def waiting(steps):
        return sum(max(padded_size([batch], lengths) for batch in step) for step in steps)

    inner = LengthBucketBatchSampler(range(12), lengths, 2, 1)
    costs = [padded_size([batch], lengths) for batch in inner]
    least = min(sum(map(max, chunks(order, count))) for order in permutations(costs))
    assert waiting(steps_of(world(inner, count), 1)) == least


def test_steps_do_not_follow_cost():
    steps = steps_of(world(LengthBucketBatchSampler(range(4000), range(4000), 2), 2), 1)
    assert abs(np.corrcoef([max(flat(step)) for step in steps], range(1000))[0, 1]) < 0.1


def test_without_shuffling_steps_are_consecutive_batches():
    curriculum = LengthBucketBatchSampler(range(60), LENGTHS, 2, 3, shuffle=False)
    assert steps_of(world(curriculum, 3), 1) == chunks(list(curriculum), 3)


def test_every_rank_gets_its_turn_at_the_costliest_batch():
    ranks, turns = world(LengthBucketBatchSampler(range(400), range(400), 2), 4), [0] * 4
    for epoch in range(10):
        for step in zip(*(at_epoch(rank, epoch) for rank in ranks), strict=True):
            turns[step.index(max(step))] += 1
    assert all(0.2 < count / 500 < 0.3 for count in turns)


def test_splitting_relieves_the_costliest_batch():
    inner = LengthBucketBatchSampler(range(12), [1] * 11 + [100], 4)
    assert [11] in flat(world(inner, 4))


def test_dropping_starves_no_batch():
    sampler = DistributedBatchSampler(
        LengthBucketBatchSampler(range(14), range(14), 3), 1, 0, grid_size=4, tail="drop"
    )
    assert {i for epoch in range(10) for i in flat(at_epoch(sampler, epoch))} == set(range(14))


def test_ranks_agree_on_the_count_of_a_budget():
    inner = TokenBudgetBatchSampler(range(6), [8, 1, 8, 1, 8, 1], 8)
    assert [len(list(rank)) for rank in world(inner, 2)] == [2, 2]


@pytest.mark.parametrize(("batch_size", "tail"), [(1, "uneven"), (2, "uneven"), (2, "split")])
def test_evaluation_scores_each_sample_once(batch_size, tail):
    assert sorted(flat(flat(world(bucketed(5, batch_size), 4, tail=tail)))) == list(range(5))


@pytest.mark.parametrize("size", [1, 3, 5])
def test_an_epoch_too_small_to_split_repeats_batches(size):
    with pytest.warns(UserWarning, match="served twice"):
        shares = [list(rank) for rank in world(bucketed(size, 1), 4)]
    assert set(map(len, shares)) == {-(-size // 4)}
    assert set(flat(flat(shares))) == set(range(size))


def test_step_totals_give_the_mean_over_targets_and_not_over_batches():
    targets, mean_losses = np.array([1, 3]), np.array([4.0, 0.0])
    ranks = world(LengthBucketBatchSampler(range(2), targets, 1), 2)
    parts = [
        (targets * mean_losses)[next(iter(r))].sum() / r.step_totals(targets)[0] for r in ranks
    ]
    assert sum(parts) == 1


def test_set_epoch_on_the_wrapped_sampler_arrives():
    inner = LengthBucketBatchSampler(range(60), LENGTHS, 4)
    sampler = DistributedBatchSampler(inner, 2, 0)
    inner.set_epoch(5)
    assert list(sampler) == at_epoch(sampler, 5) != at_epoch(sampler, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: world(bucketed(), 2, grid_size=3), "multiple of num_replicas=2"),
        (lambda: world(bucketed(), 2, tail="pad"), "tail"),
        (lambda: world(world(bucketed(), 2)[0], 2), "only once"),
        (lambda: world(SAMPLERS["budget"](range(9), LENGTHS), 2, concatenate=True), "budget"),
        (lambda: world(SAMPLERS["packing"](range(9), LENGTHS), 2, concatenate=True), "budget"),
        (lambda: world(SAMPLERS["bucket"](DistributedSampler(LENGTHS, 2, 0), LENGTHS), 2), "twice"),
        (
            lambda: world(
                SAMPLERS["bucket"](OmniSampler(ProportionalStrategy([9]), 0, 2, 0), LENGTHS), 2
            ),
            "twice",
        ),
        (lambda: world(bucketed(), 2)[0].step_totals([1, 2]), "each of the 60 samples"),
    ],
)
def test_bad_settings_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_missing_process_group_is_noticed(monkeypatch):
    with pytest.raises(RuntimeError, match="init_process_group"):
        world(bucketed(), 2)[0].verify()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="WORLD_SIZE is 2"):
        DistributedBatchSampler(bucketed())


@pytest.mark.parametrize(
    ("variables", "is_one_of_several"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, True),
        ({"SLURM_STEP_NUM_TASKS": "2", "ENVIRONMENT": "BATCH"}, True),  # srun inside sbatch
        ({"OMPI_COMM_WORLD_SIZE": "2"}, True),
        ({"PMI_SIZE": "2"}, True),
        ({"SLURM_NTASKS": "2"}, False),  # the shell of salloc
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}, False),  # sbatch
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, False),
    ],
)
def test_several_tasks_are_not_taken_for_one_rank(monkeypatch, variables, is_one_of_several):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for build in (
        partial(DistributedBatchSampler, bucketed()),
        partial(OmniSampler, ProportionalStrategy([4])),
        partial(StreamLoader, ["a"], Buckets(1), len),
    ):
        assert list(build(num_replicas=1))
        refusal = pytest.raises(ValueError, match="is 2, but there is no process group")
        with refusal if is_one_of_several else nullcontext():
            assert list(build())


@pytest.mark.processes
def test_two_real_ranks():
    on_ranks(2, on_a_real_rank, DistributedBatchSampler(bucketed()))


def on_a_real_rank(built_too_early):
    warnings.simplefilter("error", UserWarning)
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match="before the process group"):
        list(built_too_early)

    bare = bucketed()
    with pytest.warns(UserWarning, match="nothing shares.*2 ranks.*Loader"):
        list(bare)
    list(bare), list(DistributedBatchSampler(bucketed(), num_replicas=1))
    for stream in (DistributedSampler(LENGTHS), OmniSampler(ProportionalStrategy([9]), 0, 1)):
        list(SAMPLERS["bucket"](stream, LENGTHS))

    sampler = DistributedBatchSampler(bucketed())
    views = [torch.tensor(batch)[:, None].repeat(1, 1000)[:, 0] for batch in sampler]
    outputs = sampler.restore_order(views)
    assert torch.stack(outputs).tolist() == list(range(60))
    assert max(output.untyped_storage().nbytes() for output in outputs) <= 4 * 8

    torch.manual_seed(rank)  # global seeds differ
    mix = OmniSampler(ProportionalStrategy([40, 20]))
    assert (mix.rank, len(mix)) == (rank, 30)
    for stream in (RandomSampler(range(60)), mix):
        sampler = DistributedBatchSampler(SAMPLERS["budget"](stream, LENGTHS))
        sampler.verify()
        assert sampler.restore_order(list(sampler)) == list(range(60))
        sampler.set_epoch(1)
        next(iter(sampler))
        states = [None, None]
        dist.all_gather_object(states, sampler.state_dict())
        assert states[0] == states[1]

    for sampler, message in [
        (DistributedBatchSampler(bucketed(seed=rank)), r"seed: by rank, \[0, 1\]"),
        (DistributedBatchSampler(SAMPLERS["bucket"](range(60), LENGTHS + rank)), "lengths"),
        (
            DistributedBatchSampler(SAMPLERS["bucket"](ShuffledSampler(60, rank), LENGTHS)),
            "the order",
        ),
        (DistributedBatchSampler(bucketed(), 2, 0), "a rank is missing"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            sampler.verify()
