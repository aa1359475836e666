import numpy as np
import pytest
import torch

from omniloader import make_loader
from tests.helpers import some_lengths


def contents(loader):
    return [labels.tolist() for *_, labels in loader]


def numbered(size=50, **options):
    return make_loader([[1] * n for n in some_lengths(size)], range(size), 4, **options)


def test_the_batches_of_a_small_case():
    loader = make_loader(
        [[5, 6, 7], [1], np.array([8, 0], np.uint16), torch.tensor([2, 3, 4, 5])], [0, 1, 0, 1], 2
    )
    assert sorted([part.tolist() for part in batch] for batch in loader) == [
        [[[1, 0], [8, 0]], [1, 2], [[1, 0], [1, 1]], [1, 0]],
        [[[5, 6, 7, 0], [2, 3, 4, 5]], [3, 4], [[1, 1, 1, 0], [1, 1, 1, 1]], [0, 1]],
    ]
    assert [part.dtype for part in next(iter(loader))] == [
        torch.int64,
        torch.int64,
        torch.bool,
        torch.int64,
    ]


def test_passes_reorder_the_same_batches():
    loader = numbered()
    first, second, other_seed = contents(loader), contents(loader), contents(numbered(seed=1))
    assert first == contents(numbered()) != second != other_seed
    assert sorted(first) == sorted(second) == sorted(other_seed)


def test_a_file_grouped_by_label_makes_mixed_batches():
    loader = make_loader([[1]] * 400, np.repeat([0, 1], 200), 20)
    assert all(set(labels) == {0, 1} for labels in contents(loader))


def test_empty_and_tiny_input():
    assert contents(make_loader([], [], 4)) == []
    ((padded, lengths, _, _),) = make_loader([[]], [1], 4)
    assert (padded.shape, padded.dtype, lengths.tolist()) == ((1, 0), torch.int64, [0])


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.processes)])
def test_workers_change_nothing(context):
    plain, loader = (
        numbered(),
        numbered(num_workers=2, multiprocessing_context=context, persistent_workers=True),
    )
    assert [contents(loader), contents(loader)] == [contents(plain), contents(plain)]


@pytest.mark.parametrize(
    ("sequences", "labels", "error", "message"),
    [
        ([[1], [2]], [0], ValueError, "2 sequences but 1 labels"),
        ([[1], [2, 2.5]], [0, 1], TypeError, r"sequences\[1\] must hold integers"),
        ([[1]], [0.5], TypeError, "labels must hold integers"),
        ([[1]], ["cat"], ValueError, "labels must be numbers"),
        (["text"], [0], ValueError, r"sequences\[0\] must be numbers"),
        ([[[1], [2]]], [0], ValueError, "flat list"),
    ],
)
def test_bad_input_is_named(sequences, labels, error, message):
    with pytest.raises(error, match=message):
        make_loader(sequences, labels, 2)


def test_batching_options_are_refused_and_not_ignored():
    with pytest.raises(TypeError, match="decides drop_last"):
        numbered(drop_last=True)
