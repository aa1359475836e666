"""Finding and opening files. A local path needs no extra package."""

import bz2
import glob
import gzip
import io
import json
import lzma
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import Any, BinaryIO, NamedTuple

from omniloader.data._remote import (
    BLOCK,
    CACHED,
    RemoteFile,
    download_folder,
    downloaded,
    located,
    matching,
    needs,
    patiently,
)

_SAME_FORMAT = {".ndjson": ".jsonl", ".jsonlines": ".jsonl", ".feather": ".arrow"}
_COMPRESSIONS = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_splits_in = re.compile(
    r"(?<![a-z])(train|val|dev|test|eval)(?:ing|id|idation|uation)?(?![a-z])", re.IGNORECASE
).findall
# Files that may lie beside a folder's data, such as Spark's _SUCCESS.
_is_note = re.compile(r"_.*|.*\.md|(readme|licen[sc]e|dataset_infos?)(\.\w+)?", re.I).fullmatch


def _unzstd(file: Any) -> Any:
    # The zstandard package takes a cut stream for a whole one, and pyarrow refuses long windows.
    zstd = needs("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
    return zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})


# By first bytes, since endings mislead: pandas writes plain Parquet to "a.parquet.gz".
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\(\xb5/\xfd|[P-_]\*M\x18": _unzstd,
}


def is_url(path: str) -> bool:
    return "://" in path


def without_query(path: str) -> str:
    """Leave out a web address's query, which may hold a secret and change from run to run."""
    return path.partition("?")[0] if re.search("https?://", path) else path


def endings(path: str) -> tuple[str, str]:
    """Return the ending that names a file's format, and the one that names its compression.

    Examples:
        >>> endings("a.1.NDJSON.gz"), endings("a.tar")
        (('.jsonl', '.gz'), ('.tar', ''))
    """
    stem, last = os.path.splitext(re.sub(r"\.tgz$", ".tar.gz", without_query(path).lower()))
    ending, compression = (os.path.splitext(stem)[1], last) if last in _COMPRESSIONS else (last, "")
    return _SAME_FORMAT.get(ending, ending), compression


class File(NamedTuple):
    """A path or a URL, its bytes if they are known, and the folder to download it to first."""

    path: str
    size: int | None = None
    downloads: str | None = None

    def local(self) -> str:
        """Return a local path as it is, and for a URL the path of a copy."""
        if not is_url(self.path):
            return self.path
        return downloaded(self.path, self.downloads or download_folder())

    @contextmanager
    def open(self, seeks: bool = False) -> Iterator[BinaryIO]:
        """Open the file, decompressed. If the reader `seeks`, nothing is fetched ahead of it."""
        with ExitStack() as stack:
            file: Any
            if is_url(self.path) and not self.downloads:
                file = stack.enter_context(RemoteFile(self.path))
            else:
                file = stack.enter_context(open(self.local(), "rb", buffering=0))
            buffered = io.BufferedReader(file, BLOCK if is_url(self.path) else 2**16)
            file = file if seeks else buffered
            head = file.read(10)
            file.seek(0)
            for magic, decompress in _DECOMPRESSORS.items():
                if re.match(magic, head):
                    file = stack.enter_context(decompress(buffered))
                    if seeks:  # or each step back would decompress it from the start
                        shutil.copyfileobj(file, copy := stack.enter_context(TemporaryFile()))
                        file = copy
                        file.seek(0)
            yield file


