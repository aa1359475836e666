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
        ("a.jsonl", '{"Len": 3, "x": 1}\n{"len": 12.0}\n{"len": [1, 1]}\n', "len"),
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
        ("a.csv", ",0\n0,3\n1,12\n2,2\n", "0"),
        ("a.csv", "# id,1\n7,3\n8,12\n9,2\n", "1"),
        ("a.csv", "id,2,x\na,3,1\nb,12,1\nc,2,1\n", "2"),
        ("a.csv", ",0,word,len\n0,1,a,3\n1,1,len,12\n2,1,c,2\n", "len"),
        ("a.csv", "sep=;\nid;len\na,b;3\nb;12\nc;2\n", "len"),
        ("a.csv", "sep=;\na;3\nb;12\nc;2\n", None),
        ("a.csv", "Len,,\n,,\nRate,16000\nid,text,len\na,len,3\nb,x,12\nc,x,2\n", "len"),
        ("a.csv", "Report,,\n# From: me\nid,text,len\na,x,3\nb,x,12\nc,x,2\n", 3),
        ("a.csv", "t-0,t-1\n1,4\n0,12\n0.3,2.3\n", "t-1-t-0"),
        ("a.csv", "a,b,a-b,x.y\n9,1,3,0\n9,1,12,0\n9,1,2,0\n", "a-b"),
        ("a.tsv", '"text"\t"len"\n"a\tb"\t"3"\n"c\nd ""e"""\t"12"\n"f"\t"2"\n', "len"),
        ("a.tsv", 'len\ttext\n3\t"a\nb"\n12\t"c\n2\td"\n', "len"),
        ("a.json", "[3, 12, 2]", None),
        ("a.json", '[\n{"len": 3},\n{"len": 12},\n{"len": ["a", "b"]}\n]', "len"),
        ("a.jsonl", '[{"len": 3}, {"len": 12}, {"len": 2}]', "len"),
        ("a.json", '{"len": 3}\n{"len": 12}\n{"len": 2}\n', "len"),
        ("a.json", '{"c": {"len": 3}, "b": {"len": 12}, "a": {"len": 2}}', "len"),
        ("a.json", '{"c": {"len": 3},\n"b": {"len": 12}, "a": {"len": 2}}', None),
        ("a.json", '{"c": 3, "b": 12, "a": 2}', None),
        ("a.json", '{"1": [3, 80], "2": [12, 80], "3": [2, 80]}', 1),
        ("a.json", json.dumps([[0] * 3, [0] * 12, [0] * 2]), "."),
        ("a.json", json.dumps([{"a.b": [{"C": n}]} for n in (3, 12, 2)]), "a.b.1.c"),
        ("a.json", json.dumps([{"t": {"s": 1, "e": n + 1}} for n in (3, 12, 2)]), "t.e-t.s"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content, field, spoil):
    lengths = read_lengths(written(tmp_path, name, spoil(content)), field)
    assert (lengths.tolist(), lengths.dtype) == ([3, 12, 2], np.int64)


def test_a_key_named_with_a_dot_wins_over_the_whole_record(tmp_path):
    assert read_lengths(written(tmp_path, "a.json", '{"n": 9, ".": 3}'), ".").tolist() == [3]


