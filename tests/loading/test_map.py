from collections import namedtuple

import pytest
import torch
import torch.distributed as dist

from omniloader import (
    Buckets,
    Budget,
    DynamicCollator,
    Loader,
    Mix,
    NativeLength,
    PackedCollator,
    Packs,
    Shards,
    padding_report,
)
from tests.loading.common import rows, shards
from tests.ranks import on_ranks


def sums(batch):
    return batch["input_ids"].sum(dim=1)


def check_map(size, workers=0):
    data, sizes = rows(size), []

    def limited(batch):
        assert not torch.is_grad_enabled()
        sizes.append(batch["input_ids"].numel())
        if sizes[-1] > 25:
            raise torch.OutOfMemoryError
        return sums(batch)

    expected = [sum(row["input_ids"]) for row in data]
    for policy in (Budget(100), Buckets(7, drop_last=True)):
        stream = Shards([data[:9], [], data[9:]], list)
        assert Loader(stream, policy, pad_id=0, window=70).map(limited) == expected
        loader = Loader(data, policy, pad_id=0, num_workers=workers)
        assert loader.map(sums) == expected
        sizes.clear()
        assert loader.map(limited) == expected
        assert sum(size > 25 for size in sizes) <= 4  # later batches were made smaller at once
        assert not sizes or sizes[0] == max(sizes)
    return True


def several_sizes():
    return [check_map(size) for size in (200, 2, 0)]


@pytest.mark.parametrize("workers", [0, 2])
def test_map_gives_a_one_by_one_loops_results_and_survives_running_out_of_memory(workers):
    check_map(200, workers)


@pytest.mark.processes
def test_every_rank_gets_all_results_even_with_fewer_samples_than_ranks():
    assert on_ranks(3, several_sizes) == [[True] * 3] * 3


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("MPS backend out of memory"), "the CPU's own"]
)
def test_running_out_of_memory_is_noticed_on_any_device(error):
    def limited(batch):
        if len(batch["id"]) > 2:
            raise error if isinstance(error, Exception) else torch.empty(2**60, dtype=torch.uint8)
        return batch["id"]

    assert Loader(rows(30), Budget(100), pad_id=0).map(limited) == list(range(30))


def in_step():
    """Every call is a collective, as under FSDP, so a rank with one call more would hang."""
    calls = 0

    def sharded(batch):
        nonlocal calls
        dist.all_reduce(number := torch.tensor([calls := calls + 1]))
        assert number == calls * dist.get_world_size()
        if dist.get_rank() == 1 and len(batch["id"]) > 3:
            raise MemoryError
        return batch.pop("id")

    def load(row):
        return row if row["id"] % 11 < 8 else None

    for data, size in ((rows(1), 1), (rows(40), 40), (shards(40), 40)):
        outputs = Loader(data, Budget(24), pad_id=0, load=load).map(sharded)
        assert outputs == [load({"id": i}) and i for i in range(size)]
    with pytest.raises(ValueError, match="the ranks differ in max_tokens"):
        Loader(rows(9), Budget(24 + dist.get_rank()), pad_id=0).map(sharded)
    with pytest.raises(ValueError, match="the ranks differ in the batches"):
        Loader(Shards([0], lambda _: rows(9 + dist.get_rank())), Budget(24), pad_id=0).map(sharded)
    return calls


@pytest.mark.processes
def test_all_ranks_call_the_function_equally_often():
    assert len(set(on_ranks(3, in_step))) == 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_batches_have_the_least_padding(is_stream):
    data, batches = rows(1003, longest=300), []
    loader = Loader(Shards([data], list) if is_stream else data, batch_size=8, pad_id=0)
    loader.map(lambda batch: batches.append(batch["id"].tolist()) or batch["id"])
    report = padding_report(batches, [len(row["input_ids"]) for row in data])
    assert report.waste == report.least_waste


def test_a_stream_is_grouped_and_truncated_as_in_a_loop():
    def first_tokens(batch):
        assert len(set((batch["id"] % 2).tolist())) == 1
        return batch["input_ids"]

    policy, parity = Budget(7, oversize="truncate"), lambda row: row["id"] % 2
    outputs = Loader(shards(30), policy, pad_id=0, group_by=parity).map(
        first_tokens, per_token=True
    )
    assert [each.tolist() for each in outputs] == [row["input_ids"][:7] for row in rows(30)]


@pytest.mark.filterwarnings("ignore:.*is None")
@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (Budget(48), {"pad_id": 0}),
        (Budget(48), {"collate_fn": DynamicCollator(side="left")}),
        (Packs(48), {"causal": True}),
        (Packs(48, regime=NativeLength(4)), {"causal": True}),
        (Packs(48, regime=NativeLength(4)), {"causal": False}),
        (Packs(48), {"collate_fn": PackedCollator(pad_to=50)}),
    ],
)
def test_outputs_for_each_token_are_cut_to_their_samples(policy, options):
    def outputs(batch):
        tokens, ids = batch["input_ids"], batch["id"]
        batch.clear()
        return {"tokens": tokens, "pairs": tokens[..., None].repeat(1, 1, 2).numpy(), "id": ids}

    data = rows(30)
    loader = Loader(data, policy, load=lambda row: row if row["id"] else None, **options)
    first, *found = loader.map(outputs, per_token=["tokens", "pairs"])
    assert first is None
    for row, own in zip(data[1:], found, strict=True):
        assert own["tokens"].tolist() == own["pairs"][:, 1].tolist() == row["input_ids"]
        assert own["id"] == row["id"]


