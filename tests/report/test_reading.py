import gzip
import json
import re
import sys
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from omniloader import read_lengths
from tests.helpers import ROOT


def written(folder, name, content):
    data = content.encode() if isinstance(content, str) else content
    (folder / name).write_bytes(gzip.compress(data) if name.endswith("l.gz") else data)
    return folder / name


@pytest.mark.parametrize(
    "spoil",
    [str, lambda text: "\ufeff\n" + text.replace("\n", "\r\n \r\n")],
    ids=["clean", "as saved"],
)
@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.txt", "3\n 12\n2.0", None),
        ("a.txt", "len\n3\n12\n2\n", "len"),
        ("a.csv", "3\n12\n2\n", None),
        ("a.csv", "len\n3\n12\n2\n", None),
        ("a.CSV", 'text, Len \n"a,\nb",3\nb,12\n,\nc,"2"\n', "len"),
        ("a.csv", "name, first;LEN\na,b;3\nb;12,0\nc;2\n", "len"),
        ("a.csv", 'id,ids\n1,"[1, 2, 3]"\n2,"' + str([0] * 12) + '"\n3,"[4,5]"\n', "ids"),
        ("a.tsv", 'text\tlen\n"Go, he said\t3\nb\t12\nenough"\t2\n', "len"),
        ("a.jsonl", '{"Len": 3, "x": 1}\n{"Len": 12.0}\n{"Len": [1, 1]}\n', "len"),
        ("a.jsonl.gz", '{"len": 3}\n{"len": 12}\n{"len": "2"}\n', None),
        ("utt2num_frames", "a1 3\na2   12 \na3 2\n", None),
        ("utt2num_frames", "# id frames\n1 3\n2 12\n3 2\n", 2),
        ("speech_shape", "a1 3,80\na2 12,80\na3 2,80\n", "2.1"),
        ("segments", "a1 r1 1.1 4.1\na2 r1 4.1 16.1\na3 r2 0 2\n", "4-3"),
        ("fairseq.tsv", "/data\na.flac\t3\nb 1.flac\t12\nc.flac\t2\n", None),
        ("fairseq.tsv", "data\na.flac\t3\nb.flac\t12\nc.flac\t2\n", 2),
        ("fairseq.tsv", '"/data"\t\n"a"\t"3"\t\n"b"\t"12"\t\n"c"\t"2"\t\n', None),
        ("a.fai", "p1\t3\t2\t60\t61\np2\t12\t9\t60\t61\np3\t2\t30\t60\t61\n", "2"),
        ("a.txt", "3, 7\n12, 7\n2, 7\n", 1),
        ("a.txt", "id len\na 3\nb 12\nc 2\n", "len"),
        ("a.csv", "Column 1\n3\n12\n2\n", None),
        ("a.csv", "id,len\na,3\nb,12\nc,2\n", 2),
        ("a.csv", ",0,word,len\n0,1,a,3\n1,1,len,12\n2,1,c,2\n", "len"),
        ("a.csv", "sep=;\nid;len\na,b;3\nb;12\nc;2\n", "len"),
        ("a.csv", "sep=;\na;3\nb;12\nc;2\n", None),
        ("a.csv", "Len,,\n,,\nRate,16000\nid,text,len\na,len,3\nb,x,12\nc,x,2\n", "len"),
        ("a.csv", "Report,,\n# From: me\nid,text,len\na,x,3\nb,x,12\nc,x,2\n", 3),
        ("a.csv", "t-0,t-1\n1,4\n0,12\n0.3,2.3\n", "t-1-t-0"),
        ("a.csv", "a,b,a-b,x.y\n9,1,3,0\n9,1,12,0\n9,1,2,0\n", "a-b"),
        ("a.tsv", '"text"\t"len"\n"a\tb"\t"3"\n"c\nd ""e"""\t"12"\n"f"\t"2"\n', "len"),
        ("a.json", "[3, 12, 2]", None),
        ("a.jsonl", '[{"len": 3}, {"len": 12}, {"len": 2}]', "len"),
        ("a.tsv", 'id\tlen\n"a\nb"\t3\nb\t12\nc\t2\n', None),
        ("a.json", '{"v": 1, "data": [{"n": 3}, {"n": 12}, {"n": 2}]}', "data.*.n"),
        (
            "a.jsonl",
            "\n".join(json.dumps({"id": 9, "input_ids": [0] * n}) for n in (3, 12, 2)),
            None,
        ),
        ("a.json", '[\n{"len": 3},\n{"len": 12},\n{"len": ["a", "b"]}\n]', "len"),
        ("a.json", '{"len": 3}\n{"len": 12}\n{"len": 2}\n', "len"),
        ("a.json", '{"c": {"len": 3}, "b": {"len": 12}, "a": {"len": 2}}', "len"),
        ("a.json", '{"c": {"len": 3},\n"b": {"len": 12}, "a": {"len": 2}}', None),
        ("a.json", '{"c": 3, "b": 12, "a": 2}', None),
        ("a.json", json.dumps([[0] * 3, [0] * 12, [0] * 2]), "."),
        ("a.json", json.dumps([{"a.b": [{"C": n}]} for n in (3, 12, 2)]), "a.b.1.c"),
        ("a.json", json.dumps([{"t": {"s": 1, "e": n + 1}} for n in (3, 12, 2)]), "t.e-t.s"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, field, spoil):
    lengths = read_lengths(written(tmp_path, name, spoil(content)), field)
    assert (lengths.tolist(), lengths.dtype) == ([3, 12, 2], np.int64)


