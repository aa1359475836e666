"""Files behind a server that fails. Every server here is the test's own, on the loopback."""

import json
import os
import traceback
from itertools import count, islice
from urllib.error import HTTPError
from urllib.request import urlopen

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tenacity
from fsspec.implementations.http import HTTPFileSystem

from omniloader import Buckets, Loader, Shards, TokenFile, read_lengths
from omniloader.data._remote import located
from tests.file_server import S3, Plain, Ranged, served
from tests.helpers import flat, python
from tests.streaming.test_formats import ROWS, samples, written

SECRET = "?signature=" + "hush"  # so that no traceback shows it as a line of this file


@pytest.fixture(autouse=True)
def small_blocks_and_no_waiting(monkeypatch):
    monkeypatch.setattr("omniloader.data._remote._WAIT", tenacity.wait_none())
    monkeypatch.setattr("omniloader.data._remote.BLOCK", 200)
    monkeypatch.setattr("omniloader.data._files.BLOCK", 700)


def every(period, trouble):
    requests = count()
    return lambda request: None if next(requests) % period else trouble


def lines_of(url):
    try:
        reply = urlopen(url)
    except HTTPError as error:
        error.close()
        raise
    with reply:
        size = int(reply.headers["Content-Length"])
        for line in reply:
            size -= len(line)
            if size and not line.endswith(b"\n"):
                raise ConnectionResetError
            yield json.loads(line)


