"""Where a stream's samples come from."""

import logging
import os
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from itertools import chain, filterfalse, islice
from typing import Any, TypeAlias, TypeGuard
from zlib import crc32

from omniloader._checks import whole_number
from omniloader._samples import Key, look_up
from omniloader._state.stream_tables import as_json
from omniloader.data._files import File, endings, files_at, find, is_url, sizes_of, without_query
from omniloader.data._formats import READERS, read_file
from omniloader.data._remote import resumed, without_queries
from omniloader.data._tokenizing import Tokenizing
from omniloader.streaming._hugging_face import StreamParts, is_stream

__all__ = ["Shards"]

Wanted: TypeAlias = Callable[[int], bool]  # of a position in a shard


class Shards:
    """A dataset that comes in shards: files, or anything that your own function can read.

    Args:
        shards: A file, a folder, a pattern or a URL, or a list of them; or a Hugging Face stream.
            With `read`, a list may hold anything, in the same order on every rank.
        read: `read(shard)` yields a shard's samples, the same ones in the same order each time.
            Without it, a file's ending chooses: JSON Lines, Parquet, Arrow, tar, text or CSV.
        columns: The keys of each sample to keep. The default is all, and with `tokenize` none.
        tokenize: A transformers or `tokenizers` tokenizer, or a function from a list of texts to
            their lists of ids. Each sample becomes `{"input_ids": array}`, never truncated.
        text: The key of the text or the chat messages, or a function of the sample. The default
            is `"text"` or else `"messages"`, or the sample itself if it is a string.
        eos: The token to add to each text that does not end with it. The default is the
            tokenizer's own, and `False` adds none.
        assistant_only: Give each chat `assistant_masks`, so that only its answers are targets.
        interleave: The number of shards that are open at once, and give a sample in turn.
        seek: Call `read(shard, start)`, which must leave out the first `start` samples. Without
            it, resuming reads an open shard from its beginning.

    Attributes:
        shards: The shards, with folders and patterns replaced by their files.
        names: A different string for each shard, by which a state knows it.

    Examples:
        >>> from omniloader import Buckets, Loader
        >>> shards = Shards(["a b", "c d"], str.split)
        >>> list(Loader(shards, Buckets(2), len, shuffle=False, collate_fn=list))
        [['a', 'c'], ['b', 'd']]
    """

    def __init__(
        self,
        shards: str | os.PathLike[str] | Iterable[Any],
        read: Callable[..., Iterable[Any]] | None = None,
        *,
        columns: Sequence[str] | None = None,
        tokenize: Any = None,
        text: Key | None = None,
        eos: int | bool | None = None,
        assistant_only: bool = False,
        interleave: int = 4,
        seek: bool = False,
    ) -> None:
        if read is not None and not callable(read):
            raise TypeError(f"read must be a function of a shard, got {reprlib.repr(read)}")
        if seek and read is None:
            raise ValueError("seek describes your own read function; the built-in readers seek")
        if tokenize is None and (assistant_only or text is not None or eos is not None):
            raise ValueError("text, eos and assistant_only have no effect without tokenize")
        if isinstance(columns, str):
            raise TypeError(f"columns must be a list of keys, such as [{columns!r}]")
        self.interleave = whole_number("interleave", interleave)
        self.shards: tuple[Any, ...]
        self.sizes: tuple[int, ...] | None = None  # in bytes, where the shards are files
        self._files: list[File] = []
        if from_arrow := read is None and is_stream(shards):
            read = parts = StreamParts(shards)
            self.shards, self.names = tuple(range(parts.count)), parts.names
        elif read is None:
            self._files = _files_of(_listed(shards))
            self.shards = tuple(file.path for file in self._files)
            self.names, self.sizes = _names(self.shards), _known(f.size for f in self._files)
            from_arrow = any(endings(path)[0] in (".parquet", ".arrow") for path in self.shards)
        else:
            self.shards = tuple(find(os.fspath(shards)) if _is_path(shards) else _listed(shards))
            self.names, self.sizes = _names(self.shards), _own_sizes(self.shards)
        self._read, self._seeks, self._columns = read, seek, columns
        self._tokens = None
        if tokenize is not None:
            self._tokens = Tokenizing(
                tokenize, text, columns or (), eos, assistant_only, from_arrow
            )
        # Whether to ask for a later start: what is passed over is then not read, or not tokenized.
        self.seek = bool(seek or read is None or tokenize is not None)

    def __iter__(self) -> Iterator[Any]:
        """Yield all samples, shard after shard. `list(shards)` makes a small corpus indexed."""
        return chain.from_iterable(map(self.whole, range(len(self.shards))))

    def whole(self, index: int, start: int = 0, wanted: Wanted | None = None) -> Iterator[Any]:
        """Yield what `samples` does. An error names the shard."""
        try:
            yield from self.samples(index, start, wanted)
        except Exception as error:
            raise RuntimeError(f"cannot read shard {self.names[index]}: {error}") from error

    def samples(self, index: int, start: int = 0, wanted: Wanted | None = None) -> Iterator[Any]:
        """Yield a shard's samples from `start` on. One that is not `wanted` may come as `None`."""
        tokens, columns = self._tokens, self._columns
        if self._read is None:
            choose = tokens.needed if tokens else lambda names: columns or names
            samples = read_file(self._files[index], start, choose)
        else:
            samples = resumed(partial(_from, self._read, self._seeks, self.shards[index]), start)
        if tokens is None:
            return samples if columns is None else map(partial(_with_only, columns), samples)
        if wanted is not None:
            samples = (each if wanted(at) else None for at, each in enumerate(samples, start))
        return chain.from_iterable(tokens.batches(samples, start))


