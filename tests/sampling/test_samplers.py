"""What every batch sampler promises."""

import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

from omniloader import (
    DynamicCollator,
    OmniSampler,
    PlannedBatchSampler,
    ProportionalStrategy,
    ShuffledSampler,
    sequence_lengths,
)
from tests.helpers import (
    SAMPLERS,
    STREAMS,
    at_epoch,
    copies_may_meet,
    drawn,
    flat,
    length_lists,
    padded_size,
    some_lengths,
    streams,
)

LENGTHS = some_lengths(40)
every_sampler = pytest.mark.parametrize("build", SAMPLERS.values(), ids=SAMPLERS)


class Counting:
    """A stream that is no function of the epoch, and counts its draws."""

    def __init__(self, size):
        self.size, self.draws = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        self.draws += 1
        return iter(random.Random(self.draws).sample(range(self.size), self.size))


@copies_may_meet
@every_sampler
@settings(max_examples=40)
@given(streams, length_lists(60))
def test_batches_hold_exactly_the_stream(build, stream, lengths):
    lengths = lengths * 3  # enough for whole steps
    sampler = build(stream(len(lengths)), lengths)
    count, batches = len(sampler), list(sampler)
    assert sorted(flat(batches)) == sorted(drawn(stream(len(lengths)), lengths))
    assert len(batches) == count
    assert all(type(batch) is list and batch for batch in batches)
    assert {type(index) for index in flat(batches)} == {int}
    if sampler.batch_size is not None:
        assert all(len(batch) == sampler.batch_size for batch in batches[:-1])


@every_sampler
@pytest.mark.parametrize("stream", STREAMS.values(), ids=STREAMS)
def test_an_epoch_is_a_function_of_seed_and_epoch(build, stream):
    first, second = (build(stream(40), LENGTHS) for _ in range(2))
    epochs = [at_epoch(first, epoch) for epoch in range(3)]
    assert [at_epoch(second, epoch) for epoch in (2, 0, 2)] == [epochs[2], epochs[0], epochs[2]]
    assert epochs[0] != epochs[1] != epochs[2]
    assert at_epoch(build(stream(40), LENGTHS, seed=1), 0) not in epochs  # runs do not overlap


@every_sampler
def test_empty_tiny_and_zero_lengths(build):
    assert (len(build(range(0), [])), list(build(ShuffledSampler(0), []))) == (0, [])
    assert build(range(0), []).costliest() == []
    assert sorted(flat(build(range(9), [0] * 9))) == list(range(9))
    if build is not SAMPLERS["distributed"]:
        assert list(build(range(1), [3])) == [[0]]


@every_sampler
@pytest.mark.parametrize("stream", [range, ShuffledSampler, STREAMS["omni"]])
def test_passes_count_as_epochs_until_the_caller_takes_over(build, stream):
    expected = [at_epoch(build(stream(40), LENGTHS), epoch) for epoch in range(8)]
    sampler = build(stream(40), LENGTHS)
    iter(sampler), len(sampler), sampler.costliest(), sampler.state_dict()
    assert [list(sampler), list(sampler)] == expected[:2]
    assert next(iter(sampler)) == expected[2][0]
    assert list(sampler) == expected[3]
    sampler.sampler.set_epoch(7)  # the way frameworks call it
    assert list(sampler) == expected[7]
    with pytest.warns(UserWarning, match="epoch 7 is being served again"):
        assert list(sampler) == expected[7]
    assert list(sampler) == expected[7]  # and warns only once


@every_sampler
@pytest.mark.parametrize("stream", [ShuffledSampler, lambda n: DistributedSampler(range(n), 1, 0)])
def test_the_streams_epoch_is_the_epoch(build, stream):
    stream = stream(40)
    sampler = build(stream, LENGTHS)
    third = at_epoch(sampler, 3)
    assert stream.epoch == 3
    assert at_epoch(sampler, 3) == third
    stream.set_epoch(4)
    assert (sampler.epoch, list(sampler) != third) == (4, True)
    with pytest.warns(UserWarning, match="set_epoch"):
        list(sampler)


def test_counting_begins_at_the_streams_own_epoch():
    def build(epoch):
        return SAMPLERS["bucket"](OmniSampler(ProportionalStrategy([40]), epoch), LENGTHS)

    sampler = build(3)
    assert [list(sampler), list(sampler)] == [list(build(3)), list(build(4))]
    sampler.sampler.epoch = 9
    assert list(sampler) == list(build(9))


