"""Finding and opening files. A URL goes through fsspec; a local path needs no extra package."""

import bz2
import glob
import gzip
import io
import lzma
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any, BinaryIO

_ONE_REQUEST = 5 * 2**20  # fsspec's block size

# pyarrow reads zstd because it reports a truncated stream, and the zstandard package does not.
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: needs("pyarrow", "zstd").input_stream(file, compression="zstd"),
}
_DECOMPRESSORS[".zstd"] = _DECOMPRESSORS[".zst"]


def needs(module: str, what: str) -> Any:
    """Import an optional package."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("fsspec", "'fsspec[http]'")
        raise ImportError(f"reading {what} needs another package: pip install {package}") from error


def is_url(path: str) -> bool:
    return "://" in path


def without_query(path: str) -> str:
    """Leave out a web address's query, which may hold a secret and change from run to run."""
    return path.partition("?")[0] if re.search("https?://", path) else path


def endings(path: str) -> tuple[str, str]:
    """Return the ending that names a file's format, and the one that names its compression.

    Examples:
        >>> endings("a.1.JSONL.gz"), endings("a.tar")
        (('.jsonl', '.gz'), ('.tar', ''))
    """
    stem, last = os.path.splitext(re.sub(r"\.tgz$", ".tar.gz", without_query(path).lower()))
    return (os.path.splitext(stem)[1], last) if last in _DECOMPRESSORS else (last, "")


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """Open a file for reading, and decompress it if its ending says so."""
    with ExitStack() as stack:
        if is_url(path):
            system, name = _located(path)
            file = stack.enter_context(system.open(name))
            if 0 < (getattr(file, "size", None) or 0) <= _ONE_REQUEST:
                file = io.BytesIO(file.read())
        else:
            file = stack.enter_context(open(path, "rb"))
        if compression := endings(path)[1]:
            file = stack.enter_context(_DECOMPRESSORS[compression](file))
        yield file


def local_copy(path: str) -> str:
    """Return a local path as it is. Download a URL to a temporary folder."""
    return needs("fsspec", "a URL").open_local(f"simplecache::{path}") if is_url(path) else path


def sizes_of(paths: Sequence[str]) -> tuple[int, ...] | None:
    """Return each file's size in bytes, or `None` if a server does not tell."""
    sizes = {path: os.path.getsize(path) for path in paths if not is_url(path)}
    names: dict[Any, dict[str, str]] = defaultdict(dict)
    for path in filter(is_url, paths):
        system, name = _located(path)
        names[system][path] = name
    for system, some in names.items():  # asked together, since each answer takes a round trip
        sizes.update(zip(some, system.sizes(list(some.values())), strict=True))
    return None if None in sizes.values() else tuple(sizes[path] for path in paths)


def find(source: str, formats: Collection[str] | None = None) -> list[str]:
    """Return the files that a path, a folder or a pattern names, sorted.

    `{08..11}` stands for each number in that range. Of a folder's files, only those with an ending
    in `formats` count.
    """
    source = os.path.expanduser(source)
    if os.path.isfile(source):
        return [source]
    if match := re.search(r"\{(\d+)\.\.(\d+)\}", source):
        before, after = source[: match.start()], source[match.end() :]
        first, last = sorted(map(int, match.groups()))
        numbers = (str(n).zfill(len(match[1])) for n in range(first, last + 1))
        return [path for n in numbers for path in find(before + n + after, formats)]
    is_pattern = glob.has_magic(without_query(source))
    if os.path.isdir(source):
        return _in_folder(source, formats)
    if is_url(source) and not is_pattern:  # a server says "file" of a page that lists a folder
        is_file = endings(source)[0] in formats if formats else endings(source)[0]
        return [source] if is_file else _in_folder(source, formats)
    if files := _matches(source)[0]:
        return files
    raise FileNotFoundError(f"no file {'matches' if is_pattern else 'is named'} {source!r}")


def _in_folder(folder: str, formats: Collection[str] | None) -> list[str]:
    inside = folder.rstrip("/") if is_url(folder) else glob.escape(folder)
    files, folders = _matches(os.path.join(inside, "*"))
    if folders:  # they may be more shards, or the test split
        raise ValueError(
            f"{folder} holds other folders, such as {folders[0]}; name one of them, or choose "
            f"files with a pattern such as {os.path.join(folder, '**', '*.parquet')!r}"
        )
    names = {os.path.basename(path): path for path in files}
    if formats and {"state.json", "dataset_info.json"} <= names.keys():
        # `save_to_disk` wrote it, and `map` may have added its cache-*.arrow files since.
        return [path for name, path in names.items() if re.fullmatch(r"data.*\.arrow", name)]
    files = [path for path in files if not formats or endings(path)[0] in formats]
    kinds = sorted({"".join(endings(path)) for path in files})
    if not files:
        wanted = f" that ends in {', '.join(formats)}" if formats else ""
        raise FileNotFoundError(f"{folder} holds no file{wanted}")
    if len(kinds) > 1:
        raise ValueError(
            f"{folder} holds both {kinds[0]} and {kinds[1]} files; choose with a pattern such as "
            f"{os.path.join(folder, '*' + kinds[1])!r}"
        )
    return files


def _matches(pattern: str) -> tuple[list[str], list[str]]:
    """Return the files and the folders that match a pattern."""
    if is_url(pattern):
        system, name = _located(pattern)
        chain = pattern[: pattern.rfind("::") + 2] if "simplecache::" in pattern else ""
        system = system.fs if chain else system
        is_folder = {
            chain + system.unstrip_protocol(path): info["type"] == "directory"
            for path, info in system.glob(name, detail=True).items()
            if not os.path.basename(path).startswith(".")
        }
    else:
        is_folder = {path: os.path.isdir(path) for path in glob.glob(pattern, recursive=True)}
    paths = sorted(is_folder)
    return [p for p in paths if not is_folder[p]], [p for p in paths if is_folder[p]]


def _located(url: str) -> tuple[Any, str]:
    return needs("fsspec", "a URL").url_to_fs(url)
