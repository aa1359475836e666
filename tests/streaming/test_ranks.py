"""Real gloo ranks."""

import random
import tempfile
import time
import warnings
from datetime import timedelta
from itertools import islice, product

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from omniloader import Buckets, Loader, Packs, Shards
from omniloader._run.background import Signals
from omniloader._run.loader import server_of
from omniloader._run.peers import connect
from tests.helpers import chunks, flat
from tests.ranks import on_ranks
from tests.streaming.common import (
    all_tokens,
    broken,
    failing,
    is_quiet,
    mix,
    read,
    resumed,
    shards,
    stream,
    taken,
    tokens,
    with_states,
)

pytestmark = pytest.mark.processes

UNEQUAL = shards(70, 2, 9, 1, 25)
SOURCES = [UNEQUAL, shards(0, 30, 0, 0, 8, 0), shards(31, 6), shards(45)]
CHECKS = {2: [], 3: [], 4: []}


def ranks(size):
    """Have every rank run a function. One launch runs all of a size, in turn."""
    return CHECKS[size].append


def run_checks(size):
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    for check in CHECKS[size]:
        check()


@pytest.mark.parametrize("size", CHECKS)
def test_on_ranks(size):
    assert len(on_ranks(size, run_checks, size)) == size


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def trained(batches):
    """Return the batches, after a step of DDP on each, which hangs if the ranks' steps differ."""
    model, seen = DistributedDataParallel(torch.nn.Linear(1, 1)), []
    for batch in batches:
        model(torch.ones(1)).backward()
        seen.append(batch)
    return seen