def test_seconds_long_cells_and_other_code_pages(tmp_path):
    assert read_lengths(
        written(tmp_path, "a.csv", b"t;s\ncaf\xe9;1,5\nb;14,085\n"), "s"
    ).tolist() == [1.5, 14.085]
    assert read_lengths(written(tmp_path, "a.csv", f'ids\n"{[1] * 99_999}"\n')).tolist() == [99_999]


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.txt", "1\n\nx\n", None, "line 3: 'x' is not a number"),
        ("a.txt", "11 29\n", None, "line 1: choose the field"),
        ("a.txt", "1\n1,234\n", None, "line 2: ['1', '234'] does not have the table's 1 column"),
        ("a.txt", "19_198\n", None, "line 1: '19_198' is not a number"),
        ("a.txt", "n/a\n3\n", None, "line 1: 'n/a' is not a number"),
        ("a.txt", "1\n1e20\n", None, "line 2: '1e20' is too large"),
        ("a.txt", "a n/a\nb 3\n", None, "line 1: 'n/a' is not a number"),
        ("a.txt", "a\nb 3\nc 4\n", None, "line 1: ['a'] does not have the table's 2 column"),
        ("a.txt", "a r 4 1.5\n", "4-3", "line 1: the end, 1.5, is before the start"),
        ("a.fai", "p\t396\t4\nq\t7\t9\n", "396", "line 1: there is no field '396'; they are"),
        ("a.fai", "p\t396\t4\n", 0, "line 1: there is no field '0'; they are numbered from 1"),
        ("a.tsv", "a\tabout 30\nb\t3\n", 2, "line 1: 'about 30' is not a number"),
        ("a.tsv", "a.wav\t\nb.wav\t3\n", 2, "line 1: the value is missing"),
        ("a.tsv", "a fine film\t1\nvery dull\t0\n", None, "line 1: choose the field"),
        ("a.csv", "n\n[1 2]\n", "n", "line 2: '[1 2]' is not a number; write a list as JSON"),
        ("a.csv", "id,n\na,x\nb,3\n", 2, "line 2: 'x' is not a number"),
        ("a.csv", "a,1\nid,n\nb,3\n", "n", "line 1: ['a', '1'] looks like a sample"),
        ("a.tsv", "/data\na.flac\t\nb.flac\t\n", None, "line 2: the value is missing"),
        ("a.json", '{"a": 1, "b": 2, "a": 3}', None, "key 'a': it appears more than once"),
        ("a.json", '{"a": {"n": 1}, "b": {}}', "n", "record 'b': there is no field 'n'"),
        ("a.json", "\n[\n1,\n]", None, "line 4: not valid JSON"),
        ("a.jsonl", f'{{"a": {10**400}}}', None, "line 1: 1000"),
        ("a.tsv", "a\t52 000\nb\t1 200\n", 2, "line 1: '52 000' is not a number"),
        ("a.parquet", "PAR1", None, "not a Parquet file"),
        ("a.txt", "1\nnan\n", None, "line 2: a length must be finite"),
        ("a.txt", "1\n".encode("utf-16"), None, "line 1: this is not UTF-8"),
        ("a.txt", "\n", None, "it holds no lengths"),
        ("a.txt.gz", "1\n", None, "bad gzip data"),
        ("a.txt.gz", gzip.compress(b"1\n2\n", mtime=0)[:-6], None, "bad gzip data"),
        ("a.csv", "a,b\n1,2\n", None, "line 2: choose the field"),
        ("a.csv", "a,b\n1,2\n", "c", "line 1: there is no field 'c' among ['a', 'b']"),
        ("a.csv", "Len,LEN\n1,2\n", "len", "line 1: more than one field"),
        ("a.csv", "a,b\n1,2\n1,2,5\n", "b", "line 3: ['1', '2', '5'] does not have the table's 2"),
        ("a.csv", "a,b\n1,\n", "b", "line 2: the value is missing"),
        ("a.csv", 'b\n1\n""\n', "b", "line 3: the value is missing"),
        ("a.csv", "a,b\n1,-2\n", "b", "line 2: a length must be finite and not negative"),
        ("a.csv", "a;b\nx;1,234\n", "b", "line 2: '1,234' may be a decimal or thousands"),
        ("a.csv", 'b\n"5,200"', "b", "line 2: '5,200' may be a decimal or thousands; write 5.200"),
        ("a.csv", "a;b\nx;1.234\ny;2,5\n", "b", "line 3: '2,5': the table has both"),
        ("a.csv", 'a,b\n"x,1\ny,2\n', "b", "line 3: unexpected end of data"),
        ("a.csv", "a,b\nx,1\ny,2\nTotal,3\n", "b", "line 4: this row is a spreadsheet's total"),
        ("a.csv", "NaN\n2\n", None, "line 1: a length must be finite"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "a", "line 2: not valid JSON"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}\n', None, "line 2: there is no field 'a'"),
        ("a.jsonl", '{"a": true}\n', "a", "line 1: True is not a number"),
        ("a.jsonl", '{"a": null}\n', "a", "line 1: the value is missing"),
        ("a.jsonl", "[3, 12, 2]\n", None, "line 1: choose the field"),
        ("a.npy", "1\n2\n", None, "not a .npy array"),
        ("a.npy", "", None, "not a .npy array"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, field, message):
    with pytest.raises(ValueError, match=re.escape(f"{name}: {message}")):
        read_lengths(written(tmp_path, name, content), field)


