"""Epochs, looks, states and counts, in one process."""

import copy
import pickle
import random
from itertools import islice, permutations

import numpy as np
import pytest
import torch

import omniloader as ol
from omniloader import Budget, Loader, Packs
from omniloader._run.loader import cursor_of, server_of
from tests.helpers import flat
from tests.loading.common import POLICIES, augmented, ids, rows, shards

both_kinds = pytest.mark.parametrize("data", [rows(60), shards(60)], ids=["indexed", "stream"])


def loader_of(data, policy=POLICIES["budget"], **options):
    return Loader(data, policy, **{"collate_fn": ids} | options)


@both_kinds
@pytest.mark.parametrize("looks", [4, 7, 40])
def test_looks_in_a_row_go_on_but_a_loop_still_serves_the_whole_epoch(data, looks):
    expected, loader = list(loader_of(data)), loader_of(data)
    fresh = loader.state_dict()
    shown = [next(iter(loader)) for _ in range(looks)]
    assert shown == (expected[:1] * 2 + expected * 9)[:looks]
    assert (loader.state_dict(), loader.counts[0]["samples"]) == (fresh, 0)
    served = []
    for batch in loader:
        served.append(batch)
        resumed = loader_of(data)
        resumed.load_state_dict(loader.state_dict())
        assert resumed.epoch or set(flat([*served, *resumed])) == set(range(60))
    assert (sorted(served), loader.epoch, loader.counts[0]["samples"]) == (sorted(expected), 1, 60)


@both_kinds
def test_a_look_moves_nothing(data):
    expected, loader = list(loader_of(data)), loader_of(data)
    fresh = loader.state_dict()
    assert next(iter(loader)) == expected[0]
    assert (loader.state_dict(), loader.counts[0]["samples"]) == (fresh, 0)
    kept = iter(loader)
    next(kept)
    assert list(loader) == expected
    with pytest.raises(RuntimeError, match="out of date"):
        next(kept)


@both_kinds
def test_a_look_inside_a_loop_leaves_that_loop_alone(data):
    expected, loader, served = list(loader_of(data)), loader_of(data), []
    for batch in loader:
        served.append(batch)
        state = loader.state_dict()
        if len(served) in (1, 3):
            next(iter(loader))
        assert loader.state_dict() == state
    assert (served, loader.epoch) == (expected, 1)


@both_kinds
def test_a_state_of_a_second_iterator_is_an_error_once_the_first_goes_on(data):
    loader = loader_of(data)
    first, second = iter(loader), iter(loader)
    next(first), next(first), next(second)
    assert loader.state_dict()["epoch"] == 1
    with pytest.raises(RuntimeError, match="second iterator"):
        next(first)
    assert next(second)


@both_kinds
def test_an_iterator_is_never_older_than_the_state(data):
    loader = loader_of(data, num_workers=2)
    expected = [(batch, loader.state_dict()) for batch in loader]
    unstarted, started = iter(loader), iter(loader)
    next(started)
    loader.load_state_dict(expected[2][1])
    assert next(unstarted) == expected[3][0]
    with pytest.raises(RuntimeError, match="out of date"):
        next(started)


@both_kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_skip_passes_over_steps_before_a_loop_and_within_one(data, workers):
    expected = list(loader_of(data, grid_size=2))
    loader = loader_of(data, grid_size=2, num_workers=workers)
    loader.skip(2)
    batches = iter(loader)
    assert list(islice(batches, 2)) == expected[4:6]
    loader.skip(3)
    state = loader.state_dict()
    assert list(batches) == expected[12:]
    loader.load_state_dict(state)
    assert list(loader) == expected[12:]


@both_kinds
def test_skip_loads_nothing(data):
    loader = loader_of(data, load=lambda sample: 1 / 0)
    with pytest.warns(UserWarning, match="stopped at the epoch's end"):
        loader.skip(1000)
    assert loader.epoch == 1


