"""Long samples presented as pieces."""

import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch.utils.data import Dataset
from typing_extensions import override

from omniloader._checks import as_lengths, whole_number
from omniloader._core.pieces import split_lengths
from omniloader._pieces import read_piece

__all__ = ["ChunkedDataset"]


class ChunkedDataset(Dataset[Any]):
    """A dataset whose samples are cut into pieces of at most `max_length`, losing no token.

    Every value whose first axis has the sample's length is cut, and `position_ids` restart in each
    piece. Other values go into every piece, but a transcript or a target sequence is an error.

    Args:
        dataset: Anything with `len` and integer indexing.
        lengths: The length of each of its samples.
        max_length: The length of each piece. A sample's last piece may be shorter.
        overlap: The number of tokens at the end of a piece that also begin the next.
        truncate: Keep only each sample's first piece.

    Attributes:
        lengths: The length of each piece, to give to a batch sampler.

    Examples:
        >>> pieces = ChunkedDataset([{"ids": [1, 2, 3, 4, 5]}, {"ids": [6]}], [5, 1], 3)
        >>> [piece["ids"] for piece in pieces], pieces.lengths.tolist()
        ([[1, 2, 3], [4, 5], [6]], [3, 2, 1])
        >>> pieces.locate(1)
        (0, 3)
    """

    def __init__(
        self,
        dataset: Any,
        lengths: ArrayLike,
        max_length: int,
        *,
        overlap: int = 0,
        truncate: bool = False,
    ) -> None:
        whole = as_lengths(lengths)
        if whole.ndim != 1 or (whole % 1).any():
            raise ValueError("lengths must be one whole number for each sample: its token count")
        if len(whole) != len(dataset):
            raise ValueError(f"got {len(whole)} lengths for {len(dataset)} samples")
        max_length = whole_number("max_length", max_length)
        overlap = whole_number("overlap", overlap, 0)
        if overlap >= max_length:
            raise ValueError(f"overlap must be below max_length={max_length}, got {overlap}")
        if overlap and truncate:
            raise ValueError("overlap would have no effect: truncate=True keeps only one piece")
        self.dataset = dataset
        self._whole = whole.astype(np.int64)
        self._owners, self._starts, self.lengths = split_lengths(
            self._whole, max_length, overlap=overlap, truncate=truncate
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def locate(self, index: int) -> tuple[int, int]:
        """Return the index of the sample that a piece is from, and the token at which it starts."""
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} pieces")
        return self._owners.item(index), self._starts.item(index)

    @override
    def __getitem__(self, index: int) -> Any:
        at, start = self.locate(index)
        stop = start + self.lengths.item(index)
        return read_piece(self.dataset, at, self._whole.item(at), start, stop)