def test_seconds_long_cells_and_other_code_pages(tmp_path):
    assert read_lengths(
        written(tmp_path, "a.csv", b"t;s\ncaf\xe9;1,5\nb;14,085\n"), "s"
    ).tolist() == [1.5, 14.085]
    assert read_lengths(written(tmp_path, "a.csv", f'ids\n"{[1] * 99_999}"\n')).tolist() == [99_999]


@pytest.mark.parametrize(
    ("cells", "lengths"),
    [
        (["3.125", "14.085"], [3.125, 14.085]),
        (["3.125", "4", "2.5"], [3.125, 4, 2.5]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1.234,5", "2.000", "3"], [1234.5, 2000, 3]),
        (["1\u202f234", "1'234", "5"], [1234, 1234, 5]),
    ],
)
def test_a_column_shows_its_decimal_mark(tmp_path, cells, lengths):
    path = written(tmp_path, "a.tsv", "id\tn" + "".join(f"\na\t{cell}" for cell in cells))
    assert read_lengths(path, "n").tolist() == lengths


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.txt", "1\n\nx\n", None, "line 3: 'x' is not a number"),
        ("a.txt", "19_198\n", None, "line 1: '19_198' is not a number"),
        ("a.txt", "1\n1e20\n", None, "line 2: a length must be"),
        ("a.txt", "1\nnan\n", None, "line 2: a length must be"),
        ("a.txt", "a\nb 3\nc 4\n", None, "line 1: ['a'] does not have 2 cell"),
        ("a.txt", "a r 4 1.5\n", "4-3", "line 1: a length must be at least 0"),
        ("a.txt", "1\n".encode("utf-16"), None, "this is not UTF-8"),
        ("a.txt", "\n", None, "it holds no lengths"),
        ("a.txt", "1\n", ".", "a table has no field '.'"),
        ("a.txt.gz", gzip.compress(b"1\n2\n", mtime=0)[:-6], None, "Compressed file ended"),
        ("a.fai", "p\t396\t4\nq\t7\t9\n", "396", "there is no field '396'"),
        ("a.tsv", "a\tabout 30\nb\t3\n", 2, "line 1, ['a', 'about 30'], may name the columns"),
        ("a.tsv", "a.wav\t\nb.wav\t3\n", 2, "line 1, ['a.wav', ''], may name the columns"),
        ("a.tsv", "a\t52 000\nb\t1 200\n", 2, "line 1: '52 000' is not a number"),
        ("a.csv", "n\n[1 2]\n", "n", "line 2: '[1 2]' is not valid JSON"),
        ("a.csv", "id,n\na,x\nb,3\n", 2, "line 2: 'x' is not a number"),
        ("a.csv", "a,1\nid,n\nb,3\n", "n", "line 1, ['a', '1'], may be a note above the header"),
        ("a.csv", "a,b\n1,2\n", "c", "there is no field 'c' in ['a', 'b']"),
        ("a.csv", "Len,LEN\n1,2\n", "len", "'len' is both field 1 and field 2"),
        ("a.csv", "a,b\n1,2\n1,2,5\n", "b", "line 3: ['1', '2', '5'] does not have 2 cell"),
        ("a.csv", "a,b\n1,\n", "b", "line 2: the value is missing"),
        ("a.csv", 'b\n1\n""\n', "b", "line 3: the value is missing"),
        ("a.csv", "a;b\nx;2,5\ny;2.5\n", "b", "line 3: '2.5' has a decimal point"),
        ("a.csv", 'a,b\n"x,1\ny,2\n', "b", "line 3: unexpected end of data"),
        ("a.csv", "a,b\nx,1\ny,2\nTotal,3\n", "b", "line 4 is the total of the rows above"),
        ("a.json", '{"a": 1, "b": 2, "a": 3}', None, "the key 'a' appears more than once"),
        ("a.json", "\n[\n1,\nx]", None, "line 4 is not valid JSON"),
        ("a.jsonl", f'{{"a": {10**400}}}', None, "record 1: a length must be"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "a", "line 2 is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}\n', None, "record 2: there is no field 'a'"),
        ("a.jsonl", '{"a": true}\n', "a", "record 1: True is not a number"),
        ("a.jsonl", '{"a": null}\n', "a", "record 1: the value is missing"),
        ("a.parquet", "PAR1", None, "Parquet file size is 4 bytes"),
        ("a.npy", "1\n2\n", None, "it is not a .npy array"),
    ],
)
def test_errors_name_the_file_the_place_and_the_cause(tmp_path, name, content, field, message):
    with pytest.raises(ValueError, match=re.escape(f"{name}: {message}")):
        read_lengths(written(tmp_path, name, content), field)