@every_sampler
def test_an_unshuffled_epoch_repeats_without_a_warning(build):
    sampler = build(range(40), LENGTHS, shuffle=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert at_epoch(sampler, 0) == list(sampler)


@every_sampler
def test_len_is_that_of_the_running_pass_and_draws_once(build):
    stream = Counting(40)
    sampler = build(stream, LENGTHS)
    for epoch in range(4):
        before = len(sampler)
        during = [len(sampler) for _ in sampler]
        assert during == [before] * before
        assert stream.draws == epoch + 1


@every_sampler
def test_global_generators_are_left_alone(build):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(build(RandomSampler(range(40)), LENGTHS))
    assert states() == before


def test_torchs_seed_moves_a_random_sampler():
    def run(seed):
        torch.manual_seed(seed)
        return list(SAMPLERS["bucket"](RandomSampler(range(40)), LENGTHS))

    assert run(1) == run(1) != run(2)


@every_sampler
def test_lengths_of_every_kind_give_one_plan(build, tmp_path):
    np.save(tmp_path / "lengths.npy", LENGTHS)
    kinds = (
        LENGTHS.tolist(),
        LENGTHS.astype(np.uint8),
        LENGTHS[:, None],
        torch.tensor(LENGTHS, dtype=torch.bfloat16),
        np.load(tmp_path / "lengths.npy", mmap_mode="r"),
    )
    assert [list(build(range(40), kind)) for kind in kinds] == [list(build(range(40), LENGTHS))] * 5


@every_sampler
@pytest.mark.parametrize(
    ("lengths", "error", "message"),
    [
        ([1, float("nan"), -1], ValueError, r"lengths\[1\] is nan"),
        ([1, 2, -1], ValueError, r"lengths\[2\] is -1"),
        ([1, 2, float("inf")], ValueError, r"lengths\[2\] is inf"),
        ([1, None, 2], TypeError, r"lengths\[1\] is None"),
        ([1, 2, "3"], TypeError, r"lengths\[2\] is '3'"),
        ([[1], [1, 2], [3]], ValueError, "sequence_lengths"),
        (3, TypeError, "list or an array"),
        ([1, 2], ValueError, "index 2, but lengths has 2"),
    ],
)
def test_bad_lengths_fail_at_construction(build, lengths, error, message):
    with pytest.raises(error, match=message):
        build(range(3), lengths)


@every_sampler
def test_bad_streams_fail_before_the_first_batch(build):
    class Liar(Counting):
        def __len__(self):
            return 39

    for stream, error, message in [
        (ShuffledSampler(41), ValueError, "index 40"),
        ([0, -1], ValueError, "index -1"),
        ([0.5, 1.0], TypeError, "single integers"),
        ([[0, 1], [2, 3]], TypeError, "single integers"),
        (iter(range(40)), TypeError, "have a length"),
        (Liar(40), ValueError, "yielded 40 indices"),
    ]:
        with pytest.raises(error, match=message):
            next(iter(build(stream, LENGTHS)))


@pytest.mark.parametrize("name", SAMPLERS)
def test_costliest(name):
    def cost(batch):
        return LENGTHS[batch].sum() if name == "packing" else padded_size([batch], LENGTHS)

    sampler = SAMPLERS[name](STREAMS["random"](40), LENGTHS)
    worst, batches = sampler.costliest(3), list(sampler)
    assert all(batch in batches for batch in worst)
    assert list(map(cost, worst)) == sorted(map(cost, batches), reverse=True)[:3]


@every_sampler
def test_restore_order(build):
    sampler = build(STREAMS["random"](40), LENGTHS)
    outputs = [torch.tensor(batch) * 10 for batch in sampler]
    assert torch.stack(sampler.restore_order(outputs)).tolist() == list(range(0, 400, 10))
    with pytest.raises(ValueError, match="one entry for each sample"):
        sampler.restore_order(outputs[1:])
    with pytest.raises(ValueError, match=r"not joined.*got 40 items$"):
        sampler.restore_order(torch.cat(outputs))
    with pytest.raises(ValueError, match=r"samples and \d+ entries.*Loader.map"):
        sampler.restore_order([output[1:] for output in outputs])
    with pytest.raises(TypeError, match="one field at a time"):
        sampler.restore_order([tuple(output) for output in outputs])


def test_restore_order_after_a_resume_keeps_each_output_at_its_index():
    saving, sampler = (SAMPLERS["bucket"](ShuffledSampler(8), LENGTHS) for _ in range(2))
    before = next(iter(saving))
    sampler.load_state_dict(saving.state_dict())
    assert sampler.restore_order(list(sampler)) == [None if i in before else i for i in range(8)]


@pytest.mark.filterwarnings("ignore:.*None")
@pytest.mark.parametrize("unreadable", [[1], [1, 2, 5, 6], [0, 1, 2, 5, 6]])
def test_restore_order_passes_over_samples_that_are_none(unreadable):
    dataset = [None if i in unreadable else {"x": [i] * (1 + i)} for i in range(8)]
    sampler = SAMPLERS["bucket"](ShuffledSampler(8), sequence_lengths(dataset, "x"))
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=DynamicCollator(skip_none=True))
    outputs = [None if batch is None else batch["x"][:, 0].tolist() for batch in loader]
    assert sampler.restore_order(outputs) == [None if i in unreadable else i for i in range(8)]


@every_sampler
def test_batches_are_fresh_and_samplers_pickle(build):
    sampler = build(ShuffledSampler(40), LENGTHS)
    expected = list(pickle.loads(pickle.dumps(sampler)))
    for batch in sampler:
        batch.clear()
    assert at_epoch(sampler, 0) == expected


@pytest.mark.parametrize(("stream", "persistent"), [("random", False), ("shuffled", True)])
def test_workers_advance_one_epoch_a_pass(stream, persistent):
    sampler, twin = (SAMPLERS["distributed"](STREAMS[stream](40), LENGTHS) for _ in range(2))
    loader = DataLoader(
        range(40),
        batch_sampler=sampler,
        collate_fn=list,
        num_workers=2,
        persistent_workers=persistent,
    )
    assert [list(loader) for _ in range(3)] == [at_epoch(twin, epoch) for epoch in range(3)]


@pytest.mark.parametrize(
    ("order", "offsets", "message"),
    [
        ([0, 1], [0, 2], "exactly once"),
        ([0, 1, 1], [0, 3], "exactly once"),
        ([0, 1, 2], [0, 2], "rise from 0 to 3"),
        ([0, 1, 2], [0, 2, 2, 3], "rise from 0 to 3"),
    ],
)
def test_a_policy_cannot_lose_or_repeat_samples(order, offsets, message):
    class Policy(PlannedBatchSampler):
        def cut(self, lengths):
            return order, offsets

    with pytest.raises(ValueError, match=message):
        list(Policy(range(3), [1, 2, 3]))
