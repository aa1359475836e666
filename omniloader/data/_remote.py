"""Reading over a network, where faults are normal. URLs go through fsspec."""

import io
import logging
import os
import re
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partialmethod
from hashlib import sha256
from importlib import import_module
from itertools import chain, islice
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import tenacity
from typing_extensions import override

T = TypeVar("T")

CACHED = "simplecache::"
BLOCK = 2**22  # the bytes of one request, where a file is read from start to end
_WAIT = tenacity.wait_exponential(0.5, 60) + tenacity.wait_random(0, 0.5)
_PACKAGES = {"fsspec": "'fsspec[http]'", "pyarrow.ipc": "pyarrow", "pyarrow.parquet": "pyarrow"}

# Classes of Python, aiohttp, urllib3, requests, httpx and botocore. None has to be imported.
_is_passing_class = re.compile(
    r"(Client|Server)?Connection\w*Error|\w*Timeout(Error)?|ClientPayloadError|IncompleteRead\w*"
    r"|ProtocolError|ChunkedEncodingError|TransportError|HTTPClientError|gaierror"
).fullmatch
# Some clients show a URL without its scheme and host.
_QUERY = re.compile(r"""(?:(https?://[^\s?"']*)\?|\?(?=[\w.-]+=))[^\s"']+""")


def needs(module: str, what: str) -> Any:
    """Import an optional package."""
    try:
        return import_module(module)
    except ImportError as error:
        package = _PACKAGES.get(module, module)
        raise ImportError(f"reading {what} needs another package: pip install {package}") from error


def without_queries(text: str) -> str:
    """Leave out the query of each URL in a text. It may hold a secret, and change between runs."""
    return _QUERY.sub(r"\1", text)


def patiently(function: Callable[..., T], *args: Any, attempts: int = 10) -> T:
    """Call a function until it has no passing fault, which is for three minutes by default."""
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_passing),
        wait=_WAIT,
        stop=tenacity.stop_after_attempt(attempts),
        before_sleep=_log,
        reraise=True,
    )
    try:
        return retrying(function, *args)
    except Exception as error:
        failure = _for_users(error)
    raise failure  # out here, it does not keep the original as its context


def resumed(read: Callable[[int], Iterable[T]], start: int) -> Iterator[T]:
    """Yield `read(start)`'s items. After a passing fault, go on from the same item."""

    def begun() -> Iterator[T]:
        items = iter(read(start))
        return chain(list(islice(items, 1)), items)

    while True:
        items = patiently(begun)
        try:
            for item in items:
                start += 1
                yield item
            return
        except Exception as error:
            failure = None if _is_passing(error) else _for_users(error)
        if failure is not None:
            raise failure


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or getattr(error, "__dict__", {}).get("reason")  # urllib's
        error = error if isinstance(error, BaseException) else None


def _is_passing(error: BaseException) -> bool:
    """fsspec turns many faults into a FileNotFoundError, so their causes count too."""
    for cause in _causes(error):
        reply = getattr(cause, "response", None)
        status = getattr(cause, "status", None) or getattr(reply, "status_code", None)
        if isinstance(reply, dict):  # botocore's
            status = reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int):
            return status in (408, 429) or status >= 500
        if any(_is_passing_class(kind.__name__) for kind in type(cause).__mro__):
            return "certificate" not in str(cause)
    return False


def _for_users(error: Exception) -> Exception:
    """Return an error whose message names its causes, and whose traceback shows no query."""
    if _QUERY.search("".join(traceback.format_exception(error))):
        kinds = (kind for kind in (FileNotFoundError, ValueError) if isinstance(error, kind))
        return next(kinds, OSError)(_described(error))
    if isinstance(error, FileNotFoundError) and error.__cause__:
        return (OSError if _is_passing(error) else FileNotFoundError)(_described(error))
    return error


def _described(error: BaseException) -> str:
    causes = (f"{type(cause).__name__}: {cause}" for cause in _causes(error))
    return without_queries(", caused by ".join(causes))


def _log(state: Any) -> None:
    fault = _described(state.outcome.exception())
    logging.getLogger("omniloader").warning(
        "trying again in %.0f s: %s", state.upcoming_sleep, fault
    )


