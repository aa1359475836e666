"""The lines of a text file, which a reader can look at before it takes them."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tqdm.auto import tqdm

_BLOCK = 2**15  # characters


class Lines:
    """An iterator over lines. `number` is that of the last line taken, counted from 1."""

    def __init__(self, file: IO[str], progress: Callable[[int], object]) -> None:
        self.number = 0
        self._file, self._progress = file, progress
        self._block: list[str] = []
        self._next = 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if self._next == len(self._block) and not self._read_more():
            raise StopIteration
        self.skip(1)
        return self._block[self._next - 1]

    def ahead(self, at_least: int) -> list[str]:
        """Return the next lines without taking them: fewer than asked only at the file's end."""
        while len(self._block) - self._next < at_least and self._read_more():
            pass
        return self._block[self._next :]

    def skip(self, count: int) -> None:
        """Take lines that `ahead` has returned."""
        self._next += count
        self.number += count

    def _read_more(self) -> bool:
        more = self._file.readlines(_BLOCK)
        if "\0" in "".join(more):
            self.number += len(self._block) - self._next
            self.number += next(i for i, line in enumerate(more, 1) if "\0" in line)
            raise ValueError(
                "this is not UTF-8 text (it has a NUL byte); save it as UTF-8, "
                "or give it the ending of its format: .gz, .npy or .parquet"
            )
        self._block, self._next = self._block[self._next :] + more, 0
        self._progress(len(more))
        return bool(more)


class LocatedError(ValueError):
    """An error that says where it is, so that `open_lines` does not add the current line."""

    def __init__(self, place: str, problem: object) -> None:
        super().__init__(f"{place}: {problem}")


@contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    """Open a text file, and put the line's number in front of errors raised while it is read."""
    opener = gzip.open if path.name.lower().endswith(".gz") else open
    with (
        # Only numbers are read, so a stray byte in a transcript is no reason to stop.
        opener(path, "rt", encoding="utf-8-sig", errors="replace") as file,
        tqdm(desc=f"Reading {path.name}", leave=False, unit="line", delay=2) as bar,
    ):
        lines = Lines(file, bar.update)
        try:
            yield lines
        except LocatedError:
            raise
        except (ValueError, RecursionError) as error:
            raise LocatedError(f"line {lines.number}", error) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"bad gzip data ({error})") from None
