"""A plain DataLoader of labelled token sequences."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from omniloader._core.seeding import permutation
from omniloader.collate import pad_collate
from omniloader.data.memory import SequenceDataset
from omniloader.sampling.bucketing import LengthBucketBatchSampler


def make_loader(
    sequences: Iterable[Any],
    labels: Iterable[int],
    batch_size: int,
    seed: int = 0,
    **dataloader_kwargs: Any,
) -> DataLoader[Any]:
    """Return a DataLoader of labelled token sequences that pads the least possible.

    A batch is `(padded, lengths, mask, labels)`, as `pad_collate` makes it. Each loop over the
    loader gives the batches in a new order, but the same samples always share a batch.

    Args:
        sequences: The token ids of each sample.
        labels: The integer label of each sample.
        batch_size: The most samples in a batch. There are `ceil(n / batch_size)` batches.
        seed: The seed of the order of the batches. The epoch is mixed into it.
        **dataloader_kwargs: Arguments for the `DataLoader`, such as `num_workers` or `pin_memory`.

    Examples:
        >>> loader = make_loader([[5, 6, 7], [1], [8, 9], [2, 3, 4, 5]], [0, 1, 0, 1], 2)
        >>> sorted(padded.tolist() for padded, lengths, mask, labels in loader)
        [[[1, 0], [8, 9]], [[5, 6, 7, 0], [2, 3, 4, 5]]]
    """
    for name in dataloader_kwargs.keys() & {"shuffle", "sampler", "drop_last", "collate_fn"}:
        raise TypeError(
            f"make_loader decides {name} itself; to set it, build your own DataLoader with a "
            "LengthBucketBatchSampler"
        )
    dataset = SequenceDataset(sequences, labels)
    # Shuffle samples of equal length, or a file grouped by label would make one-class batches.
    scrambled: Any = permutation(len(dataset), seed=0)
    batch_sampler = LengthBucketBatchSampler(
        scrambled, dataset.lengths, batch_size, None, seed=seed, remainder="spread"
    )
    return DataLoader(
        dataset, batch_sampler=batch_sampler, collate_fn=pad_collate, **dataloader_kwargs
    )
