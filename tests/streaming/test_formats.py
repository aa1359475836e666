"""Real files, written by their own libraries."""

import bz2
import gc
import gzip
import io
import json
import lzma
import re
import sys
import tarfile
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset
import zstandard
from webdataset.tariterators import group_by_keys, tar_file_expander

from omniloader import Budget, DynamicCollator, Packs, Shards, StreamLoader
from tests.file_server import served
from tests.helpers import flat

ROWS = [
    {"id": i, "ids": list(range(100 * i, 100 * i + i % 9)), "text": f"é\u2028{i}", "tags": ["a"]}
    for i in range(40)
]
ROWS[7]["ids"] = None


def lines(rows, end="\n"):
    return end.join(json.dumps(row, ensure_ascii=False) for row in rows).encode()


def arrow(new, path, rows):
    table = pa.Table.from_pylist(rows)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, 16)


def tar(path, rows):
    with webdataset.TarWriter(str(path)) as writer:
        for row in rows:
            writer.write(
                {"__key__": f"a.b/{row['id']}", "TXT": row["text"], "ids.json": row["ids"]}
            )


def zstd_frames(rows):
    return zstandard.compress(lines(rows[:9]) + b"\n") + zstandard.compress(lines(rows[9:]))


def long_window(data):
    """As `zstd --long=31` writes a stream."""
    options = zstandard.ZstdCompressionParameters(window_log=31)
    compressor = zstandard.ZstdCompressor(compression_params=options).compressobj()
    return compressor.compress(data) + compressor.flush()


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path, 16)


def gzipped(write, path, rows):
    write(path, rows)
    path.write_bytes(gzip.compress(path.read_bytes()))


WRITERS = {
    "a.jsonl": lambda path, rows: path.write_bytes(lines(rows)),
    "windows.NDJSON": lambda path, rows: path.write_bytes(
        b"\xef\xbb\xbf" + lines(rows, "\r\n\r\n")
    ),
    "a.json.gz": lambda path, rows: path.write_bytes(gzip.compress(lines(rows))),
    "a.jsonl.zst": lambda path, rows: path.write_bytes(zstd_frames(rows)),
    "a.jsonl.bz2": lambda path, rows: path.write_bytes(bz2.compress(lines(rows))),
    "a.jsonl.xz": lambda path, rows: path.write_bytes(lzma.compress(lines(rows))),
    "array.json": lambda path, rows: path.write_text(json.dumps(rows)),
    "pretty.json": lambda path, rows: path.write_text(json.dumps(rows, indent=1)),
    "a.parquet": parquet,
    "pandas.parquet.gz": parquet,
    "gzip.parquet.gz": partial(gzipped, parquet),
    "long.jsonlines.zst": lambda path, rows: path.write_bytes(long_window(lines(rows))),
    "gzip.tar": partial(gzipped, tar),
    "stream.arrow": lambda path, rows: arrow(pa.ipc.new_stream, path, rows),
    "file.arrow": lambda path, rows: arrow(pa.ipc.new_file, path, rows),
    "a.tar": tar,
    "a.tar.gz": tar,
}


def written(folder, name, rows=ROWS):
    (folder / name).parent.mkdir(exist_ok=True)
    WRITERS.get(name, WRITERS["a.jsonl"])(folder / name, rows)
    return folder / name


def samples(source, start=0):
    """Return the source's samples, with arrays as lists."""
    found = flat(source.samples(shard, start) for shard in range(len(source.shards)))
    return [{k: v.tolist() if hasattr(v, "tolist") else v for k, v in s.items()} for s in found]


