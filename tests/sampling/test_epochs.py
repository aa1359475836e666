"""The rules of epochs in `docs/samplers.md`, against a naive model and under real loaders."""

import copy
import json
import warnings
from dataclasses import dataclass
from functools import cache
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from omniloader import (
    DistributedBatchSampler,
    FixedWeightStrategy,
    LengthBucketBatchSampler,
    OmniSampler,
    ShuffledSampler,
    TokenBudgetBatchSampler,
)
from tests.helpers import ROOT, at_epoch, flat, some_lengths
from tests.sampling.test_resuming import PINNED

LENGTHS = some_lengths(24)


def budget(stream, **options):
    return TokenBudgetBatchSampler(stream, LENGTHS, 60, **options)


def counted(**options):
    """A sampler whose passes count as epochs, and whose `len` varies with the epoch."""
    return budget(RandomSampler(LENGTHS, generator=torch.Generator()), pool_size=6, **options)


KINDS = {
    "counted": counted,
    "ours": lambda: budget(ShuffledSampler(24), pool_size=6),
    "set": lambda: budget(DistributedSampler(LENGTHS, 1, 0), pool_size=6),
    "windows": lambda: counted(window=7),
    "ranks": lambda: DistributedBatchSampler(counted(), 2, 1, grid_size=4),
}


@cache
def epoch_of(kind, epoch):
    return at_epoch(KINDS[kind](), epoch)


@dataclass(eq=False)
class ModelPass:
    epoch: int
    position: int
    taken: int = 0
    outlived: int = 0  # the longer passes that have ended within it


class Epochs(RuleBasedStateMachine):
    """The model knows an epoch only as a list of batches, and a place as an index into it."""

    @initialize(kind=st.sampled_from(list(KINDS)))
    def build(self, kind):
        self.kind, self.sampler = kind, KINDS[kind]()
        self.set, self.count = 0 if kind == "set" else None, 0
        self.open, self.ended, self.loaded, self.saved = [], None, None, []
        self.asked = False

    def batches(self, epoch):
        return epoch_of(self.kind, epoch)

    def coming(self):
        epoch = self.count if self.set is None else self.set
        return ModelPass(epoch, self.loaded[1] if self.loaded and self.loaded[0] == epoch else 0)

    def running(self):
        return next((p for p, _ in self.open[::-1] if self.set in (None, p.epoch)), None)

    def place(self):
        ended = self.ended if self.ended and self.set in (None, self.ended.epoch) else None
        this = self.running() or ended
        if not this and self.loaded and not (self.asked and self.loaded[0] != self.set):
            return self.loaded
        this = this or self.coming()
        return this.epoch, this.position

    def take(self, this, iterator, count):
        """Return whether the pass ran out."""
        expected = self.batches(this.epoch)[this.position :][:count]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "epoch . is being served again")
            assert list(islice(iterator, count)) == expected
        this.position, this.taken = this.position + len(expected), this.taken + len(expected)
        self.count = this.epoch + 1
        return len(expected) < count

    def end(self, ran_out):
        self.ended, _ = self.open.pop()
        if ran_out or self.ended.taken > 1:
            for this, _ in self.open:
                this.outlived += 1
            self.open = [each for each in self.open if each[0].taken > 1 or each[0].outlived < 2]

    @rule(count=st.sampled_from([1, 2, 3, 99]), keep=st.booleans())
    def start_a_pass(self, count, keep):
        """With `keep` the loop goes on later. Without, this is a peek, a break or a whole pass."""
        if self.asked:
            self.open = [each for each in self.open if each[0].taken > 1]
        self.open.append((self.coming(), iter(self.sampler)))
        self.loaded, self.asked = None, False
        ran_out = self.take(*self.open[-1], count)
        if ran_out or not keep:
            self.end(ran_out)

    @precondition(lambda self: self.open)
    @rule(count=st.sampled_from([1, 2, 99]))
    def go_on(self, count):
        if self.take(*self.open[-1], count):
            self.end(ran_out=True)

    @rule(epoch=st.integers(0, 3))
    def set_epoch(self, epoch):
        # Going back to the epoch of a pass that has ended is left to the tests below.
        if all(this.epoch != epoch for this, _ in self.open) or self.running():
            self.sampler.set_epoch(epoch)
            self.set, self.asked = epoch, True

    @rule()
    def look_without_taking(self):
        iter(self.sampler), self.sampler.costliest()

    @rule()
    def save(self):
        self.saved.append((json.dumps(self.sampler.state_dict()), self.place()))

    @precondition(lambda self: self.saved)
    @rule(data=st.data(), fresh=st.booleans())
    def load(self, data, fresh):
        state, (epoch, position) = data.draw(st.sampled_from(self.saved))
        if fresh:
            saved = self.saved
            self.build(self.kind)
            self.saved = saved
        self.sampler.load_state_dict(json.loads(state))
        self.open, self.ended, self.loaded = [], None, (epoch, position)
        if position == len(self.batches(epoch)):
            epoch = self.set if self.asked and self.set >= epoch else epoch + 1
        self.set, self.count, self.asked = None if self.set is None else epoch, epoch, False

    @invariant()
    def epoch_and_len_are_the_running_or_the_coming_ones(self):
        epoch = (self.running() or self.coming()).epoch
        assert (self.sampler.epoch, len(self.sampler)) == (epoch, len(self.batches(epoch)))

    @invariant()
    def the_state_leads_to_the_place(self):
        epoch, position = self.place()
        twin = KINDS[self.kind]()
        twin.load_state_dict(self.sampler.state_dict())
        assert list(twin) == (self.batches(epoch)[position:] or self.batches(epoch + 1))

    @invariant()
    def a_copy_serves_as_many_batches_as_it_says(self):
        twin = copy.deepcopy(self.sampler)
        assert len(twin) == len(self.batches(self.coming().epoch))


