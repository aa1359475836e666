from collections import namedtuple

import pytest
import torch

from omniloader import Buckets, Budget, Loader, Packs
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


def test_every_rank_gets_all_results_even_with_fewer_samples_than_ranks():
    assert on_ranks(3, several_sizes) == [[True] * 3] * 3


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


def test_map_says_what_it_cannot_do():
    def never_fits(batch):
        raise torch.OutOfMemoryError

    loader = Loader(rows(9), Budget(100), pad_id=0)
    with pytest.raises(torch.OutOfMemoryError):
        loader.map(never_fits)
    with pytest.raises(ValueError, match="a row for each"):
        loader.map(lambda batch: sums(batch).sum())
    with pytest.raises(ValueError, match="several pieces"):
        Loader(rows(9), Packs(4, oversize="split"), causal=True).map(sums)
    with pytest.raises(TypeError, match="with_indices"):
        Loader(shards(20), Budget(100), pad_id=0).map(sums)