@pytest.mark.parametrize("trouble", [503, 429, "drop"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet", "file.arrow"])
@pytest.mark.parametrize(
    ("handler", "prefix"), [(Ranged, ""), (Plain, ""), (Ranged, "simplecache::")]
)
def test_passing_faults_lose_and_repeat_nothing(tmp_path, trouble, name, handler, prefix):
    written(tmp_path, name)
    with served(tmp_path, handler, every(3, trouble)) as url:
        assert samples(Shards(f"{prefix}{url}/{name}")) == ROWS


def test_a_listing_is_tried_again(tmp_path):
    written(tmp_path, "a.jsonl")
    faults = [503, None, 503]
    with served(tmp_path, fault=lambda _: faults.pop() if faults else None) as url:
        assert samples(Shards(f"{url}/*.jsonl")) == ROWS


def test_a_folder_that_cannot_be_listed_is_not_passed_over(tmp_path, monkeypatch):
    real, faults = HTTPFileSystem._ls_real, [ConnectionResetError()] * 3

    async def failing(self, url, **options):
        if url.rstrip("/").endswith("/b") and faults:
            raise faults.pop()
        return await real(self, url, **options)

    monkeypatch.setattr(HTTPFileSystem, "_ls_real", failing)
    for folder in "ab":
        written(tmp_path / folder, "a.jsonl")
    with served(tmp_path) as url:
        assert samples(Shards(f"{url}/*/*.jsonl")) == ROWS * 2
        with pytest.raises(FileNotFoundError, match="no file matches"):
            Shards(f"{url}/c/*.jsonl")


def test_ones_own_reader_goes_on_from_the_same_sample_and_its_urls_have_sizes(tmp_path):
    size, faults = written(tmp_path, "a.jsonl").stat().st_size, ["drop", 503, "drop", 503]
    with served(
        tmp_path, fault=lambda r: (r.command == "GET" and faults and faults.pop()) or None
    ) as url:
        source = Shards([f"{url}/a.jsonl{SECRET}"], lines_of)
        assert (list(source), source.sizes, faults) == (ROWS, (size,), [])
        assert Shards([f"{url}/missing.jsonl"], lines_of).sizes is None


@pytest.mark.parametrize(("status", "most"), [(503, 10), (403, 1)])
@pytest.mark.parametrize("failing", [["GET"], ["HEAD", "GET"]])
def test_a_lasting_fault_shows_its_cause_and_no_query(tmp_path, caplog, status, most, failing):
    written(tmp_path, "a.jsonl")
    requests, faults = [], {}
    with served(
        tmp_path, fault=lambda r: requests.append(r.command) or faults.get(r.command)
    ) as url:
        signed = f"{url}/a.jsonl{SECRET}"
        sources = [Shards(signed), Shards([signed], lines_of)]
        sources.append(Shards([[signed]], lambda shard: lines_of(*shard)))
        faults |= dict.fromkeys(failing, status)
        for attempt in [
            *(lambda source=source: list(Loader(source, Buckets(2), "id")) for source in sources),
            lambda: read_lengths(signed),
            lambda: TokenFile(signed, dtype="uint16", eos=0),
        ]:
            requests.clear()
            with pytest.raises(
                (OSError, RuntimeError, ValueError), match=rf"\b{status}\b"
            ) as error:
                attempt()
            assert "hush" not in "".join(traceback.format_exception(error.value)) + caplog.text
            assert requests.count("GET") == most


@pytest.mark.parametrize("read", [None, lines_of])
def test_a_new_signature_is_the_same_shard(tmp_path, read):
    written(tmp_path, "a.jsonl")
    with served(tmp_path) as url:
        first, second = (
            Loader(
                Shards([f"{url}/a.jsonl{query}"], read), Buckets(4), "id", collate_fn=list, window=8
            )
            for query in (SECRET, "?signature=new")
        )
        rows = flat(islice(first, 3))
        assert "hush" not in repr(first.state_dict())
        second.load_state_dict(first.state_dict())
        assert sorted(row["id"] for row in rows + flat(second)) == list(range(40))


@pytest.mark.parametrize("handler", [Ranged, Plain])
def test_half_a_download_is_never_taken_for_the_whole(tmp_path, handler):
    np.tile(np.array([5, 6, 0], "uint16"), 1000).tofile(tmp_path / "a.bin")
    written(tmp_path, "a.jsonl")
    with served(tmp_path, handler, lambda _: trouble) as url:
        for read, size in [
            (lambda: TokenFile(f"{url}/a.bin", dtype="uint16", eos=0), 1000),
            (lambda: list(Shards(f"simplecache::{url}/a.jsonl")), 40),
        ]:
            trouble = "drop"
            with pytest.raises(Exception, match="payload"):
                read()
            trouble = None
            assert len(read()) == size


def test_only_a_silent_server_runs_out_of_time():
    timeout = located("http://127.0.0.1/a.jsonl")[0].client_kwargs["timeout"]
    assert (timeout.total, timeout.sock_read) == (None, 60)


def test_readers_download_a_file_once_and_it_is_deleted_at_the_end(tmp_path, monkeypatch):
    size, sent = written(tmp_path / "data", "a.jsonl").stat().st_size, []
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    with served(tmp_path / "data", sent=sent) as url:
        program = (
            "from omniloader import *\n"
            f"source = Shards('simplecache::{url}/a.jsonl')\n"
            "loader = Loader(source, Buckets(4), 'id', collate_fn=list, num_readers=2)\n"
            "print([sum(map(len, loader)) for epoch in range(3)])"
        )
        assert python("-c", program).stdout.strip() == "[40, 40, 40]"
    assert (sum(sent), list(tmp_path.glob("scratch/omniloader*"))) == (size, [])


def wide_table(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": range(400), "blob": [os.urandom(5000) for _ in range(400)]})
    pq.write_table(table, path, 50)
    return path.stat().st_size


def test_one_column_costs_only_its_own_bytes(tmp_path, monkeypatch):
    monkeypatch.undo()
    size, sent = wide_table(tmp_path / "a.parquet"), []
    with served(tmp_path, sent=sent) as url:
        assert list(Shards(f"{url}/a.parquet", columns=["id"])) == [{"id": i} for i in range(400)]
    assert sum(sent) < size / 20


def test_s3(tmp_path, monkeypatch):
    s3fs = pytest.importorskip("s3fs")
    size, sent, faults = wide_table(tmp_path / "bucket/out.parquet/0.parquet"), [], []
    (tmp_path / "bucket/out.parquet/_SUCCESS").touch()
    with served(tmp_path, S3, lambda _: faults.pop() if faults else None, sent) as url:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        options = {"endpoint_url": url, "key": "dummy", "secret": "dummy"}
        options["client_kwargs"] = {"region_name": "us-east-1"}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "proxies": {}}
        monkeypatch.setitem(fsspec.config.conf, "s3", options)
        for name in ("out.parquet", "out.parquet/*.parquet"):
            s3fs.S3FileSystem.clear_instance_cache()
            faults += [503]
            rows = iter(source := Shards(f"s3://bucket/{name}", columns=["id"]))
            assert (next(rows), source.sizes) == ({"id": 0}, (size,))
            faults += [503, None, 500]
            assert (list(rows), faults) == ([{"id": i} for i in range(1, 400)], [])
    assert sum(sent) < size / 10