TestEpochs = Epochs.TestCase
TestEpochs.settings = settings(max_examples=50, stateful_step_count=14)


def loader_of(sampler, kind=DataLoader, **options):
    return kind(range(24), batch_sampler=sampler, collate_fn=list, **options)


def rest_from(state, build=counted):
    sampler = build()
    sampler.load_state_dict(state)
    return list(sampler)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 1, "snapshot_every_n_steps": 3},
        {"num_workers": 2, "snapshot_every_n_steps": 4, "persistent_workers": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.processes
def test_a_stateful_loader_resumes_the_loop_that_saved_it(options, sets_epoch):
    def run(first_epoch=0, state=None):
        sampler = LengthBucketBatchSampler(RandomSampler(LENGTHS), LENGTHS, 5)
        loader = loader_of(sampler, StatefulDataLoader, **options)
        loader.load_state_dict(state or {})
        for epoch in range(first_epoch, 3):
            if sets_epoch:
                sampler.set_epoch(epoch)
            for batch in loader:
                yield batch, epoch, copy.deepcopy(loader.state_dict())
            yield None, epoch + 1, copy.deepcopy(loader.state_dict())

    def batches(events):
        return [batch for batch, *_ in events if batch]

    unbroken = list(run())
    for at in (3, 4, 5):  # before the first epoch's last batch, on it, and after the loop
        first = list(islice(run(*unbroken[at][1:]), 2))
        assert batches([*first, *run(*first[-1][1:])]) == batches(unbroken[at + 1 :]), at


def test_a_stateful_loader_moves_on_from_a_last_batch_between_two_snapshots():
    def resumed(state):
        sampler = LengthBucketBatchSampler(range(24), LENGTHS, 6)
        loader = loader_of(sampler, StatefulDataLoader, num_workers=1, snapshot_every_n_steps=3)
        loader.load_state_dict(state)
        sampler.set_epoch(1 if state else 0)
        return [(batch, copy.deepcopy(loader.state_dict())) for batch in loader]

    second_epoch = resumed(resumed({})[-1][1])
    expected = at_epoch(LengthBucketBatchSampler(range(24), LENGTHS, 6), 1)
    assert [batch for batch, _ in second_epoch] == expected
    assert [batch for batch, _ in resumed(second_epoch[0][1])] == expected[1:]


@pytest.mark.filterwarnings("ignore:torch.distributed is ", "ignore:TypedStorage")
@pytest.mark.parametrize("taken", [0, 3, 99])
def test_a_distributed_checkpoint_loads_into_a_fresh_sampler(taken, tmp_path):
    saving, loading = counted(), counted()
    list(islice(saving, taken))
    dcp.save({"sampler": saving}, checkpoint_id=tmp_path)
    dcp.load({"sampler": loading}, checkpoint_id=tmp_path)
    assert list(loading) == (epoch_of("counted", 0)[taken:] or epoch_of("counted", 1))


@pytest.mark.filterwarnings("ignore:torch.distributed is ", "ignore:TypedStorage")
def test_format_1_opens_from_a_distributed_checkpoint(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/state_format_1.json").read_text())["budget"]
    dcp.save({"sampler": saved["mid_epoch"]}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    converted = torch.load(tmp_path / "old.pt", weights_only=True)
    assert rest_from(converted["sampler"], PINNED["budget"]) == saved["rest"]


@pytest.mark.parametrize("prefetch", [1, 9], ids=["some batches", "the whole epoch"])
def test_an_iterator_that_prefetched_before_a_load_refuses_to_go_on(prefetch):
    saving, sampler = counted(), counted()
    list(islice(saving, 3))
    loader = loader_of(sampler, num_workers=2, prefetch_factor=prefetch)
    old = iter(loader)
    sampler.load_state_dict(saving.state_dict())
    with pytest.raises(RuntimeError, match="before load_state_dict"):
        next(old)
    assert list(loader) == epoch_of("counted", 0)[3:]


def test_an_iterator_that_has_not_begun_follows_a_load():
    saving, sampler = counted(), counted()
    list(islice(saving, 3))
    unused = iter(loader_of(sampler))
    sampler.load_state_dict(saving.state_dict())
    assert list(unused) == epoch_of("counted", 0)[3:]


def test_a_state_ahead_of_the_loop_is_refused():
    sampler, count = counted(), len(epoch_of("counted", 0))
    for taken, _ in enumerate(loader_of(sampler, num_workers=2), 1):
        if taken < count:
            with pytest.raises(
                RuntimeError, match=f"drawn {min(4, count - taken)} batches.*Loader"
            ):
                sampler.state_dict()
            assert (sampler.epoch, len(sampler)) == (0, count)
    assert sampler.state_dict()["finished"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("inner", [lambda loader: next(iter(loader)), list], ids=["peek", "pass"])
def test_an_inner_pass_leaves_the_outer_its_place(workers, inner):
    sampler, expected = counted(), epoch_of("counted", 0)
    loader = loader_of(sampler, num_workers=workers)
    for taken, batch in enumerate(loader, 1):
        assert batch == expected[taken - 1]
        if taken in (1, 2, len(expected) - 1):
            inner(loader)
            assert rest_from(sampler.state_dict(taken)) == expected[taken:]
    assert list(loader) == epoch_of("counted", 1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_an_iterator_kept_from_a_peek_does_not_hold_the_place_for_ever(workers, sets_epoch):
    sampler = counted()
    loader = loader_of(sampler, num_workers=workers)
    kept = iter(loader)
    next(kept)
    sampler.set_epoch(0) if sets_epoch else list(loader)
    list(loader)
    assert rest_from(sampler.state_dict()) == epoch_of("counted", 1 if sets_epoch else 3)


def test_closing_an_iterator_ends_its_pass():
    sampler = counted()
    batches = iter(sampler)
    next(batches), next(batches)
    batches.close()
    assert (sampler.epoch, list(batches)) == (1, [])


def test_restore_order_refuses_outputs_from_before_a_peek_at_another_epoch():
    sampler = LengthBucketBatchSampler(range(24), LENGTHS, 3)
    outputs = list(sampler)
    next(iter(sampler))
    with pytest.raises(ValueError, match="stopped after 1 of its 8 batches"):
        sampler.restore_order(outputs)


def test_the_state_of_a_wrapped_sampler_is_refused():
    next(iter(DistributedBatchSampler(inner := counted(), 2, 0)))
    with pytest.raises(RuntimeError, match="only it knows"):
        inner.state_dict()


@pytest.mark.parametrize("taken", [2, 5])  # before and after the first snapshot within the epoch
@pytest.mark.parametrize("grid_size", [None, 2])
@pytest.mark.processes
def test_a_loader_cannot_replay_its_batches_on_another_world_size(taken, grid_size):
    def loader(size):
        inner = LengthBucketBatchSampler(ShuffledSampler(24), LENGTHS, 2)
        sampler = DistributedBatchSampler(inner, size, 0, grid_size=grid_size)
        return loader_of(sampler, StatefulDataLoader, num_workers=1, snapshot_every_n_steps=3)

    before, after = loader(2), loader(1)
    list(islice(before, taken))
    after.load_state_dict(before.state_dict())
    with pytest.raises(ValueError, match="snapshot_every_n_steps=1"):
        list(after)


class Favourites:
    """A user's stream, which serves the samples that have a weight."""

    def __init__(self, weights):
        self.weights = weights

    def __len__(self):
        return 4

    def __iter__(self):
        return iter([index for index in range(24) if self.weights[index]][:4])


@pytest.mark.parametrize(
    "build",
    [
        lambda weights: WeightedRandomSampler(weights, 4, replacement=False),
        Favourites,
        lambda weights: Favourites(weights.numpy().copy()),
        lambda weights: Favourites(weights.tolist()),
    ],
)
def test_len_does_not_freeze_the_weights(build):
    stream = build(torch.tensor([1.0] * 4 + [0.0] * 20).double())
    sampler = budget(stream)
    assert sorted(flat(sampler)) == [0, 1, 2, 3]
    len(sampler)
    stream.weights[0], stream.weights[23] = 0.0, 1.0
    assert sorted(flat(sampler)) == [1, 2, 3, 23]


class Joined:
    """A user's stream over other collections of indices."""

    def __init__(self, **parts):
        self.parts = parts

    def __len__(self):
        return 4

    def __iter__(self):
        return iter([int(index) for part in self.parts.values() for index in part])


def test_len_does_not_freeze_what_lies_deeper_in_a_stream():
    weights, some, others = torch.tensor([1.0] * 2 + [0.0] * 22).double(), [2], {3}
    inner = WeightedRandomSampler(weights, 2, replacement=False)
    sampler = budget(Joined(inner=inner, some=some, others=others))
    changes = {
        (1, 2, 3, 23): lambda: weights.copy_(
            weights.index_fill(0, torch.tensor(23), 1) * (torch.arange(24) > 0)
        ),
        (1, 3, 9, 23): lambda: some.__setitem__(0, 9),
        (1, 7, 9, 23): lambda: others.symmetric_difference_update({3, 7}),
    }
    for expected, change in changes.items():
        len(sampler)
        change()
        assert tuple(sorted(flat(sampler))) == expected


def test_len_does_not_freeze_a_list_or_a_mix():
    indices, mix = [0, 1], FixedWeightStrategy([12, 12], [1, 0], 6)
    growing, mixed = budget(indices), budget(OmniSampler(mix))
    len(growing), len(mixed)
    indices.append(2)
    mix.weights = [0, 1]
    assert sorted(flat(growing)) == [0, 1, 2]
    assert min(flat(mixed)) >= 12