def as_webdataset_reads(path, url):
    with path.open("rb") as stream:
        return list(group_by_keys(tar_file_expander([{"url": url, "stream": stream}])))


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_reads_as_its_library_reads_it(tmp_path, monkeypatch, name):
    monkeypatch.setattr("omniloader.data._files.BLOCK", 999)  # as a large file is read
    path = written(tmp_path, name)
    with served(tmp_path) as url:
        for place in (tmp_path, url):
            source, file = Shards(place), f"{place}/{name}"
            expected = as_webdataset_reads(path, file) if ".tar" in name else ROWS
            assert (source.names, source.sizes) == ((file,), (path.stat().st_size,))
            for start in (0, 16, 19, 40):
                assert samples(source, start) == expected[start:]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'é a\u2028b \n\n"c",d'),
        ("a.csv", 'id,text,score\n1,"a,\n""b""",0.5\n\n2,,\n3,7,2\n'),
        ("a.tsv", "id\ttext\n1\ta, b; c\n"),
    ],
)
def test_text_and_tables_read_the_same_however_they_were_saved(tmp_path, name, content):
    expected = {
        "a.txt": [{"text": "é a\u2028b "}, {"text": ""}, {"text": '"c",d'}],
        "a.csv": [
            {"id": 1, "text": 'a,\n"b"', "score": 0.5},
            {"id": 2, "text": None, "score": None},
            {"id": 3, "text": "7", "score": 2},
        ],
        "a.tsv": [{"id": 1, "text": "a, b; c"}],
    }[name]
    windows = "\ufeff" + re.sub('\n(?!"")', "\r\n", content)
    semicolons = re.sub(',(?!\n"")', ";", content) if name == "a.csv" else content
    for data in (content.encode(), windows.encode(), gzip.compress(semicolons.encode())):
        (tmp_path / name).write_bytes(data)
        assert (samples(Shards(tmp_path)), samples(Shards(tmp_path), 1)) == (expected, expected[1:])


def test_a_tables_text_stays_text_and_its_columns_never_shift(tmp_path, monkeypatch):
    monkeypatch.setattr("omniloader.data._formats._CSV_ROWS", 2)
    (tmp_path / "a.csv").write_text("id,text\n1,a\n2,b\n3,007\n")
    (tmp_path / "b.csv").touch()  # as Spark writes an empty part
    assert samples(Shards(tmp_path), 2) == [{"id": 3, "text": "007"}]
    for rows in ("1,a,b\n", "1,a\n2,b\n3,c\n4,d,e\n"):
        (tmp_path / "a.csv").write_text("id,text\n" + rows)
        with pytest.raises(RuntimeError, match=r"a\.csv.*(more cells|Expected 2 fields)"):
            list(Shards(tmp_path))


def test_a_stray_quote_does_not_join_the_rows_of_a_tsv(tmp_path):
    path, rows = tmp_path / "a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"a ""b""\n\tc"\n'
    path.write_text(rows)
    assert [row["text"] for row in Shards(path)] == ["Hi she said", 'a "b"\n\tc']
    path.write_text(rows + '3\t"Go on\n4\tNo\n5\tA 7" disc\n')
    with pytest.raises(RuntimeError, match=r"quote on line 5 .* to line 7"):
        list(Shards(path))


def test_a_damaged_header_inside_a_tar_is_not_its_end(tmp_path):
    path = written(tmp_path, "a.tar")
    with tarfile.open(path) as archive:
        at = archive.getmembers()[40].offset
    whole = path.read_bytes()
    for damage in (b"x" * 512, bytes(512)):
        path.write_bytes(whole[:at] + damage + whole[at + 512 :])
        with pytest.raises(RuntimeError, match=f"damaged at byte {at}"):
            list(Shards(path))


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda item: pa.list_(item, 2)])
def test_lists_of_numbers_are_views(tmp_path, kind):
    ids = pa.array([[1, 2], [3, 4], [5, 6]], kind(pa.uint16()))
    pq.write_table(pa.table({"ids": ids, "holes": [[1, None], [2], []]}), tmp_path / "a.parquet")
    source = Shards(tmp_path)
    first, second, _ = source
    assert (first["ids"].dtype, first["holes"]) == (np.uint16, [1, None])
    assert first["ids"].base is second["ids"].base is not None
    assert samples(source, 2) == [{"ids": [5, 6], "holes": []}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "stream.arrow"])
