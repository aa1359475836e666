"""Errors, broken groups, short tails and data without anything to learn."""

import random
import threading
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader

import omniloader as ol
from omniloader import Budget, Loader, Packs
from omniloader._run.ranks import World
from omniloader.loading.wrapped import SamplerLoader
from tests.helpers import flat, padded_size, some_lengths
from tests.loading.common import augmented, ids, rows, shards

both_kinds = pytest.mark.parametrize("data", [rows(60), shards(60)], ids=["indexed", "stream"])


def batches_of(loader):
    if not loader.arguments["step_size"]:
        return iter(loader)
    return (batch for step in loader.steps("samples") for batch, _ in step)


@pytest.mark.parametrize(
    ("data", "options"), [(rows(60), {}), (rows(60), {"step_size": 8}), (shards(60), {})]
)
@pytest.mark.parametrize("failing", [0, 1, 5, -1])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_after_an_error_the_next_loop_goes_on_from_that_batch(data, options, failing, sets_epoch):
    expected = list(batches_of(Loader(data, Budget(48), collate_fn=ids, **options)))
    faults, served = [expected[failing][0]] * 2, []

    def load(sample):
        if sample["id"] in faults:
            raise OSError(faults.pop())
        return sample

    loader = Loader(data, Budget(48), load=load, collate_fn=ids, **options)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="load failed"):
            served.extend(batches_of(loader))
        if sets_epoch:
            loader.set_epoch(0)
    assert (loader.epoch, [*served, *batches_of(loader)], loader.epoch) == (0, expected, 1)


