import json
import sys

import numpy as np
import pytest
from matplotlib.image import imread

from omniloader import tune
from omniloader.cli import main
from tests.helpers import ROOT, flat, python, some_lengths


@pytest.fixture
def file(tmp_path):
    np.savetxt(tmp_path / "lengths.txt", some_lengths(300))
    return str(tmp_path / "lengths.txt")


def batches_of(loader):
    return [batch for step in loader.steps("samples") for batch, _ in step]


def test_json_is_the_same_in_another_process(file, capsys):
    args = ["tune", file, "--batch-size", "8", "--max-tokens", "64", "--ranks", "2", "--json"]
    assert main(args) == 0
    printed = capsys.readouterr().out
    assert python("-m", "omniloader", *args).stdout == printed
    expected = tune(some_lengths(300), 8, max_tokens=64, ranks=2)
    assert json.loads(printed)["recommended"]["waste"] == expected.recommended.waste


@pytest.mark.parametrize(
    "options", ["", "--max-tokens 64 --quadratic 8.5", "--window 40", "--estimate-from 9"]
)
def test_the_printed_code_runs_as_it_stands(tmp_path, capsys, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    name, field = 'it\'s "a"\\n\n{b} é.jsonl', "n'); raise SystemExit('\"\\\n"
    lengths = some_lengths(100).tolist()
    (tmp_path / name).write_text("".join(json.dumps({field: n, "x": 0}) + "\n" for n in lengths))
    assert main(["tune", name, "--field", field, "--batch-size", "4", *options.split()]) == 0
    printed, names = capsys.readouterr().out, {}
    exec(printed[printed.index("from omniloader") :], names)
    assert names["lengths"].tolist() == lengths
    assert sorted(flat(batches_of(names["loader"]))) == list(range(100))


@pytest.mark.parametrize(
    "args",
    [
        "parts",
        "parts/*.jsonl --window 40",
        "flat.bin --dtype uint16 --eos 1 --step-size 20",
        "pair",
    ],
)
def test_the_printed_loader_reads_a_corpus_or_a_token_file(tmp_path, capsys, monkeypatch, args):
    monkeypatch.chdir(tmp_path)
    documents = [[7] * n + [1] for n in some_lengths(60).tolist()]
    np.concatenate(documents).astype("uint16").tofile("flat.bin")
    (tmp_path / "parts").mkdir()
    for part in (0, 1):
        rows = (json.dumps({"url": None, "input_ids": ids}) for ids in documents[part::2])
        (tmp_path / f"parts/{part}.jsonl").write_text("\n".join(rows))
    if args == "pair":
        args = str(ROOT / "tests/fixtures/megatron")
        documents = [[5, 6, 50256], [7, 8], [9, 65000, 50256], [], [1]]
    assert main(["tune", *args.split(), "--batch-size", "4", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    exec(result["code"], names := {})
    batches = batches_of(names["loader"])
    rows = flat(zip(b["input_ids"], b["attention_mask"], strict=True) for b in batches)
    assert sorted(ids[mask > 0].tolist() for ids, mask in rows) == sorted(documents)
    assert result["num_samples"] == len(documents)


@pytest.mark.parametrize("options", ["", "--window 8"])
@pytest.mark.parametrize("labels", ["none", "tokens", "class", "targets"])
@pytest.mark.parametrize("left", [False, True])
def test_rows_that_are_padded_already(tmp_path, capsys, left, labels, options):
    def padded(row, fill):
        gap = [fill] * (10 - len(row))
        return gap + row if left else row + gap

    texts = [[7] * n + [2] for n in (1, 9, 3, 4, 2, 3, 8, 2)]  # the end token also pads
    rows = [{"input_ids": padded(t, 2), "attention_mask": padded([1] * len(t), 0)} for t in texts]
    for row in rows if labels != "none" else ():
        row["labels"] = {"tokens": row["input_ids"], "class": 1, "targets": [5] * 10}[labels]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["tune", str(tmp_path), "--batch-size", "4", *options.split()]) == 0
    printed, names = capsys.readouterr().out, {}
    assert "padded already, and waste 50.0%" in printed
    exec(printed[printed.index("from omniloader") :], names)
    batches = batches_of(names["loader"].replace(causal=labels in ("none", "tokens")))
    served = flat(zip(b["input_ids"], b["attention_mask"], strict=True) for b in batches)
    assert sorted(ids[mask > 0].tolist() for ids, mask in served) == sorted(texts)
    assert all(batch["attention_mask"].all(dim=1).any() for batch in batches)
    targets = sum((batch["labels"] != -100).sum() for batch in batches)
    assert targets == {"class": 8, "targets": 80}.get(labels, 32)


def test_the_printed_code_keeps_every_input_of_a_model(tmp_path, capsys):
    row = {"input_ids": [5, 6], "decoder_input_ids": [7], "pixel_values": [[0.5]], "label": 1}
    (tmp_path / "a.jsonl").write_text(json.dumps(row | {"url": "x"}))
    assert main(["tune", str(tmp_path), "--json"]) == 0
    exec(json.loads(capsys.readouterr().out)["code"], names := {})
    assert names["data"] == [row]


def test_only_a_part_of_a_stream_is_read(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n' * 50 + "not JSON")
    assert main(["tune", str(tmp_path), "--window", "32", "--estimate-from", "50"]) == 0
    assert main(["tune", str(tmp_path)]) == 1
    assert "a.jsonl: line 51 is not valid JSON" in capsys.readouterr().err


def test_several_fields_with_their_own_limits(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("1,2\n3,9\n4,8\n")
    args = "--no-header --field 2 --field 1 --max-tokens 18 --max-tokens 4 --json"
    assert main(["tune", str(tmp_path / "a.csv"), *args.split()]) == 0
    result, names = json.loads(capsys.readouterr().out), {}
    assert result["recommended"]["options"]["max_tokens"] == [18, 4]
    exec(result["code"], names)
    assert names["lengths"].tolist() == [[2, 1], [9, 3], [8, 4]]


@pytest.mark.parametrize(
    "options", [[], ["--field", "1", "--field", "1", "--window", "100", "--max-tokens", "64"]]
)
def test_table_and_plot(file, tmp_path, capsys, options):
    assert main(["tune", file, "--plot", str(tmp_path / "out.png"), *options]) == 0
    assert "Recommended (*)" in capsys.readouterr().out
    assert imread(tmp_path / "out.png").std() > 0.1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["{}.missing"], "no file is named"),
        (["{}", "--field", "n"], "there is no field 'n'"),
        (["{}", "--eos", "0"], "--eos cannot be used with"),
        (["{}", "--batch-size", "0"], "batch_size must be at least 1"),
        (["{}", "--max-tokens", "nan"], "max_tokens"),
        (["{}", "--ranks", "999"], "300 samples"),
        (["{}", "--plot", "{}/out.png"], "out.png"),
    ],
)
def test_errors_are_one_line(file, capsys, args, message):
    assert main(["tune", *(arg.format(file) for arg in args)]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), message in err) == ("", 1, True)


def test_file_options_reach_the_reader(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("a,2\nb,3\nc,9\n")
    args = ["tune", str(tmp_path / "a.csv"), "--field", "2"]
    assert main(args) == 1
    assert "--no-header" in capsys.readouterr().err
    for option, count in [("--no-header", 3), ("--header", 2)]:
        assert main([*args, option]) == 0
        assert capsys.readouterr().out.startswith(f"{count} samples")
    assert main(["tune", args[1], "--no-header", "--field", "7", "--field", "2"]) == 1
    assert "no field '7'" in capsys.readouterr().err


def test_a_missing_package_is_one_line(tmp_path, capsys, monkeypatch):
    (tmp_path / "a.parquet").touch()
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert main(["tune", str(tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("pip install pyarrow\n")
