"""Scenarios for four gloo ranks, which one launch runs in turn. `test_ranks.py` starts it.

Every scenario gathers what the ranks served before it asserts, so that all of them fail alike.
"""

import json
import multiprocessing
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

from omniloader import Buckets, PackedCollator, Packs, Shards, StreamLoader
from tests.helpers import flat
from tests.streaming.common import (
    all_tokens,
    broken,
    failing,
    from_docs,
    is_quiet,
    mix,
    read,
    resumed,
    shards,
    stream,
    tokens,
    with_states,
)

SCENARIOS = []
GROUPS = {}
SOURCES = {
    "unequal": shards(70, 2, 9, 1, 25),
    "empty": shards(0, 30, 0, 0, 8, 0),
    "few": shards(31, 6),
    "one": shards(45),
}


def scenario(*sizes):
    """Run a function on the group of the first `size` ranks, for each size."""

    def register(function):
        SCENARIOS.extend((f"{function.__name__}-{size}", function, size) for size in sizes)

    return register


def gathered(value, group):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def trained(batches, group):
    """Return the batches, after a step of DDP on each, which hangs if the ranks' steps differ."""
    model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    seen = []
    for batch in batches:
        model(torch.ones(1)).backward()
        seen.append(batch)
    return seen


def outcome(loader):
    """Return the batches, the warnings and the error of one pass."""
    batches, error = [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            batches.extend(loader)
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
    return batches, [str(warning.message) for warning in caught], error


@scenario(1, 2, 3, 4)
def every_sample_once_in_equal_steps(group):
    for source, (policy, window) in product(SOURCES.values(), [("buckets", 9), ("packs", 25)]):
        loader = stream(source, policy, window=window, group=group)
        ranks, counts = zip(*gathered((trained(loader, group), loader.counts), group), strict=True)
        assert len({len(batches) for batches in ranks}) == 1
        assert tokens(flat(ranks)) == all_tokens(source)
        assert [each[0]["tokens"] for each in counts] == list(map(len, map(tokens, ranks)))


@scenario(2, 4)
def a_plain_iterable_with_groups_over_two_epochs(group):
    loader = stream(list(read((0, 50))), group=group, group_by="kind")
    epochs = [flat(gathered(trained(loader, group), group)) for _ in range(2)]
    assert tokens(epochs[0]) == tokens(epochs[1]) == all_tokens(shards(50))
    assert epochs[0] != epochs[1]
    assert all(len({sample["kind"] for sample in batch}) == 1 for batch in flat(epochs))


@scenario(2)
def ranks_run_dry_apart(group):
    for window, seed in product([2, 3, 4, 6, 100], range(3)):
        loader = stream(shards(9, 2, 2), Buckets(2), window=window, seed=seed, group=group)
        ranks = gathered(list(loader), group)
        assert [len(batches) for batches in ranks] == [4, 4]
        assert tokens(flat(ranks)) == all_tokens(shards(9, 2, 2))


@scenario(4)
def what_no_split_can_even_is_counted(group):
    for size, steps in [(11, 2), (3, 0)]:
        loader = stream(shards(size, 0, 0, 0), Buckets(1), window=4, group=group)
        ranks = gathered((*outcome(loader), loader.counts[0]["skipped"]), group)
        for batches, (warning,), error, _ in ranks:
            assert (len(batches), error) == (steps, None)
            assert warning.startswith("3 samples were left out")
        served = tokens(flat(rank[0] for rank in ranks))
        assert len(served) + sum(rank[3] for rank in ranks) == len(all_tokens(shards(size)))


@scenario(3)
def drop_stops_all_with_the_first(group):
    def run(*sizes):
        loader = stream(shards(*sizes), "buckets", group=group, tail="drop")
        return gathered(outcome(loader), group)

    for batches, (warning,), error in run(60, 24, 40):
        assert (len(batches), error) == (8, None)
        assert "samples were left out" in warning
    assert [(len(batches), warned) for batches, warned, _ in run(24, 24, 24)] == [(8, [])] * 3
    assert all("a rank has none" in error for *_, error in run(5, 0, 5))


@scenario(3)
def a_restore_at_every_step_continues_batch_for_batch(group):
    def epochs(loader):
        return [each for _ in range(loader.epoch, 2) for each in with_states(loader)]

    def make(policy, tail="split"):
        return stream(shards(26, 2, 6), policy, window=7, group=group, tail=tail)

    for options in [("split",), ("buckets",), ("split", "drop")]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*were left out")
            unbroken = epochs(make(*options))
            matches, gifts = [], 0
            for i, (_, state) in enumerate(unbroken[: len(unbroken) // 2 + 2]):
                gifts += any(rank != state["rank"] for rank in json.loads(state["place"])["due"][1])
                state = gathered(state, group) if i % 2 else state
                matches.append(epochs(resumed(make(*options), state)) == unbroken[i + 1 :])
        assert all(flat(gathered(matches, group)))
        assert "drop" in options or sum(gathered(gifts, group))


@scenario(3)
def a_mix_is_restored_at_every_step(group):
    unbroken = list(islice(with_states(stream(mix(), "split", group=group)), 30))
    matches = [
        list(islice(with_states(resumed(stream(mix(), "split", group=group), state)), 10))
        == unbroken[i + 1 : i + 11]
        for i, (_, state) in enumerate(unbroken[:20])
    ]
    assert all(flat(gathered(matches, group)))


@scenario(4)
def four_then_three_then_two_ranks_serve_each_sample_once(world):
    for source, stop in product([shards(150, 4, 9, 1, 25), shards(170)], [1, 5, 9]):
        served, states = [], None
        for size, policy, steps in [(4, "budget", stop), (3, "split", 7), (2, "buckets", None)]:
            own = None
            if dist.get_rank() < size:
                loader = stream(source, policy, group=GROUPS[size])
                batches = list(islice(resumed(loader, states) if states else loader, steps))
                own = batches, loader.state_dict()
            ranks, states = zip(*gathered(own, world)[:size], strict=True)
            assert len({len(batches) for batches in ranks}) == 1
            served += flat(ranks)
        assert tokens(served) == all_tokens(source)


@scenario(4)
def a_step_has_batches_of_like_cost(group):
    loader = stream(shards(*[500] * 4), "buckets", window=300, group=group)
    costs = np.array(gathered([max(len(each["ids"]) for each in b) for b in loader], group))
    assert costs.mean() / costs.max(axis=0).mean() > 0.9


@scenario(4)
def ranks_that_share_a_model_get_the_same_batches(world):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    loader = stream(SOURCES["unequal"]).replace(group=groups[dist.get_rank() % 2])
    a, b, c, d = gathered(list(loader), world)
    assert (a, c) == (b, d)
    assert tokens(a + c) == all_tokens(SOURCES["unequal"])
    assert "group=" in outcome(stream(shards(9), num_replicas=2, rank=0))[2]


@scenario(2)
def presharded_ranks_get_equal_steps(group):
    rank = dist.get_rank()
    ranks = gathered(
        list(stream(shards(40 * rank + 3, first=rank), group=group, presharded=True)), group
    )
    assert len(ranks[0]) == len(ranks[1])
    assert tokens(flat(ranks)) == all_tokens(shards(3, 43))


@scenario(3)
def ranks_may_use_different_numbers_of_processes(group):
    options = [
        {},
        {"num_workers": 2, "prefetch_factor": 8},
        {"num_workers": 1, "num_readers": 2},
    ][dist.get_rank()]
    # Rounds of one step, so that a rank which prefetches is many rounds ahead of the others.
    plain = stream(SOURCES["unequal"], "buckets", window=6, group=group)
    busy = plain.replace(multiprocessing_context="forkserver", **options)
    same = trained(busy, group) == list(plain)
    assert all(gathered(same and is_quiet(), group))


@scenario(2)
def two_loaders_run_side_by_side(group):
    first, second = (stream(SOURCES["unequal"], group=group, seed=seed) for seed in (0, 1))
    together = list(zip(first, second, strict=False))
    first.set_epoch(0)
    second.set_epoch(0)
    assert all(gathered(together == list(zip(list(first), list(second), strict=False)), group))


@scenario(2)
def a_large_batch_is_handed_over(group):
    def heavy(count):
        return ({"ids": [n], "audio": bytes([n]) * 5_000_000} for n in range(count))

    batches = flat(stream(Shards([6, 0], heavy), Buckets(1), group=group))
    sound = [each["ids"][0] for each in batches if each["audio"] == bytes(each["ids"]) * 5_000_000]
    ranks = gathered(sound, group)
    assert (len(ranks[0]), sorted(flat(ranks))) == (3, [0, 1, 2, 3, 4, 5])


@scenario(3)
def an_error_on_one_rank_reaches_the_others(group):
    for what, options in [
        ("read", {"source": shards(*[200] * 3, read=broken)}),
        ("load", {"load": failing}),
    ]:
        loader = stream(shards(*[200] * 3), group=group).replace(**options)
        errors = gathered(outcome(loader)[2], group)
        assert all(f"{what} failed at position 30 of shard (1, 200)" in each for each in errors)
        assert sum("the stream ended on rank" in each for each in errors) == 2


@scenario(2)
def ranks_that_disagree_are_told(group):
    rank = dist.get_rank()
    for name, loader in [
        ("seed", stream(shards(20, 20), group=group, seed=rank)),
        ("shards", stream(shards(20, 20 + rank), group=group)),
    ]:
        assert all(f"{name} is" in error for error in gathered(outcome(loader)[2], group))


@scenario(2)
def a_rank_that_stops_early_does_not_hang_the_other(group):
    loader = stream(shards(200, 200), group=group)
    errors = gathered(outcome(islice(loader, 2) if dist.get_rank() else loader)[2], group)
    assert errors == ["RuntimeError: the stream ended on rank 1: its loop stopped", None]


@scenario(2)
def rounds_time_out_but_only_while_the_loop_waits(group):
    def make(pause):
        def slow(shard):
            for n, sample in enumerate(read(shard)):
                time.sleep(pause * (dist.get_rank() == 1 and n == 20))
                yield sample

        return stream(shards(40, 40, read=slow), group=group, timeout=1.5)

    errors = gathered(outcome(make(3))[2], group)
    assert "TimeoutError: rank 0 waited 1.5 s for ranks [1]" in errors[0]
    batches = iter(make(2))
    first = next(batches)
    time.sleep(2.5)
    assert tokens(flat(gathered([first, *batches], group))) == all_tokens(shards(40, 40))


class Bigrams(torch.nn.Embedding):
    def forward(self, batch):
        return super().forward(batch["input_ids"])


@scenario(3)
def the_documented_loss_is_the_mean_over_all_targets_of_a_step(group):
    def make():
        torch.manual_seed(0)
        model = Bigrams(7, 7, dtype=torch.float64)
        return model, torch.optim.SGD(model.parameters(), lr=1)

    def load(sample):
        return {"input_ids": [token**2 % 7 for token in sample["ids"]]}

    loader = stream(SOURCES["unequal"], "packs", load=load, group=group)
    steps = list(zip(*gathered(list(loader), group), strict=True))
    assert len(steps) % 5, "the last accumulation is to be partial"
    expected, optimizer = make()
    for at in range(0, len(steps), 5):
        rows = [torch.tensor(sample["input_ids"]) for sample in flat(flat(steps[at : at + 5]))]
        inputs, targets = (
            torch.cat([row[:-1] for row in rows]),
            torch.cat([row[1:] for row in rows]),
        )
        torch.nn.functional.cross_entropy(expected.weight[inputs], targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    model, optimizer = make()
    parallel = DistributedDataParallel(model, process_group=group)
    from_docs("train_epoch")(parallel, optimizer, loader.replace(collate_fn=PackedCollator()), 5)
    torch.testing.assert_close(model.weight, expected.weight, rtol=0, atol=1e-6)


@scenario(4)
def all_states_survive_a_sharded_checkpoint(world):
    def entry(loader):
        return {"loader": json.dumps(from_docs("all_states")(loader))}

    unbroken, loader, fresh = (stream(SOURCES["unequal"]) for _ in range(3))
    head = list(islice(loader, 3))
    with tempfile.TemporaryDirectory() as own:
        folder, checkpoint = gathered(own, world)[0], entry(fresh)
        dcp.save(entry(loader), checkpoint_id=folder)
        dcp.load(checkpoint, checkpoint_id=folder)
        dist.barrier()
    rest = list(resumed(fresh, json.loads(checkpoint["loader"])))
    assert all(gathered(head + rest == list(unbroken), world))


@scenario(4)
def a_loader_may_be_older_than_the_process_group(world):
    assert tokens(flat(gathered(list(EARLY), world))) == all_tokens(SOURCES["few"])


@scenario(4)
def rounds_leave_no_keys_in_the_store(world):
    store = dist.distributed_c10d._get_default_store()
    before = gathered(store.num_keys(), world)[0]
    list(StreamLoader(shards(300, 9), Packs(24), "ids", window=10))
    dist.barrier()
    assert gathered(store.num_keys(), world)[0] <= before + 4


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    # Workers start from a server without threads: a plain fork beside gloo's can hang.
    multiprocessing.set_forkserver_preload(["tests.streaming.on_ranks"])
    EARLY = stream(SOURCES["few"])
    dist.init_process_group("gloo", timeout=timedelta(seconds=180))
    GROUPS.update({size: dist.new_group(list(range(size))) for size in (1, 2, 3, 4)})
    results = {}
    for name, function, size in SCENARIOS:
        if len(sys.argv) > 2 and sys.argv[2] not in name:
            continue
        began, error = time.monotonic(), ""
        try:
            if dist.get_rank() < size:
                function(GROUPS[size])
        except Exception:
            error = traceback.format_exc()
        results[name] = "".join(gathered(error, None))
        if dist.get_rank() == 0:
            print(f"{name}: {time.monotonic() - began:.1f} s {error}", flush=True)
            Path(sys.argv[1]).write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