@pytest.mark.parametrize(
    ("name", "content", "field", "meanings"),
    [
        ("a.tsv", "a\t412\nb\t52.000\n", None, {"decimal .": [412, 52], "decimal ,": [412, 52000]}),
        ("a.txt", "52.000\n", None, {"decimal .": [52], "decimal ,": [52000]}),
        ("a.csv", "a;n\nx;1.234\n", "n", {"decimal .": [1.234], "decimal ,": [1234]}),
        ("a.csv", 'n\n"5,200"', "n", {"decimal .": [5200], "decimal ,": [5.2]}),
        ("a.csv", "a;n\nx;2,5\ny;1.234\n", "n", {"decimal ,": [2.5, 1234]}),
        ("shape", "a1 412,80\n", None, {"field 2.1": [412], "decimal ,": [412.8]}),
        ("a.csv", "id,2\na,3\n", 2, {"header": [3], "no-header": [2, 3]}),
        ("a.csv", ",0\n0,3\n", 2, {"header": [3], "no-header": [0, 3]}),
        ("a.csv", "0\n3\n", None, {"header": [3], "no-header": [0, 3]}),
        ("a.txt", "none\n3\n", None, {"header": [3]}),
        ("a.csv", "Rate,16000\nid,n\nb,3\n", "n", {"header": [3]}),
        ("a.json", '{"lengths": [3, 12]}', None, {"field 'lengths.*'": [3, 12], "field '*'": [2]}),
        ("a.json", '{"a": [3, 80], "b": [9, 80]}', None, {"field '*.1'": [3, 9]}),
        ("a.jsonl", "[7, 8]\n", None, {"field .": [2], "field 1": [7]}),
    ],
)
def test_a_file_with_two_meanings_is_refused_with_both(tmp_path, name, content, field, meanings):
    path = written(tmp_path, name, content)
    with pytest.raises(ValueError, match=r"may .* or ") as error:
        read_lengths(path, field)
    for flag, lengths in meanings.items():
        assert f"--{flag}" in str(error.value)
        option, _, value = flag.replace("'", "").partition(" ")
        options = {option: value} if value else {"header": option == "header"}
        assert read_lengths(path, **{"field": field} | options).tolist() == lengths