@both_kinds
def test_the_loops_own_generators_are_left_as_they_were(data):
    def draws(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return augmented({})

    assert draws(list) == draws(lambda: list(loader_of(data, load=augmented)))
    assert draws(list) == draws(lambda: list(loader_of(data, num_workers=1)))


@both_kinds
def test_none_samples_are_left_out_and_counted_with_one_warning(data):
    loader = loader_of(data, load=lambda sample: sample if sample["id"] % 5 == 0 else None)
    with pytest.warns(UserWarning, match="is None") as caught:
        served = list(loader.with_indices())
    assert sorted(flat(batch for _, batch in served)) == list(range(0, 60, 5))
    assert all(0 < len(indices) == len(batch) for indices, batch in served)
    assert (len(caught), loader.counts[0]["unreadable"], loader.counts[0]["samples"]) == (1, 48, 12)


@both_kinds
def test_counts_are_what_was_served_and_go_on_after_a_resume(data):
    loader, seen = Loader(data, Budget(48), pad_id=0), np.zeros(3, int)
    for stop in (None, 4, None):
        for batch in islice(loader, stop):
            mask = batch["attention_mask"]
            seen += len(mask), int(mask.sum()), int((mask == 0).sum())
            assert [loader.counts[0][name] for name in ("samples", "tokens", "padding")] == [*seen]
        state, loader = loader.state_dict(), Loader(data, Budget(64), pad_id=0)
        loader.load_state_dict(state)
    assert seen[0] == 120


@both_kinds
def test_a_loader_can_be_pickled_and_copied(data):
    loader = loader_of(data, num_workers=1, persistent_workers=True)
    list(loader)
    assert list(copy.copy(loader)) == list(pickle.loads(pickle.dumps(loader))) == list(loader)


def test_indexed_data_gets_the_samplers_batches():
    data, lengths = rows(900), [len(row["input_ids"]) for row in rows(900)]
    order = ol.ShuffledSampler(900, 3)
    buckets = ol.LengthBucketBatchSampler(order, lengths, 4, seed=3)
    assert list(Loader(data, batch_size=4, seed=3, collate_fn=ids)) == list(buckets)
    lazy = ol.ShuffledSampler(900, 3, lazy=True)
    packs = ol.PackingBatchSampler(lazy, lengths, 40, window=200, seed=3)
    loader = loader_of(data, Packs(40), seed=3, window=200, num_replicas=3, rank=1)
    assert len(loader) == len(expected := list(ol.DistributedBatchSampler(packs, 3, 1)))
    assert list(loader) == expected


SETTINGS = {
    "buckets on 2 of a grid of 6": (2, {"policy": ol.Buckets(3), "grid_size": 6}),
    "a budget on 3": (3, {"policy": Budget(48)}),
    "short pieces": (1, {"policy": Packs(7, oversize="split")}),
    "steps of long pieces on 2": (2, {"policy": Budget(12, oversize="split"), "step_size": 7}),
    "steps by tokens": (1, {"policy": Packs(30), "step_tokens": 70}),
}


@pytest.mark.parametrize("names", list(permutations(SETTINGS, 3))[::2], ids=", ".join)
def test_a_state_loads_on_any_ranks_and_settings_with_each_token_once(names):
    lengths = [len(row["input_ids"]) for row in rows(150)]
    data = [[100 * i + at for at in range(n)] for i, n in enumerate(lengths)]
    state, tokens = None, []
    for name, stop in zip(flat([name] * 2 for name in names), (2, 2, 2, 2, 2, None), strict=True):
        size, options = SETTINGS[name]
        for rank in range(size):
            loader = Loader(data, **options, collate_fn=flat, num_replicas=size, rank=rank)
            if state:
                loader.load_state_dict(state)
            # `steps` would need a process group.
            server, cursor = server_of(loader), cursor_of(loader)
            served = server.loaded(cursor.begin(), whole_steps=server.settings.has_step_size)
            for loaded, place, _ in islice(served, stop):
                tokens += flat(each.batch or [] for each in loaded if not each.is_repeat)
                cursor.commit(place)
            cursor.end()
        state = loader.state_dict()
    assert sorted(tokens) == flat(data)
    assert loader.epoch == 1


@pytest.mark.parametrize("steps", [{}, {"step_size": 8}, {"window": 12}])
@pytest.mark.parametrize("done", [2, 1000])
@pytest.mark.filterwarnings("ignore:skip stopped")
def test_other_data_or_another_seed_is_refused_and_changes_nothing(steps, done):
    loader = loader_of(rows(60), **steps)
    loader.skip(done)
    state = loader.state_dict()
    for other, message in [
        (loader_of(rows(61), **steps), "the data was 60"),
        (loader_of(rows(60, longest=19), **steps), "the data was 60"),
        (loader_of(rows(60), seed=1, **steps), "seed was 0 and is now 1"),
    ]:
        before = other.state_dict()
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
        assert other.state_dict() == before
        assert before.keys() == state.keys()


@pytest.mark.parametrize("steps", [{}, {"step_size": 8}])
def test_another_order_is_refused_within_an_epoch(steps):
    loader = loader_of(rows(60), **steps)
    loader.skip(2)
    with pytest.raises(ValueError, match=r"another order|other indices"):
        loader_of(rows(60), sampler=range(60), **steps).load_state_dict(loader.state_dict())


def test_a_samplers_state_loads():
    lengths = [len(row["input_ids"]) for row in rows(60)]
    sampler = ol.TokenBudgetBatchSampler(ol.ShuffledSampler(60), lengths, 48)
    batches, loader = iter(sampler), loader_of(rows(60))
    next(batches)
    loader.load_state_dict(sampler.state_dict())
    assert list(loader) == list(batches)


def test_batches_of_several_fields_go_on_as_steps():
    lengths = np.arange(80).reshape(40, 2) % 7 + 0.5
    batches = Loader(range(40), Budget((20, 20)), lengths, collate_fn=list)
    served = flat(islice(batches, 3))
    steps = batches.replace(step_size=8)
    steps.load_state_dict(batches.state_dict())
    served += flat(batch for batch, _ in flat(steps.steps("samples")))
    assert sorted(served) == list(range(40))


@both_kinds
def test_a_collator_that_draws_at_random_is_seeded_too(data):
    first, second = (loader_of(data, collate_fn=lambda _: random.random()) for _ in range(2))
    assert list(first) == list(second) != list(first)


@both_kinds
def test_a_warm_up_after_a_resume_leaves_the_rest_of_the_epoch(data):
    expected, loader = list(loader_of(data)), loader_of(data)
    loader.skip(3)
    loader.load_state_dict(loader.state_dict())
    for _ in loader:
        torch.optim.SGD([torch.zeros(1)]).step()
        break
    assert list(loader) == expected[3:]


def test_replace_keeps_a_skip_and_measures_new_data():
    loader = loader_of(rows(60), length="input_ids")
    loader.set_epoch(3)
    loader.skip(1)
    assert list(loader.replace()) == list(loader)
    other = loader_of(rows(60), length="input_ids").replace(seed=1).replace(data=rows(3))
    assert sorted(flat(other)) == [0, 1, 2]


def test_a_last_sample_that_is_too_few_for_the_ranks_is_repeated_and_counted():
    steps = loader_of(rows(9), step_size=4)
    steps.skip(2)
    for rank in range(2):
        batches = loader_of(rows(9), num_replicas=2, rank=rank)
        batches.load_state_dict(steps.state_dict())
        before = batches.counts[0]["samples"]
        assert (len(batches), list(batches), batches.epoch) == (3, [[8]], 1)
        counts = batches.counts[0]
        assert (counts["repeated"], counts["samples"] - before) == (rank, 1 - rank)