@pytest.mark.parametrize(
    ("name", "content", "message", "lengths"),
    [
        ("a.tsv", "a\t412\nb\t52.000\n", "line 2: '52.000' is read as 52; .* 52000", [412, 52]),
        ("a.json", '{"lengths": [3, 12]}', "read as one sample", [2]),
    ],
)
def test_a_doubtful_reading_gives_a_warning(tmp_path, name, content, message, lengths):
    with pytest.warns(UserWarning, match=message):
        assert read_lengths(written(tmp_path, name, content)).tolist() == lengths


@pytest.mark.parametrize(
    ("name", "header", "row", "field"),
    [
        ("a.csv", "1", "{}", "1"),
        ("a.csv", "id,2", "a,{}", "2"),
        ("a.tsv", "1\tid", "{}\ta", "1"),
        ("a.txt", "2;1", "7;{}", "1"),
        ("a.csv", "0,1", "7,{}", "1"),
        ("a.csv", "0,1", "7,{}", "2"),
        ("a.csv", "0,,x", "{},a,b", "0"),
        ("a.dat", "id\t2024", "a\t{}", "2024"),
        ("manifest", "id,2", "a,{}", "2"),
        ("a.csv", "none", "{}", None),
        ("a.tsv", "NULL", "{}", None),
    ],
)
def test_a_header_that_looks_like_a_sample_is_read_with_a_warning(
    tmp_path, name, header, row, field
):
    path = written(tmp_path, name, "\n".join([header, *map(row.format, (3, 12, 2))]))
    with pytest.warns(UserWarning, match="line 1: .* is read as the header; .*--no-header"):
        assert read_lengths(path, field).tolist() == [3, 12, 2]
    assert read_lengths(path, field, header=True).tolist() == [3, 12, 2]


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
        (np.array([1e20]), "too large"),
        (np.array([2**63], np.uint64), "too large"),
        (np.array(["3"]), "plain numbers"),
        (np.array([1, -1]), "is -1"),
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


@pytest.mark.parametrize(
    ("name", "content", "record", "field", "length"),
    [
        ("shape", "a1 412,80\n", "'a1', '412,80'", "2.1", 412),
        ("shape", "a1\t412,80,3\n", "412,80,3", "2.1", 412),
        ("segments", "a1 rec1 1.5 4.0\n", "'rec1', '1.5'", "4-3", 2.5),
        ("a.fai", "p1\t396\t4\t60\t61\n", "'p1', '396'", "2", 396),
        ("a.csv", "id,start,end\na,1,3\n", "'a', '1', '3'", "end-start", 2),
        ("a.json", '{"a": {"x": {"n": 3}, "y": 1}}', "{'x': {'n': 3}", "x.n", 3),
    ],
)
def test_following_the_advice_gives_the_length(tmp_path, name, content, record, field, length):
    path = written(tmp_path, name, content)
    with pytest.raises(ValueError, match=re.escape(record)) as error:
        read_lengths(path)
    assert re.search(rf"--field {re.escape(field)} (for|to read) {length}\b", str(error.value))
    assert read_lengths(path, field).tolist() == [length]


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
    with pytest.raises(ValueError, match=r"tokenizer.*sequence_lengths"):
        read_lengths(written(tmp_path, name, content), field)