COCO = {key: [{"id": 1}, {"id": 2}] for key in ("images", "annotations", "categories")}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("coco.json", json.dumps(COCO)),
        ("coco.json", json.dumps({"info": {"year": 2017}} | COCO)),
        ("index.json", json.dumps({"shards": [{"samples": 1000}], "version": 2})),
        ("metadata.csv", "id,file_name,transcription\n0,a.wav,Hi\n1,b.wav,Go\n"),
        ("metadata.csv", "file_name,label\na.wav,1\nb.wav,0\n"),
        ("reviews.tsv", "a fine film\t1\nvery dull\t0\n"),
    ],
)
def test_a_file_without_lengths_gets_no_advice_that_misreads_it(tmp_path, name, content):
    with pytest.raises(ValueError, match=r"If not, measure .* sequence_lengths") as error:
        read_lengths(written(tmp_path, name, content))
    assert re.findall(r"--field (\S+)", str(error.value)) in ([], ["'KEY.*.NAME'."])


def test_a_pattern_or_a_folder_gives_all_files_lengths(tmp_path):
    for name, content in {"b.jsonl": "2.5\n", "a.jsonl": "3\n1\n", "c.jsonl": ""}.items():
        written(tmp_path, name, content)
    assert read_lengths(tmp_path).tolist() == read_lengths(tmp_path / "*").tolist() == [3, 1, 2.5]


def test_npy_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    path = tmp_path / "a.npy"
    for shape in [(2,), (2, 1), (2, 1, 1)]:
        np.save(path, np.array([3, 12], ">u2").reshape(shape))
        assert read_lengths(path).tolist() == [3, 12]
    for array, message in [
        (np.array([Trap()]), "plain numbers"),
        (np.ones((2, 2, 2)), "shape"),
        (np.ones((2, 512)), "shape"),
        (np.array([1e20]), "below 2"),
        (np.array([2**63], np.uint64), "below 2"),
        (np.array(["3"]), "plain numbers"),
        (np.array([1, -1]), "index 1: .* got -1"),
    ]:
        np.save(path, array)
        with pytest.raises(ValueError, match=message):
            read_lengths(path)
    assert not (tmp_path / "unpickled").exists()


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = written(tmp_path, "a.jsonl", f'{{"n": 1, "text": "{"x" * 10_000}"}}\n' * 2000)
    tracemalloc.start()
    read_lengths(path, "n")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 10


CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT}), None),
        ("a.jsonl", json.dumps({"id": "a", "messages": CHAT}), None),
        ("a.jsonl", json.dumps({"c": [{"from": "human", "value": "Hi"}]}), "c"),
        ("a.jsonl", json.dumps({"text": "Hi"}), "text"),
        ("a.tsv", f"id\tchat\na\t{json.dumps(CHAT)}\n", "chat"),
        ("a.csv", f'id,chat\na,"{CHAT}"\n', "chat"),
        ("a.csv", "id,text\na,Hi\n", "text"),
        ("a.txt", "The cat sat.\nIt was, I think, asleep.\n", None),
    ],
)
def test_text_and_chats_point_to_sequence_lengths(tmp_path, name, content, field):
    with pytest.raises(ValueError, match=r"sequence_lengths.*--tokenizer"):
        read_lengths(written(tmp_path, name, content), field)


def test_a_tables_options_are_refused_elsewhere(tmp_path):
    with pytest.raises(ValueError, match="not a table"):
        read_lengths(written(tmp_path, "a.json", "[1]"), header=True)


@pytest.mark.parametrize("field", [[], 2.1, True, [None]])
def test_a_field_is_a_name_or_a_number(tmp_path, field):
    with pytest.raises(TypeError, match="field must be"):
        read_lengths(written(tmp_path, "a.txt", "1\n"), field)


