"""A file of tokens as a dataset of its documents."""

import os
import struct
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from torch.utils.data import Dataset
from typing_extensions import override

from omniloader._checks import Array, whole_number
from omniloader.data._files import File, without_query

__all__ = ["TokenFile"]

# Megatron's index: this header, each sequence's length (int32), then its first byte (int64).
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# llm.c's header is 256 int32: one of these numbers, a version, and the number of tokens.
_LLM_C = {20240520: "<u2", 20240801: "<u4"}
_CHUNK = 2**24


class TokenFile(Dataset[dict[str, Array]]):
    """The documents of a token file, each as `{"input_ids": array}`.

    The file is mapped into memory, and each array is a read-only view of it.

    Args:
        path: Megatron's `.bin` file, which has its `.idx` beside it, or their common prefix. With
            `dtype` and `eos`, a flat file of tokens, which may have NumPy's or llm.c's header. A
            URL is downloaded to a temporary folder.
        dtype: The type of a flat file's tokens, such as `"uint16"`.
        eos: The token that ends each document of a flat file. The file is read once to find them.

    Attributes:
        lengths: Each document's number of tokens.

    Examples:
        >>> path = getfixture("tmp_path") / "corpus.bin"
        >>> np.array([5, 6, 0, 7, 0], "uint16").tofile(path)
        >>> documents = TokenFile(path, dtype="uint16", eos=0)
        >>> documents.lengths.tolist(), documents[1]["input_ids"].tolist()
        ([3, 2], [7, 0])
    """

    _is_pure = True  # reading draws no random number, so a loader need not seed it

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        dtype: DTypeLike | None = None,
        eos: int | None = None,
    ) -> None:
        path = os.path.expanduser(path)
        if (dtype is None) != (eos is None):
            raise ValueError("a flat file needs both dtype and eos; Megatron's files need neither")
        name = without_query(path)
        if dtype is None:
            self._read_index(name.removesuffix(".bin").removesuffix(".idx"), path[len(name) :])
        else:
            self._path, self._dtype = os.path.abspath(File(path).local()), np.dtype(dtype)
            self._offset = _first_byte(self._path, name, self._dtype)
            self._scan(name, whole_number("eos", eos, 0))

    def __len__(self) -> int:
        return len(self.lengths)

    @override
    def __getitem__(self, index: int) -> dict[str, Array]:
        start = self._starts.item(index)
        return {"input_ids": self._tokens[start : start + self.lengths.item(index)]}

    @override
    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file again. Pickling the map would send all its tokens.
        return {name: value for name, value in vars(self).items() if name != "_tokens"}

    @cached_property
    def _tokens(self) -> Array:
        return np.asarray(np.memmap(self._path, self._dtype, "r", self._offset))

    def _read_index(self, prefix: str, query: str) -> None:
        try:
            index = File(f"{prefix}.idx{query}").local()
            header = np.fromfile(index, np.uint8, _HEADER.size).tobytes()
        except FileNotFoundError:
            raise FileNotFoundError(
                f"there is no index {prefix}.idx; for a flat file of tokens, pass dtype and eos"
            ) from None
        magic, version, code, count, _ = _HEADER.unpack(header.ljust(_HEADER.size))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _DTYPES:
            raise ValueError(f"{prefix}.idx is not a Megatron index of integer tokens")
        if os.path.getsize(index) < _HEADER.size + 12 * count:
            raise ValueError(f"{prefix}.idx is cut short: it should list {count} documents")
        self._path = os.path.abspath(File(f"{prefix}.bin{query}").local())
        self._dtype, self._offset = np.dtype(_DTYPES[code]), 0
        self.lengths: Array = np.fromfile(index, "<i4", count, offset=_HEADER.size)
        self._starts = np.fromfile(index, "<i8", count, offset=_HEADER.size + 4 * count)
        self._starts //= self._dtype.itemsize
        needed = int((self._starts + self.lengths).max(initial=0)) * self._dtype.itemsize
        if (size := os.path.getsize(self._path)) != needed:
            raise ValueError(
                f"{prefix}.bin has {size} bytes, but its index lists {needed}; it is cut short, or "
                "belongs to another index"
            )

    def _scan(self, name: str, eos: int) -> None:
        tokens, dtype = self._tokens, self._dtype
        chunks = range(0, len(tokens), _CHUNK)
        ends = np.concatenate(
            [np.flatnonzero(tokens[i : i + _CHUNK] == eos) + i + 1 for i in chunks]
        )
        if not len(ends):
            raise ValueError(f"{name} never holds eos={eos} when read as {dtype}; check both")
        self._starts = np.append(0, ends[ends < len(tokens)])
        self.lengths = np.diff(self._starts, append=len(tokens))


def _first_byte(path: str, name: str, dtype: np.dtype[Any]) -> int:
    """Return where a flat file's tokens begin. Raise if they cannot be of this type."""
    if dtype.kind not in "iu":
        raise TypeError(f"dtype must be a type of integer, got {dtype}")
    size, head = os.path.getsize(path), np.fromfile(path, np.uint8, 12).tobytes().ljust(12)
    if head.startswith(np.lib.format.MAGIC_PREFIX):  # some give raw tokens the ending .npy too
        saved = np.load(path, mmap_mode="r")
        if saved.dtype != dtype or saved.ndim != 1:
            raise ValueError(f"{name} holds {saved.dtype} {saved.shape}, not a row of {dtype}")
        return saved.offset
    magic, _, count = struct.unpack("<3I", head)
    if magic in _LLM_C:
        stated = np.dtype(_LLM_C[magic])
        if stated.itemsize != dtype.itemsize or size != 1024 + count * stated.itemsize:
            raise ValueError(
                f"{name} has llm.c's header for {count} tokens of {stated}, and {size} bytes; it "
                f"is cut short, or does not hold {dtype}"
            )
        return 1024
    if not size or size % dtype.itemsize:
        raise ValueError(f"{name} has {size} bytes, so it is cut short or does not hold {dtype}")
    some = np.fromfile(path, dtype, min(2**16, size // dtype.itemsize)).view(f"u{dtype.itemsize}")
    # No vocabulary has a million tokens, so the upper half of a wider type is nearly empty.
    if len(some) >= 8 and (upper := int(some[1::2].max())) < 16:
        if 16 * upper < np.quantile(some[::2], 0.75, method="lower"):
            raise ValueError(f"every other {dtype} of {name} is nearly 0, so its type is wider")
    elif np.median(some) >= 2**24:
        raise ValueError(f"the {dtype} of {name} are too large for tokens, so its type is narrower")
    return 0
