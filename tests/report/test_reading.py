import gzip
import re
import tracemalloc

import numpy as np
import pytest

from omniloader import read_lengths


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
    ("name", "content", "field", "message"),
    [
        ("a.txt", "1\n\nx\n", None, "line 3: 'x' is no number"),
        ("a.txt", "11 29\n", None, "line 1: '11 29' is no number; give one length a line"),
        ("a.txt", "1\n1,234\n", None, "line 2: '1,234' is no number"),
        ("a.txt", "19_198\n", None, "line 1: '19_198' is no number"),
        ("a.txt", "1\nnan\n", None, "line 2: a length must be finite"),
        ("a.txt", "1\n".encode("utf-16"), None, "line 1: this is not UTF-8"),
        ("a.txt", "\n", None, "it holds no lengths"),
        ("a.txt.gz", "1\n", None, "line 1: bad gzip data"),
        ("a.txt.gz", gzip.compress(b"1\n2\n")[:-6], None, "line 3: bad gzip data"),
        ("a.csv", "a,b\n1,2\n", None, "line 1: choose the field"),
        ("a.csv", "a,b\n1,2\n", "c", "line 1: there is no field 'c' among ['a', 'b']"),
        ("a.csv", "Len,LEN\n1,2\n", "len", "line 1: more than one field"),
        ("a.csv", "a,b\n1,2\n1,2,5\n", "b", "line 3: the row has 3 columns"),
        ("a.csv", "a,b\n1,\n", "b", "line 2: the value is missing"),
        ("a.csv", 'b\n1\n""\n', "b", "line 3: the value is missing"),
        ("a.csv", "a,b\n1,-2\n", "b", "line 2: a length must be finite and not negative"),
        ("a.csv", "a;b\nx;1,234\n", "b", "line 2: '1,234' may be a decimal or thousands"),
        ("a.csv", "a;b\nx;1.234\ny;2,5\n", "b", "line 3: '2,5': the column has both"),
        ("a.csv", 'a,b\n"x,1\ny,2\n', "b", "line 3: unexpected end of data"),
        ("a.csv", "a,b\nx,1\ny,2\nTotal,3\n", "b", "line 4: this row is a spreadsheet's total"),
        ("a.csv", "NaN\n2\n", None, "line 1: a length must be finite"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', "a", "line 2: not one JSON value a line"),
        ("a.jsonl", '{"a": 1}\n{"b": 1}\n', None, "line 2: there is no field 'a'"),
        ("a.jsonl", '{"a": true}\n', "a", "line 1: True is no number"),
        ("a.jsonl", '{"a": null}\n', "a", "line 1: the value is missing"),
        ("a.json", "[3, 12, 2]\n", None, "line 1: expected a JSON object"),
        ("a.npy", "1\n2\n", None, "not a .npy array"),
        ("a.npy", "", None, "not a .npy array"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, field, message):
    with pytest.raises(ValueError, match=re.escape(f"{name}: {message}")):
        read_lengths(written(tmp_path, name, content), field)


def test_npy_is_never_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    path = tmp_path / "a.npy"
    np.save(path, np.array([[3], [12]], ">u2"))
    assert read_lengths(path).tolist() == [3, 12]
    for array, message in [
        (np.array([Trap()]), "plain numbers"),
        (np.ones((2, 2)), "shape"),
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