def _from(read: Any, seeks: bool, shard: Any, start: int) -> Iterable[Any]:
    return read(shard, start) if seeks else islice(read(shard), start, None)


def _with_only(columns: Sequence[str], sample: Any) -> Any:
    return None if sample is None else {column: look_up(column, sample) for column in columns}


def as_shards(source: Any, presharded: bool) -> Shards:
    """Return any source but a `Mix` as shards."""
    check_source(source)
    if isinstance(source, Shards):
        return source
    # `shard` would apply a split by node once more within each shard, so that one is read whole.
    if is_stream(source) and not presharded:
        return Shards(source)
    name = f"0 (the whole {type(source).__name__})"
    return Shards([name], partial(_read_whole, source), interleave=1)


def check_source(source: Any) -> None:
    if isinstance(source, Iterator):
        raise TypeError(
            f"source is a one-shot iterator ({type(source).__name__}), but epochs and resuming "
            "read it again; pass the function that makes it, as Shards([argument], function)"
        )
    can_be_read = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not can_be_read or isinstance(source, str | bytes | Mapping | Set):
        raise TypeError(
            "source must be Shards, a Mix, or an iterable of samples in a fixed order, "
            f"got a {type(source).__name__}; for files pass Shards(pattern), and of a dict of "
            "splits pass one, such as dataset['train']"
        )


def _is_path(value: Any) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(value, str | os.PathLike)


def _listed(shards: Any) -> tuple[Any, ...]:
    if _is_path(shards):
        return (shards,)
    if isinstance(shards, bytes | Set) or not isinstance(shards, Iterable):
        raise TypeError(
            "shards must be a pattern, a folder or a list in a fixed order, "
            f"got {reprlib.repr(shards)}"
        )
    if not (listed := tuple(shards)):
        raise ValueError("shards is empty; if it comes from a pattern, that matched no file")
    return listed


def _files_of(shards: Sequence[Any]) -> list[File]:
    for shard in filterfalse(_is_path, shards):
        raise TypeError(f"the shard {_names([shard])[0]} is not a path; pass read= to read it")
    files = files_at([path for shard in shards for path in find(os.fspath(shard))])
    for path, size, _ in files:
        if endings(path)[0] not in READERS:
            raise ValueError(
                f"{without_query(path)} does not end in {', '.join(READERS)}; pass read= to read "
                "it, or use TokenFile for a file of tokens"
            )
        if size == 0 and endings(path)[1]:
            raise ValueError(f"{without_query(path)} is cut short: it has 0 bytes")
    return files


def _own_sizes(shards: Sequence[Any]) -> tuple[int, ...] | None:
    """Return the sizes of shards that the user's function reads, if they are files."""
    if not all(_is_path(s) and (is_url(os.fspath(s)) or os.path.isfile(s)) for s in shards):
        return None
    try:
        return _known(sizes_of(list(map(os.fspath, shards))))
    except Exception as error:  # only that function may have the credentials, or know the scheme
        message = "the shards are dealt by number, since their sizes are not known: %s"
        logging.getLogger("omniloader").warning(message, without_queries(str(error)))
        return None


def _known(sizes: Iterable[Any]) -> tuple[int, ...] | None:
    return None if None in (found := tuple(sizes)) else found


def _names(shards: Iterable[Any]) -> tuple[str, ...]:
    names, seen = [], Counter[str]()
    for shard in shards:
        if _is_path(shard):
            name = without_query(os.fspath(shard))
        else:
            name = without_queries(as_json(shard))
            if len(name) > 200:  # it may hold the samples themselves
                name = f"{name[:200]}... (checksum {crc32(name.encode()):08x})"
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} (copy {seen[name]})")
    return tuple(names)


def _read_whole(source: Any, _: str) -> Iterable[Any]:
    if hasattr(source, "__len__") and not hasattr(source, "__iter__"):
        # A loop would index it until an IndexError, which a torch Dataset need not raise.
        return map(source.__getitem__, range(len(source)))
    return source