@cache
def _survive_forks(reset: Callable[[], None]) -> None:
    """In fsspec 2025.3, a forked reader would wait for a thread that only its parent has."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def located(url: str) -> tuple[Any, str]:
    """Return a URL's fsspec file system, and its path there."""
    fsspec, url = needs("fsspec", "a URL"), url.removeprefix(CACHED)
    _survive_forks(import_module("fsspec.asyn").reset_lock)
    system, name = fsspec.url_to_fs(url)
    if url.startswith(("http://", "https://")):
        # aiohttp would end any request after 300 s. Only a silent server is a fault.
        timeout = import_module("aiohttp").ClientTimeout(sock_connect=60, sock_read=60)
        return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout} | system.client_kwargs)
    return system, name


def matching(pattern: str) -> dict[str, bool]:
    """Return the URLs that match a pattern, and whether each is a folder."""
    system, name = located(pattern)
    system = _skipping_nothing(system.__class__)(*system.storage_args, **system.storage_options)
    prefix = CACHED if pattern.startswith(CACHED) else ""
    return {
        prefix + system.unstrip_protocol(path): info["type"] == "directory"
        for path, info in patiently(lambda: system.glob(name, detail=True)).items()
        if not os.path.basename(path.rstrip("/")).startswith((".", "?"))
    }


@cache
def _skipping_nothing(kind: Any) -> Any:
    """fsspec's `glob` passes over a folder that it fails to list, and has no option to raise."""

    def on_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise error

    walks = {name: getattr(kind, name) for name in ("walk", "_walk") if hasattr(kind, name)}
    strict = {name: partialmethod(walk, on_error=on_error) for name, walk in walks.items()}
    return type(kind.__name__, (kind,), strict)


class RemoteFile(io.RawIOBase):
    """A URL's bytes. Each read asks for just its range, and is tried again if it fails."""

    def __init__(self, url: str) -> None:
        self._file: Any = io.BytesIO()  # for `close`, if opening fails
        self._system, self._name = located(url)
        self._at, self._size = 0, None
        self._file = patiently(lambda: self._system.open(self._name, cache_type="none"))
        self._size = self._ask(lambda: self._file.seek(0, os.SEEK_END) or self._file.tell())

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size or 0)[whence]
        return self._at

    @override
    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), (self._size or 0) - self._at))
        if count:
            memoryview(buffer).cast("B")[:count] = self._ask(self._range, count)
        self._at += count
        return count

    @override
    def close(self) -> None:
        self._file.close()
        super().close()

    def _ask(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return patiently(function, *args)
        except ValueError as error:
            if not re.search("range requests|Cannot seek", str(error)):
                raise
        patiently(self._download)  # this web server can only send a file whole
        return function(*args)

    def _range(self, count: int) -> bytes:
        self._file.seek(self._at)
        if len(data := self._file.read(count)) != count:
            raise ConnectionError(f"{self._name} gave {len(data)} of {count} bytes")
        return data

    def _download(self) -> None:
        self._file.close()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._system.get_file(self._name, self._file)
        if self._size not in (None, size := self._file.tell()):
            raise ConnectionError(f"{self._name} gave {size} of {self._size} bytes")


@cache
def download_folder() -> str:
    """Return the folder that fsspec's `simplecache` is set to, or a temporary one."""
    if folder := needs("fsspec", "a URL").config.conf.get("simplecache", {}).get("cache_storage"):
        os.makedirs(folder, exist_ok=True)
        return folder
    folder = tempfile.mkdtemp(prefix="omniloader-")
    Finalize(None, shutil.rmtree, (folder, True), exitpriority=0)  # a forked reader does not run it
    return folder


def downloaded(url: str, folder: str) -> str:
    """Return the path of a URL's copy in `folder`. A copy gets that name only once it is whole."""
    path = os.path.join(folder, sha256(url.encode()).hexdigest() + ".whole")
    if not os.path.exists(path):
        with RemoteFile(url) as source, tempfile.TemporaryDirectory(dir=folder) as drafts:
            with open(draft := os.path.join(drafts, "draft"), "wb") as target:
                shutil.copyfileobj(source, target, 4 * BLOCK)
            os.replace(draft, path)
    return path