def test_columns_are_chosen_and_a_missing_one_is_named(tmp_path, name):
    path = written(tmp_path, name)
    assert samples(Shards(path, columns=["id"]), 38) == [{"id": 38}, {"id": 39}]
    for options in ({"columns": ["body"]}, {"tokenize": list, "eos": 0, "text": "body"}):
        with pytest.raises(RuntimeError, match=rf"{name}.*no (key|column) 'body'.*'tags'"):
            list(StreamLoader(Shards(path, **options), Budget(9), "input_ids"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(tmp_path, name):
    path = written(tmp_path, name)
    whole = path.read_bytes()
    # A tar file that ends at a member's edge looks whole to tarfile.
    for size in [2048, 4096, 4100] if name == "a.tar" else [len(whole) // 2 + 7, len(whole) - 30]:
        path.write_bytes(whole[:size])
        with pytest.raises(RuntimeError, match=name):
            list(StreamLoader(Shards(path), Budget(9), lambda sample: 1))


@pytest.mark.parametrize("line", ["{cut", '{"other": "a"}', json.dumps({"text": "a" * 99})])
def test_an_error_closes_every_shard_that_was_open(tmp_path, line):
    good, files = '{"text": "a"}\n', []
    for name, middle in {"a": good, "b": line + "\n", "c": good}.items():
        (tmp_path / name).write_text(good * 50 + middle + good * 5000)

    def lines(path):
        with open(path) as file:
            files.append(file)
            yield from file

    def tokenize(texts):
        return [list(text.encode()) for text in texts]

    shards = Shards(tmp_path, lambda path: map(json.loads, lines(path)), tokenize=tokenize, eos=0)
    gc.disable()  # which would close them too, some time later
    try:
        with pytest.raises((RuntimeError, ValueError), match="/b"):
            list(StreamLoader(shards, Budget(9), window=200))
        assert {file.closed for file in files} == {True}
    finally:
        gc.enable()


def test_files_are_found_in_a_fixed_order(tmp_path):
    folder = tmp_path / "[1]"
    paths = [str(written(folder, f"{i:02}.jsonl")) for i in (10, 8, 9)]
    (folder / "README.md").touch()
    (folder / ".hidden.jsonl").touch()
    for source in (folder, tmp_path / "**/*.jsonl", folder / "{08..10}.jsonl", sorted(paths)):
        assert Shards(source).shards == tuple(sorted(paths))
    assert Shards(folder / "{10,{08..09}}.jsonl").shards == tuple(paths)
    assert Shards([paths[0], tmp_path / "*/0*"]).shards == tuple(paths)
    assert Shards(tmp_path / "*/*.md", open).names == (str(folder / "README.md"),)


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ([], "*.jsonl", r"no file matches .*\*\.jsonl"),
        ([], "a.jsonl", r"no file is named .*a\.jsonl"),
        (["0.jsonl"], "{0..1}.jsonl", r"no file is named .*1\.jsonl"),
        ([], "", "holds no file"),
        (["a.md"], "", r"a\.md does not end in \.jsonl"),
        (["a.xml"], "*", r"a\.xml does not end in .*pass read="),
        (
            ["a.jsonl", "a.parquet"],
            "",
            r"kinds of file, such as a.jsonl and a.parquet.*/\*\.jsonl'",
        ),
        (["a.jsonl", "b.jsonl.1"], "", "kinds of file"),
        (["test-0.parquet", "train-0.parquet"], "", r"splits.*/\*train\*\.parquet'"),
        (["a.json.gz", "c4_validation.json.gz"], "", "several splits"),
        (["a.jsonl", "test/b.jsonl"], "", "other folders, such as .*test"),
        (["empty.jsonl.gz"], "", r"empty\.jsonl\.gz is cut short"),
    ],
)
def test_files_that_are_missing_or_unclear_are_refused(tmp_path, files, source, message):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        Shards(tmp_path / source)


def test_a_folder_of_sparks_may_be_named_as_a_file(tmp_path):
    folder = tmp_path / "out.parquet"
    folder.mkdir()
    parquet(folder / "part-0-latest.snappy.parquet", ROWS[:9])
    parquet(folder / "part-1-contest.snappy.parquet", ROWS[9:])
    (folder / "_SUCCESS").touch()
    with served(tmp_path) as url:
        for source in (
            folder,
            tmp_path / "*.parquet",
            tmp_path / "**/*.parquet",
            f"{url}/out.parquet",
        ):
            assert samples(Shards(source)) == ROWS


def test_data_is_never_taken_for_a_note_and_partitions_are_found(tmp_path):
    paths = tuple(str(written(tmp_path / "a", f"{n}.jsonl")) for n in ("_a", "b", "readme"))
    assert Shards(tmp_path / "a").shards == paths
    (tmp_path / "out.parquet").mkdir()
    written(tmp_path / "out.parquet/year=1", "a.parquet")
    assert samples(Shards(tmp_path / "**/*.parquet")) == ROWS


def test_every_shard_has_a_lasting_name_of_its_own():
    shards = [("a", 1), ("a", 2), "a", "a", object(), object(), [0] * 999, [0] * 998]
    names = Shards(shards, iter).names
    assert names[:6] == ('["a", 1]', '["a", 2]', "a", "a (copy 2)", '"object"', '"object" (copy 2)')
    assert names[6] != names[7]
    assert len(names[6]) < 300
    assert Shards(shards, iter).sizes is None


def test_only_urls_and_arrows_formats_need_another_package(tmp_path, monkeypatch):
    text, table = written(tmp_path, "a.json.gz"), written(tmp_path, "a.parquet")
    for module in ("fsspec", "pyarrow", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    assert samples(Shards(text)) == ROWS
    with pytest.raises(ImportError, match="pip install pyarrow"):
        samples(Shards(table))
    with pytest.raises(ImportError, match="pip install 'fsspec"):
        Shards("memory://a.jsonl")


def test_reader_processes_read_urls_and_resume(tmp_path):
    rows = [row for row in ROWS if row["ids"]]
    for i in range(3):
        pq.write_table(pa.Table.from_pylist(rows[i::3]), tmp_path / f"{i}.parquet", 4)
    with served(tmp_path) as url:
        source = Shards(f"{url}/*.parquet")
        loader = StreamLoader(source, Packs(6, oversize="split"), "ids", window=8)
        packs = list(islice(loader, 9))
        rest = loader.replace(num_readers=2, multiprocessing_context="fork")
        rest.load_state_dict(loader.state_dict())
        packs += rest
    assert sorted(flat(piece["ids"] for piece in flat(packs))) == flat(row["ids"] for row in rows)


def test_audio_is_measured_from_its_header_and_decoded_in_load(tmp_path):
    random = np.random.RandomState(0)
    clips = {f"c{i}": random.randint(-999, 999, 800 + 500 * i, np.int16) for i in range(12)}
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for name, clip in clips.items():
            soundfile.write(file := io.BytesIO(), clip, 8000, format="FLAC")
            writer.write({"__key__": name, "flac": file.getvalue()})

    def seconds(sample):
        return soundfile.info(io.BytesIO(sample["flac"])).duration

    def decode(sample):
        audio, _ = soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")
        return {"audio": audio, "name": sample["__key__"]}

    source, found = Shards(tmp_path), {}
    for batch in StreamLoader(
        source, Budget(2), seconds, load=decode, collate_fn=DynamicCollator()
    ):
        assert batch["audio"].numel() <= 2 * 8000
        for name, audio, mask in zip(
            batch["name"], batch["audio"], batch["audio_mask"], strict=True
        ):
            found[name] = (audio[mask.bool()] * 2**15).tolist()
    assert found == {name: clip.tolist() for name, clip in clips.items()}