def outcome(loader):
    """Return the batches, the warnings and the error of one loop."""
    batches, error = [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            batches.extend(loader)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    return batches, [str(warning.message) for warning in caught], error


def augmented(sample):
    return sample | {"noise": random.random()}


IN_SIX_LANES = {
    "shards": {"source": shards(150, 4, 60, 1, 25, 40, 30, 9), "policy": "split"},
    "mix": {"source": mix(), "policy": "buckets"},
    "groups": {"source": shards(200, 90), "group_by": "kind", "same_group": True},
}


def steps_in_six_lanes(states, count):
    """Return each stream's next steps, and its state after them."""
    result = {}
    for name, options in IN_SIX_LANES.items():
        loader = stream(**options, grid_size=6, load=augmented)
        width = 6 // server_of(loader).feed.world.num_replicas
        batches = taken(
            resumed(loader, states[name]) if states else loader, count and count * width
        )
        result[name] = chunks(batches, width), loader.state_dict()
    return result


def test_steps_and_states_are_the_same_on_any_ranks_that_divide_the_grid():
    unbroken, states, done = steps_in_six_lanes(None, 16), None, 0
    for size, count in [(2, 3), (6, 4), (1, 2), (3, 7)]:
        results = on_ranks(size, steps_in_six_lanes, states, count)
        states = {name: state for name, (_, state) in results[0].items()}
        for name, (expected, _) in unbroken.items():
            steps = list(map(flat, zip(*(rank[name][0] for rank in results), strict=True)))
            assert len(steps) == count
            assert steps == expected[done : done + count]
            assert all(rank[name][1] == states[name] for rank in results)
        done += count
    assert states == {name: state for name, (_, state) in unbroken.items()}


@ranks(3)
def batches_that_are_handed_over_keep_their_steps():
    loader = stream(**IN_SIX_LANES["shards"], grid_size=6)
    steps = zip(*gathered(chunks(list(loader), 2)), strict=True)
    assert list(map(flat, steps)) == chunks(list(loader.replace(num_replicas=1)), 6)


@ranks(2)
def a_batch_too_large_for_one_call_to_the_store_is_handed_over():
    def heavy(count):
        return ({"ids": [n], "audio": bytes([n]) * 5_000_000} for n in range(count))

    batches = flat(stream(Shards([4, 0], heavy), Buckets(1)))
    sound = [each["ids"][0] for each in batches if each["audio"] == bytes(each["ids"]) * 5_000_000]
    assert (len(sound), sorted(flat(gathered(sound)))) == (2, [0, 1, 2, 3])


def go_on(state, policy, count, grid_size):
    loader = stream(shards(170, 4, 9, 1, 25), policy, grid_size=grid_size)
    batches = trained(taken(resumed(loader, state) if state else loader, count))
    return batches, loader.state_dict() if dist.get_rank() == 0 else None


def test_rank_0s_state_alone_resumes_on_other_ranks_with_each_token_once():
    served, state = [], None
    # The first run stops within a step, and the second cannot finish that step as it was planned.
    for size, *run in [(2, "budget", 4, 6), (3, "budget", 4, 6), (4, "split", None, None)]:
        results = on_ranks(size, go_on, state, *run)
        served += flat(batches for batches, _ in results)
        state = results[0][1]
    assert tokens(served) == all_tokens(shards(170, 4, 9, 1, 25))


@ranks(3)
def every_sample_once_in_equal_steps():
    for source, (policy, window) in product(SOURCES, [("buckets", 9), ("packs", 25)]):
        loader = stream(source, policy, window=window)
        served, counts = zip(*gathered((trained(loader), loader.counts)), strict=True)
        assert tokens(flat(served)) == all_tokens(source)
        assert [each[0]["tokens"] for each in counts] == list(map(len, map(tokens, served)))


@ranks(2)
def ranks_run_dry_apart():
    for window, seed in product([2, 3, 6, 100], range(2)):
        served = gathered(list(stream(shards(9, 2, 2), Buckets(2), window=window, seed=seed)))
        assert [len(batches) for batches in served] == [4, 4]
        assert tokens(flat(served)) == all_tokens(shards(9, 2, 2))


@ranks(4)
def samples_too_few_for_a_last_step_are_served_all_the_same():
    for size, steps in [(11, 3), (3, 1)]:
        loader, everything = stream(shards(size, 0, 0, 0), Buckets(1), window=4), shards(size)
        batches = trained(loader)
        assert len(batches) == steps
        assert sorted({*tokens(flat(gathered(batches)))}) == all_tokens(everything)
        assert sum(gathered(loader.counts[0]["repeated"])) == 1
        pairs = flat(loader.replace().steps("samples"))
        assert len(pairs) == steps
        weighted = [batch for batch, weight in pairs if weight]
        assert tokens(flat(gathered(weighted))) == all_tokens(everything)


@ranks(2)
def a_changed_mix_is_drawn_anew_as_in_one_process():
    def later(**options):
        first = stream(mix(total_tokens=2000), "packs", window=200, grid_size=4, **options)
        first.skip(3)
        second = first.replace(data=mix([1, 5], total_tokens=2000))
        return chunks(list(second), 4 // options.get("num_replicas", 2))

    steps = zip(*gathered(later()), strict=True)
    assert list(map(flat, steps)) == later(num_replicas=1)


@ranks(3)
def drop_stops_all_with_the_first():
    def run(*sizes):
        return outcome(stream(shards(*sizes), "buckets", tail="drop"))

    batches, (warning,), error = run(60, 24, 40)
    assert (len(batches), error) == (8, None)
    assert "samples were left out" in warning
    assert run(24, 24, 24)[1:] == ([], None)
    assert "a lane has none" in run(5, 0, 5)[2]


@ranks(2)
def a_restore_at_every_batch_continues_batch_for_batch():
    def make():
        return stream(shards(26, 2, 6, 3), "split", window=7, grid_size=4)

    batches, states = zip(*with_states(make()), strict=True)
    assert gathered(states) == [states] * 2
    for i, state in enumerate(states[:-1]):
        # The documented way of the first release: every rank's state, in a list.
        assert tuple(resumed(make(), gathered(state) if i % 3 else state)) == batches[i + 1 :]


@ranks(4)
def a_step_has_batches_of_like_cost():
    loader = stream(shards(*[500] * 4), "buckets", window=300)
    costs = np.array(gathered([max(len(each["ids"]) for each in batch) for batch in loader]))
    assert costs.mean() / costs.max(axis=0).mean() > 0.9


@ranks(4)
def ranks_that_share_a_model_get_the_same_batches():
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    a, b, c, d = gathered(list(stream(UNEQUAL).replace(group=groups[dist.get_rank() % 2])))
    assert (a, c) == (b, d)
    assert tokens(a + c) == all_tokens(UNEQUAL)
    assert "group=" in outcome(stream(shards(9), num_replicas=2, rank=0))[2]
    backwards = gathered(list(stream(UNEQUAL, num_replicas=4, rank=3 - dist.get_rank())))
    assert backwards[::-1] == gathered(list(stream(UNEQUAL)))


@ranks(2)
def presharded_ranks_get_equal_steps_and_one_state():
    def make():
        rank = dist.get_rank()
        return stream(shards(*[20] * 2 * rank, 3, first=10 * rank), presharded=True)

    loader = make()
    head, state = taken(loader, 3), loader.state_dict()
    served = gathered(head + trained(resumed(make(), gathered(state)[0])))
    assert served == gathered(list(make()))
    assert tokens(flat(served)) == all_tokens(shards(3)) + all_tokens(shards(20, 20, 3, first=10))


@ranks(3)
def ranks_may_use_different_numbers_of_processes():
    options = [{}, {"num_workers": 2, "prefetch_factor": 8}, {"num_workers": 1, "num_readers": 2}]
    # Rounds of one step, so that a rank which prefetches is many rounds ahead of the others.
    plain = stream(UNEQUAL, "buckets", window=6)
    assert trained(plain.replace(**options[dist.get_rank()])) == list(plain)
    assert is_quiet()


@ranks(2)
def two_loaders_run_side_by_side_and_leave_few_keys_in_the_store():
    first, second = (stream(UNEQUAL, seed=seed) for seed in (0, 1))
    together = list(zip(first, second, strict=False))
    first.set_epoch(0)
    second.set_epoch(0)
    store = dist.distributed_c10d._get_default_store()
    before = gathered(store.num_keys())[0]
    assert together == list(zip(list(first), list(second), strict=False))
    dist.barrier()
    assert gathered(store.num_keys())[0] <= before + 2


@ranks(3)
def an_error_on_one_rank_reaches_the_others():
    for what, options in [
        ("read", {"data": shards(*[200] * 3, read=broken)}),
        ("load", {"load": failing}),
    ]:
        errors = gathered(outcome(stream(shards(*[200] * 3)).replace(**options))[2])
        assert all(f"{what} failed at position 30 of shard [1, 200]" in each for each in errors)
        assert sum("the stream ended on rank" in each for each in errors) == 2


@ranks(2)
def ranks_that_disagree_or_stop_early_do_not_hang():
    rank = dist.get_rank()
    assert "differ in seed" in outcome(stream(shards(20, 20), seed=rank))[2]
    assert "differ in shards" in outcome(stream(shards(20, 20 + rank)))[2]
    loader = stream(shards(200, 200))
    errors = gathered(outcome(islice(loader, 2) if rank else loader)[2])
    assert errors == ["RuntimeError: the stream ended on rank 1: its loop stopped", None]


@ranks(2)
def rounds_time_out_but_only_while_the_loop_waits():
    def make(pause):
        def slow(shard):
            for n, sample in enumerate(read(shard)):
                time.sleep(pause * (dist.get_rank() == 1 and n == 40))
                yield sample

        return stream(shards(90, 90, read=slow), window=30, timeout=1.5 + 9 * dist.get_rank())

    assert "TimeoutError: rank 0 waited 1.5 s for ranks [1]" in gathered(outcome(make(2.5))[2])[0]
    batches = iter(make(2))
    first = next(batches)
    time.sleep(2.3)
    assert tokens(flat(gathered([first, *batches]))) == all_tokens(shards(90, 90))


@ranks(2)
def a_rank_that_is_never_joined_raises_before_the_groups_timeout():
    for lone, data in [(0, UNEQUAL), (1, list(read((0, 40))))]:
        store = dist.distributed_c10d._get_default_store()
        store.set_timeout(timedelta(seconds=2))
        loader = Loader(data, Packs(24), "ids", collate_fn=list)
        if dist.get_rank() != lone:  # it opens a link too, but never speaks
            connect(server_of(loader).feed.world, Signals(), 0)
        else:
            error = outcome(loader)[2]
            assert f"waited 1 s for ranks [{1 - lone}]" in error
            assert "num_replicas=1" in error
        store.set_timeout(timedelta(seconds=120))
        dist.barrier()


@ranks(3)
def a_sharded_checkpoint_may_hold_the_loader():
    unbroken, loader, fresh = (stream(UNEQUAL) for _ in range(3))
    head = list(islice(loader, 3))
    with tempfile.TemporaryDirectory() as own:
        folder = gathered(own)[0]
        dcp.save({"loader": loader}, checkpoint_id=folder)
        dcp.load({"loader": fresh}, checkpoint_id=folder)
        dist.barrier()
    assert head + list(fresh) == list(unbroken)


@ranks(2)
def a_loader_may_be_older_than_the_process_group():
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    loader = stream(shards(31, 6))
    dist.init_process_group("gloo", store=dist.PrefixStore("again", store), rank=rank, world_size=2)
    assert gathered(list(loader)) == gathered(list(stream(shards(31, 6))))