def pairs(lengths):
    """Pair 1 has these lengths, or `None` for a member that is."""
    sizes = [3, 4, *lengths, 5, 2, 1, 1]
    return [n and {"id": i, "input_ids": [1] * n, "pair": i // 2} for i, n in enumerate(sizes)]


@pytest.mark.parametrize("steps", [{}, {"step_size": 3}, {"step_tokens": 9}, {"window": 8}])
@pytest.mark.parametrize("policy", [Budget(12, oversize="skip"), Packs(12, oversize="skip")])
@pytest.mark.parametrize("lengths", [(13, 2), (2, 13), (7, 7)])
def test_a_group_that_is_too_long_is_skipped_whole(lengths, policy, steps):
    with pytest.warns(UserWarning, match="skipping 2 samples"):
        loader = Loader(pairs(lengths), policy, together="pair", collate_fn=ids, **steps)
    served = flat(batch for step in loader.steps("samples") for batch, _ in step)
    assert (sorted(served), loader.counts[0]["skipped"]) == ([0, 1, 4, 5, 6, 7], sum(lengths))


@pytest.mark.parametrize(
    "options",
    [
        {"data": pairs((2, None)), "together": "pair"},
        {"data": pairs((None, None)), "together": "pair"},
        {"data": pairs((None, 2)), "together": [0, 0, 1, 1, 2, 2, 3, 3], "step_size": 4},
        {"data": pairs((2, 2)), "together": "pair", "load": lambda s: None if s["id"] == 2 else s},
        {"data": pairs((2, 2)), "together": "pair", "length": lambda s: abs(s["id"] - 3) or None},
    ],
)
def test_a_group_with_a_member_that_is_none_is_left_out_whole(options):
    loader = Loader(policy=Budget(40), collate_fn=ids, **options)
    with pytest.warns(UserWarning, match="is None"):
        served = flat(batches_of(loader))
    assert (sorted(served), loader.counts[0]["unreadable"]) == ([0, 1, 4, 5, 6, 7], 2)


def test_a_none_sample_among_groups_of_several_sizes_needs_an_array():
    with pytest.raises(ValueError, match=r"index 3 is None.*together as an array"):
        Loader(pairs((2, None))[:-1], Budget(40), together="pair", collate_fn=ids)


@pytest.mark.parametrize("ranks", [2, 3])
def test_rare_keys_in_the_last_window_get_a_step_of_their_own(ranks):
    keys = [index if index < 3 else 3 for index in range(60)]
    options = {"group_by": keys, "same_group": True, "window": 12, "collate_fn": ids}
    loaders = [
        Loader(rows(60), Budget(48), num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    steps = list(map(flat, zip(*loaders, strict=True)))
    assert set(flat(steps)) == set(range(60))
    assert all(len({keys[index] for index in step}) == 1 for step in steps)
    counts = [loader.counts[0] for loader in loaders]
    assert sum(each["samples"] for each in counts) == 60
    assert sum(each["repeated"] for each in counts) == len(flat(steps)) - 60 >= 3 * (ranks - 1)


def test_a_lone_rank_repeats_nothing_to_fill_its_grid():
    saving, loader = (Loader(rows(9), batch_size=4, collate_fn=ids, grid_size=n) for n in (1, 3))
    served = flat(islice(saving, 2))
    loader.load_state_dict(saving.state_dict())
    assert (sorted(served + flat(loader)), loader.counts[0]["repeated"]) == (list(range(9)), 0)


def test_an_epoch_too_small_to_split_loses_nothing():
    ranks = [Loader(rows(3), Budget(48), collate_fn=ids, num_replicas=4, rank=r) for r in range(4)]
    (step,) = zip(*ranks, strict=True)
    assert set(flat(step)) == {0, 1, 2}
    assert sum(loader.counts[0]["samples"] for loader in ranks) == 3


@pytest.mark.filterwarnings("ignore:the sample at")
def test_a_rank_without_a_batch_repeats_none_that_the_sampler_holds_out():
    data, ranks = [*rows(2), None, rows(4)[3]], {"num_replicas": 2, "rank": 0}
    loader = Loader(data, batch_size=1, sampler=[2, 3], shuffle=False, collate_fn=ids, **ranks)
    assert list(loader) == [[3]]


def test_restore_order_passes_over_a_samplers_repeats():
    def build(grid_size):
        inner = ol.LengthBucketBatchSampler(range(9), range(9), 4, shuffle=False)
        return ol.DistributedBatchSampler(inner, grid_size=grid_size)

    saving, sampler = build(1), build(3)
    before = flat(islice(saving, 2))
    sampler.load_state_dict(saving.state_dict(), replan=True)
    with pytest.warns(UserWarning, match="served twice"):
        outputs = list(sampler)
    assert sampler.restore_order(outputs) == [None if i in before else i for i in range(9)]


def test_a_loop_over_a_wrappers_sampler_uses_up_nothing_of_the_wrapper():
    inner = ol.LengthBucketBatchSampler(ol.ShuffledSampler(9), range(9), 2)
    loader = SamplerLoader(
        DataLoader(range(9), batch_sampler=inner, collate_fn=list), False, World()
    )
    list(loader)
    shown = list(loader.batch_sampler)
    assert (loader.epoch, served := list(loader)) == (1, shown)
    assert loader.batch_sampler.restore_order(served) == list(range(9))


def unlearnable(kind):
    samples = [{"input_ids": [1, 2, 3], "assistant_masks": [0, 0, 0]}] * 12
    stream = ol.Shards([0], lambda _: samples)
    return {"list": samples, "stream": stream, "endless": ol.Mix([stream], [1])}[kind]


@pytest.mark.filterwarnings("ignore:a step has no target", "ignore:the sample at")
@pytest.mark.parametrize("kind", ["list", "stream", "endless"])
def test_data_with_nothing_to_learn_is_an_error_that_names_the_cause(kind):
    loader = Loader(unlearnable(kind), Budget(6), pad_id=0, causal=True, window=12)
    with pytest.raises(ValueError, match="assistant_masks"):
        list(loader.steps("next_tokens"))
    nothing = loader.replace(load=lambda sample: None)
    for loop in (nothing.replace(), nothing.steps("samples")):
        with pytest.raises(ValueError, match="`load`"):
            list(loop)


@both_kinds
@pytest.mark.parametrize("looked_at_first", [False, True])
def test_a_prefetching_thread_disturbs_no_generator(data, looked_at_first):
    def load(sample):
        if threading.current_thread() is not threading.main_thread():
            draws.append(random.random())  # as the training loop would, just then
        return augmented(sample)

    draws, loader = [], Loader(data, Budget(48), load=load, collate_fn=list)
    expected, batches = list(loader.replace()), iter(loader)
    first = list(islice(batches, looked_at_first))
    with ThreadPoolExecutor(1) as thread:
        assert first + thread.submit(list, batches).result() == expected
    assert not draws  # nothing was seeded in this process


def test_a_window_that_covers_the_data_pads_the_least_possible():
    lengths = some_lengths(1001, longest=2000)
    policy = ol.Buckets(4, remainder="spread")
    least = padded_size(ol.PlannedBatchSampler(range(1001), lengths, policy), lengths)
    pooled, whole = (
        Loader(range(1001), policy, lengths, window=window, collate_fn=list)
        for window in (None, 1001)
    )
    assert padded_size(whole, lengths) == least < padded_size(pooled, lengths)


Pair = namedtuple("Pair", "tokens name")


@dataclass(frozen=True)
class Box:
    inside: Pair


@both_kinds
def test_device_moves_every_tensor_in_loops_and_steps(data):
    def collate(samples):
        return {"box": [Box(Pair(torch.ones(2), "text"))], "labels": torch.tensor(ids(samples))}

    loader = Loader(data, Budget(48), collate_fn=collate, device="meta")
    steps = list(loader.steps("labels"))  # a meta tensor could not be counted
    assert sum(step.targets for step in steps) == 60
    for batch in [*loader, *(batch for batch, _ in flat(steps))]:
        tokens, name = batch["box"][0].inside
        assert (tokens.is_meta, batch["labels"].is_meta, name) == (True, True, "text")


def test_device_leaves_the_batch_sizes_of_a_packed_sequence_on_the_cpu():
    pack = torch.nn.utils.rnn.pack_sequence
    (batch,) = Loader([torch.ones(2)] * 3, batch_size=3, collate_fn=pack, device="meta")
    assert (batch.data.is_meta, batch.batch_sizes.tolist()) == (True, [3, 3])


def test_a_subclass_with_arguments_of_its_own_can_be_replaced():
    class Mine(Loader):
        def __init__(self, size):
            super().__init__(rows(size), batch_size=2, collate_fn=ids)

    other = Mine(9).replace(batch_size=3)
    assert (type(other), list(map(len, other))) == (Mine, [3, 3, 3])