def test_outputs_for_each_frame():
    clips = [torch.ones(n, 2) for n in (3, 1)]
    outputs = Loader(clips, Budget(9)).map(lambda batch: (batch.values,), per_token=True)
    assert [len(frames) for (frames,) in outputs] == [3, 1]


def test_outputs_keep_their_structure_and_own_their_memory():
    pair = namedtuple("pair", "first names")

    def outputs(batch):
        tokens = batch["input_ids"]
        return {
            "array": tokens.numpy()[:, :1],
            "pair": pair(tokens[:, 0], list(map(str, batch["id"].tolist()))),
        }

    for i, row in enumerate(Loader(rows(30), Budget(100), pad_id=0).map(outputs)):
        assert (row["array"].tolist(), row["pair"].first, row["pair"].names) == (
            [i + 1],
            i + 1,
            str(i),
        )
        assert (row["array"].base, row["pair"].first.untyped_storage().nbytes()) == (None, 8)


def test_samples_that_are_left_out_get_none_and_nothing_moves():
    with pytest.warns(UserWarning, match="skipping 1"):
        loader = Loader([[1, 2], None, [9] * 9, [4]], Budget(2, oversize="skip"), pad_id=0)
    loader.skip(1)
    state = loader.state_dict()
    with pytest.warns(UserWarning, match="is None"):
        assert loader.map(sums) == [3, None, None, 4]
    assert (loader.state_dict(), loader.counts[0]["unreadable"]) == (state, 0)


def test_a_stream_with_several_fields_and_samples_without_a_length():
    def fields(row):
        return None if row["id"] < 3 else (row["input_ids"], 1)

    loader = Loader(shards(12), Budget((40, 9)), fields, pad_id=0, window=2)
    with pytest.warns(UserWarning, match="position 0 of shard .* is None"):
        assert loader.map(lambda batch: batch["id"]) == [None] * 3 + list(range(3, 12))
    pairs = Loader(Shards([[[1, 2], [3, 4]]], list), Budget(9), lambda ids: ids, pad_id=0)
    assert pairs.map(sums) == [3, 7]


@pytest.mark.parametrize("by", ["tokens", "samples"])
def test_a_mix_that_ends_gives_what_a_plain_loop_is_served(by):
    data = rows(60)
    mix = Mix([Shards([data[:7], data[7:9]], list), data[9:]], [1, 3], by=by, total_tokens=3000)
    plain = Loader(mix, Buckets(1), window=1, shuffle=False, pad_id=0)
    expected = [batch["id"].item() for batch in plain]
    loader = Loader(mix, Budget(90), pad_id=0, window=50, grid_size=2)
    assert loader.map(lambda batch: batch["id"].tolist()) == expected
    with pytest.warns(UserWarning, match="skip"):
        short = loader.replace(policy=Budget(6, oversize="skip")).map(lambda batch: batch["id"])
    assert short == [i if len(data[i]["input_ids"]) <= 6 else None for i in expected]


def test_no_progress_bar_goes_into_a_log(capsys):
    Loader(rows(9), Budget(100), pad_id=0).map(sums)
    assert capsys.readouterr().err == ""


def test_map_says_what_it_cannot_do():
    def never_fits(batch):
        raise torch.OutOfMemoryError

    loader = Loader(rows(9), Budget(100), pad_id=0)
    with pytest.raises(torch.OutOfMemoryError, match=r"at indices \[\d\]"):
        loader.map(never_fits)
    with pytest.raises(ValueError, match="a row for each"):
        loader.map(lambda batch: sums(batch).sum())
    with pytest.raises(ValueError, match="several pieces"):
        Loader(rows(9), Packs(4, oversize="split"), causal=True).map(sums)
    with pytest.raises(ValueError, match="several pieces"):
        Loader(shards(20), Packs(4, oversize="split"), causal=True).map(sums)
    with pytest.raises(ValueError, match="map each of its sources"):
        Loader(Mix([shards(20)], [1]), Budget(100), pad_id=0).map(sums)
    with pytest.raises(ValueError, match="num_readers cannot be used with map"):
        Loader(shards(20), Budget(100), pad_id=0, num_readers=1).map(sums)
    with pytest.warns(UserWarning, match="sampler has no effect on map"):
        assert Loader(rows(9), Budget(100), pad_id=0, sampler=[1]).map(sums) == loader.map(sums)
    with pytest.raises(ValueError, match="presharded"):
        Loader(shards(20), Budget(100), pad_id=0, presharded=True).map(sums)
    with pytest.raises(ValueError, match=r"in shard .*over max_tokens=5"):
        Loader(shards(20), Budget(5), pad_id=0).map(sums)
    with pytest.raises(ValueError, match="without to"):
        loader.map(sums, verify=False)


@pytest.mark.parametrize(
    ("options", "per_token", "message"),
    [
        ({}, "tokens", "True, False or a list"),
        ({}, ["token"], r"names 'token', but the output's keys are \['tokens', 'sums'\]"),
        ({}, True, "list their keys as per_token"),
        ({"collate_fn": DynamicCollator(masks=False)}, True, "needs a pack, or a batch with"),
        ({"collate_fn": PackedCollator(multiple_of=8)}, True, "round in the policy's regime"),
    ],
)
def test_per_token_says_what_it_cannot_do(options, per_token, message):
    loader = Loader(rows(9), Budget(100), **options or {"pad_id": 0})
    with pytest.raises((ValueError, TypeError), match=message):
        loader.map(lambda b: {"tokens": b["input_ids"], "sums": sums(b)}, per_token=per_token)