def test_the_header_option_settles_the_first_row(tmp_path):
    path = written(tmp_path, "a.csv", "a,2\nb,3\n")
    assert read_lengths(path, 2, header=False).tolist() == [2, 3]
    assert read_lengths(path, 2, header=True).tolist() == [3]
    path = written(tmp_path, "a.csv", "Rate,16000\nid,n\nb,3\n")
    assert read_lengths(path, "n", header=True).tolist() == [3]
    with pytest.raises(ValueError, match="no header row"):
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
        (written(tmp_path, "a.txt", "1 4\n2 9\n"), (2, 1, "2-1")),
        (written(tmp_path, "a.json", json.dumps(rows)), ["b", "a", "b-a"]),
        (tmp_path / "a.parquet", ["B", 1, "b-a"]),
    ]:
        assert read_lengths(path, fields).tolist() == [[4, 1, 3], [9, 2, 7]]
        assert read_lengths(path, fields[:1]).tolist() == [4, 9]
    assert read_lengths(tmp_path / "a.npy").tolist() == [[1, 4], [2, 9]]
    with pytest.raises(ValueError, match="leave the field out"):
        read_lengths(tmp_path / "a.npy", 1)


@pytest.mark.parametrize("delimiter", ",;\t ")
def test_long_tables_read_and_fail_like_short_ones(tmp_path, delimiter):
    starts, spans = np.random.RandomState(0).randint(1, 9999, (2, 12_000))
    rows = [["id", "start", "end"]]
    rows += [["a", str(s / 100), str((s + n) / 100)] for s, n in zip(starts, spans, strict=True)]

    def read(row=None, at=9000):
        table = [*rows[:at], row, *rows[at:]] if row else rows
        text = "\n".join(map(delimiter.join, table))
        return read_lengths(written(tmp_path, "a.txt", text), ["end-start", "start"])

    assert np.array_equal(read(), np.stack([spans, starts], axis=1) / 100)
    for row, message in [
        (["a", "0", "1_0"], "'1_0' is not a number"),
        (["a", "0", "nan"], "a length must be finite"),
        (["a", "0", "1e20"], "'1e20' is too large"),
        (["a", "2", "1"], "the end, 1.0, is before"),
        (["a", "1", "2", "3"], ".* does not have the table's 3 column"),
        (["Total", "0", str(spans[:8999].sum() / 100)], "this row is a spreadsheet's total"),
    ]:
        with pytest.raises(ValueError, match=f"line 9001: {message}"):
            read(row)


def test_a_long_table_with_decimal_commas(tmp_path):
    rows = ["id;n", *["a;1,5", "b;14,085"] * 9000]
    path = written(tmp_path, "a.csv", "\n".join(rows))
    assert read_lengths(path, "n").tolist() == [1.5, 14.085] * 9000
    rows[9000] = "c;1.234"
    with pytest.raises(ValueError, match=r"line 9001: .* both decimal commas and points"):
        read_lengths(written(tmp_path, "a.csv", "\n".join(rows)), "n")


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_line_break_may_fall_anywhere(tmp_path, delimiter):
    # Some rows are longer than a block of lines, so that a block ends inside them.
    texts = ["x" * 50 if i % 700 else f'"{"x" * 40_000}\ny"' for i in range(1, 3000)]
    text = "".join(f"{i}{delimiter}{text}\n" for i, text in enumerate(texts))
    path = written(tmp_path, "a.csv", f"n{delimiter}text\n{text}")
    assert read_lengths(path, "n").tolist() == list(range(2999))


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
        (None, "--field n for 0"),
        ("holes", "row 5000: the value is missing"),
        ("chat", "chat messages.*sequence_lengths"),
        ("text", "sequence_lengths"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_lengths(path, field)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="pip install pyarrow"):
        read_lengths(path, "n")


def test_a_damaged_npy_gives_a_message(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    whole = (tmp_path / "a.npy").read_bytes()
    edits = [(b"}", b" "), (b"(100,)", b"(-10,)"), (b"<i8", b"<,8"), (b"'shape'", b"['sha']")]
    for data in [whole[:9], whole[:40], whole[:-8], *(whole.replace(*edit) for edit in edits)]:
        with pytest.raises(ValueError, match="or a damaged one"):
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