def find(source: str) -> list[str]:
    """Return the paths that a path, a folder or a pattern names.

    `{08..11}` stands for each number in that range, and `{a,b}` for each of those texts.
    """
    source = os.path.expanduser(source)
    if os.path.isfile(source):
        return [source]
    is_folder, bare = os.path.isdir(source), without_query(source)
    if not is_folder and (braces := re.search(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}", bare)):
        before, after = source[: braces.start()], source[braces.end() :]
        if braces[3]:
            choices = braces[3].split(",")
        else:
            first, last = sorted([int(braces[1]), int(braces[2])])
            choices = [str(n).zfill(len(braces[1])) for n in range(first, last + 1)]
        return list({path: 0 for choice in choices for path in find(before + choice + after)})
    is_pattern = glob.has_magic(bare)
    if is_folder or (is_url(source) and not is_pattern):
        is_file = not is_folder and bare.count("/") > 2 and endings(source)[0]
        return [source] if is_file else _in_folder(source)
    paths, folders = _matches(source)
    for folder in folders:  # Spark gives a folder of parts the name of a file
        is_named = endings(folder)[0] in (".parquet", ".json", ".csv")
        if is_named and not any(path.startswith(os.path.join(folder, "")) for path in paths):
            paths = sorted(paths + _in_folder(folder))
    if paths:
        return paths
    raise FileNotFoundError(f"no file {'matches' if is_pattern else 'is named'} {bare!r}")


def files_at(paths: Sequence[str]) -> list[File]:
    """Return the files at paths that `find` gave. A URL may turn out to be a folder."""
    files = []
    for path, (size, is_folder) in zip(paths, _asked(paths, 10), strict=True):
        downloads = download_folder() if path.startswith(CACHED) else None
        files += files_at(_in_folder(path)) if is_folder else [File(path, size, downloads)]
    return files


def sizes_of(paths: Sequence[str]) -> list[int | None]:
    """Return each file's bytes. It gives up soon, for a caller who can do without them."""
    return [None if is_folder else size for size, is_folder in _asked(paths, 3)]


def _asked(paths: Sequence[str], attempts: int) -> Iterable[tuple[int | None, bool]]:
    """Return each path's size, and whether it is a folder."""

    def ask(place: tuple[Any, str]) -> tuple[int | None, bool]:
        system, name = place
        if system is None:
            return os.path.getsize(name), os.path.isdir(name)
        info = patiently(system.info, name, attempts=attempts)
        # A web server calls everything a file, but sends a folder's visitor on to "folder/".
        return info["size"], info["type"] == "directory" or info.get("url", "").endswith("/")

    places = [located(path) if is_url(path) else (None, path) for path in paths]
    with ThreadPoolExecutor(64) as pool:  # each answer takes a round trip
        return list((pool.map if any(map(is_url, paths)) else map)(ask, places))


def _in_folder(folder: str) -> list[str]:
    """Return a folder's data. Whatever may be other data, or another split, is an error."""
    shown = without_query(folder).rstrip("/")
    paths, folders = _matches(f"{shown if is_url(folder) else glob.escape(shown)}/*")
    if folders:
        raise ValueError(
            f"{shown} holds other folders, such as {folders[0]}; name one of them, or choose "
            f"files with a pattern such as {shown + '/**/*.parquet'!r}"
        )
    files = {os.path.basename(path): path for path in paths}
    if "state.json" in files and any(name.endswith(".arrow") for name in files):
        # `save_to_disk` wrote it. Shards of an earlier save and `map`'s caches may lie there too.
        with File(files["state.json"]).open() as state:
            inside = files["state.json"].removesuffix("state.json")
            return [inside + each["filename"] for each in json.load(state)["_data_files"]]
    if not files:
        raise FileNotFoundError(f"{shown} holds no file")
    kinds = set(map(endings, [name for name in files if not _is_note(name)] or files))
    files = {name: path for name, path in files.items() if endings(name) in kinds}
    one = min(files, key=lambda name: "train" not in name.lower())
    ending = "".join(re.findall(r"\.[^.]*", one)[-1 - bool(endings(one)[1]) :])
    for other in files:
        if endings(other) != endings(one):
            what, pattern = "kinds of file", f"{shown}/*{ending}"
        elif _splits_in(other) != (splits := _splits_in(one)):
            what, pattern = "splits", f"{shown}/{'*'.join(['', *splits[:1], ending])}"
        else:
            continue
        raise ValueError(
            f"{shown} holds several {what}, such as {one} and {other}; choose with a pattern such "
            f"as {pattern!r}"
        )
    return list(files.values())


def _matches(pattern: str) -> tuple[list[str], list[str]]:
    """Return the files and the folders that match a pattern, sorted."""
    if is_url(pattern):
        is_folder = matching(pattern)
    else:
        is_folder = {path: os.path.isdir(path) for path in glob.glob(pattern, recursive=True)}
    paths = sorted(is_folder)
    return [p for p in paths if not is_folder[p]], [p for p in paths if is_folder[p]]