def test_several_fields_in_every_format(tmp_path):
    rows = [{"a": 1, "b": 4}, {"a": 2, "b": 9}]
    np.save(tmp_path / "a.npy", [[1, 4], [2, 9]])
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path, fields in [
        (written(tmp_path, "a.csv", "a,b\n1,4\n2,9\n"), ["b", 1, "b-a"]),
        (written(tmp_path, "a.fai", "1 4\n2 9\n"), (2, 1, "2-1")),
        (written(tmp_path, "a.json", json.dumps(rows)), ["b", "a", "b-a"]),
        (tmp_path / "a.parquet", ["B", 1, "b-a"]),
    ]:
        assert read_lengths(path, fields).tolist() == [[4, 1, 3], [9, 2, 7]]
        assert read_lengths(path, fields[:1]).tolist() == [4, 9]
    assert read_lengths(tmp_path / "a.npy").tolist() == [[1, 4], [2, 9]]
    with pytest.raises(ValueError, match="leave the field out"):
        read_lengths(tmp_path / "a.npy", 1)


@pytest.mark.parametrize("delimiter", ",;\t ")
def test_rows_far_below_the_head_are_read_and_checked_too(tmp_path, delimiter):
    rows = [["id", "n"], *(["a", str(n / 4)] for n in range(300))]
    text = "\n".join(map(delimiter.join, rows))
    assert read_lengths(written(tmp_path, "a.txt", text)).tolist() == [n / 4 for n in range(300)]
    with pytest.raises(ValueError, match=r"line 302: .* does not have 2 cell"):
        read_lengths(written(tmp_path, "a.txt", text + "\n" + delimiter.join("a12")))


def test_parquet(tmp_path, monkeypatch):
    path, size = tmp_path / "a.parquet", 5000
    counts = [i % 7 for i in range(size)]
    columns = {
        "n": counts,
        "ids": [[0] * n for n in counts],
        "audio": [{"shape": [n, 80]} for n in counts],
        "holes": [[1]] * (size - 1) + [None],
        "chat": [CHAT] * size,
        "text": ["Hi"] * size,
    }
    pq.write_table(pa.table(columns), path, row_group_size=1500)
    for field in ("n", "ids", "audio.shape.1"):
        assert read_lengths(path, field).tolist() == counts
    for field, message in [
        (None, "choose it with --field"),
        ("holes", "record 5000: the value is missing"),
        ("chat", "chat messages.*sequence_lengths"),
        ("text", "sequence_lengths"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_lengths(path, field)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read_lengths(path, "n")


def test_a_damaged_npy_gives_a_message(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    whole = (tmp_path / "a.npy").read_bytes()
    edits = [(b"}", b" "), (b"(100,)", b"(-10,)"), (b"<i8", b"<,8"), (b"'shape'", b"['sha']")]
    for data in [whole[:9], whole[:40], whole[:-8], *(whole.replace(*edit) for edit in edits)]:
        with pytest.raises(ValueError, match="or is damaged"):
            read_lengths(written(tmp_path, "b.npy", data))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_a_npy_is_copied_once(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.ones(2_000_000, dtype))
    tracemalloc.start()
    lengths = read_lengths(tmp_path / "a.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (type(lengths), lengths.dtype, lengths.flags.writeable) == (np.ndarray, np.int64, True)
    assert peak < 1.1 * lengths.nbytes


def test_the_manuals_layouts_give_the_lengths_that_it_shows(tmp_path):
    table = (ROOT / "docs/files.md").read_text().split("## Find your layout\n\n")[1]
    rows = [row.split("|")[1:-1] for row in table.split("\n\n")[0].splitlines()[2:]]
    assert rows
    for layout, example, field, length in rows:
        content = "\n".join(re.findall("`(.*?)`", example)).replace("<TAB>", "\t")
        suffix = re.search(r"\(`(\.json.?)`|$", layout)[1] or ""
        path = written(tmp_path, f"a{suffix}", content)
        assert read_lengths(path, field.strip(" `") or None).tolist() == [float(length)], layout
