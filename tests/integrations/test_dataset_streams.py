"""Hugging Face streams, saved datasets and tokenizers as sources."""

import gc
import json
import warnings
from collections import Counter
from functools import partial
from itertools import islice

import pytest
from datasets import Dataset, concatenate_datasets, interleave_datasets, load_dataset
from datasets.distributed import split_dataset_by_node
from transformers import AutoTokenizer, ByT5Tokenizer

from omniloader import Buckets, Mix, Shards, StreamLoader
from tests.helpers import ROOT, flat

ROWS = [{"id": i, "ids": [i] * (1 + i % 7), "text": f"Row {i}."} for i in range(80)]


def stream(source, **options):
    return StreamLoader(source, Buckets(3), "ids", window=12, **options)


def in_order(samples):
    return sorted(map(str, samples))


def doubled(row):
    return {"ids": row["ids"] * 2}


def joined(batch):
    return {"ids": [flat(batch["ids"])]}


@pytest.fixture(params=["files", "memory"])
def dataset(request, tmp_path, monkeypatch):
    # Else even loading local files sends a request, to count the download.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN", 0, raising=False)
    if request.param == "memory":
        return Dataset.from_list(ROWS).to_iterable_dataset(num_shards=8)
    files = [str(tmp_path / f"{i}.parquet") for i in range(8)]
    for i, file in enumerate(files):
        Dataset.from_list(ROWS).shard(8, i).to_parquet(file)
    return load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=str(tmp_path)
    )


BY_SHARD = [
    lambda rows: rows.map(doubled).filter(lambda row: row["id"] % 3),
    lambda rows: rows.rename_column("id", "n").remove_columns("text").select_columns(["n", "ids"]),
    lambda rows: rows.with_format("numpy"),
    lambda rows: concatenate_datasets([rows, rows.map(doubled, features=rows.features)]),
]
WHOLE = [
    lambda rows: rows.filter(lambda _, index: index >= 8, with_indices=True),
    lambda rows: rows.map(lambda _, index: {"n": index}, with_indices=True),
    lambda rows: rows.add_column("n", list(range(80))),
    lambda rows: rows.take(30),
    lambda rows: rows.skip(30).map(doubled),
    lambda rows: rows.shuffle(seed=0).take(30),
    lambda rows: rows.repeat(2),
    lambda rows: interleave_datasets([rows, rows.skip(9)]),
    lambda rows: interleave_datasets([rows, rows], [0.3, 0.7], seed=0),
]


def test_any_stream_gives_the_plain_loops_samples(dataset):
    for change in [*BY_SHARD, *WHOLE, lambda rows: rows.shuffle(seed=0)]:
        changed = change(dataset)
        loaders = [stream(changed, num_replicas=2, rank=r, tail="uneven") for r in range(2)]
        assert in_order(flat(flat(loaders))) == in_order(changed)
        assert len(Shards(changed).shards) == (1 if change in WHOLE else changed.num_shards)


def test_a_batched_map_is_read_whole_and_the_warning_offers_a_faster_way(dataset):
    changed = dataset.select_columns("ids").map(joined, batched=True, batch_size=7)
    with pytest.warns(UserWarning, match=r"Shards\(range\(8\), functools.partial"):
        assert in_order(flat(stream(changed))) == in_order(changed)
    offered = Shards(range(8), partial(dataset.shard, 8))
    assert in_order(flat(stream(offered))) == in_order(ROWS)


SAVED = json.loads((ROOT / "tests/fixtures/stream_format_1_datasets.json").read_text())


def without_first_rows():
    """A plain loop leaves out 2 rows, and the release of `SAVED` left out 2 of each shard."""
    rows = Dataset.from_list(ROWS).to_iterable_dataset(num_shards=8)
    return rows.filter(lambda _, index: index >= 2, with_indices=True)


def served_ids(loader, state, count=None):
    loader.load_state_dict(state)
    return [row["id"] for row in flat(islice(loader, count))]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("lanes", [1, 2])
def test_a_released_state_finishes_its_epoch_shard_by_shard(lanes, version):
    path = ROOT / f"tests/fixtures/stream_format_{version}_datasets.json"
    saved = json.loads(path.read_text())["epoch"]
    first, second = stream(without_first_rows()), stream(without_first_rows(), grid_size=lanes)
    served = saved["served"] + served_ids(first, saved["states"][0], 3)
    served += served_ids(second, first.state_dict())
    assert sorted(served) == [i for i in range(80) if i % 10 >= 2]
    assert sorted(row["id"] for row in flat(second)) == list(range(2, 80))


def test_a_released_mix_finishes_its_laps_shard_by_shard():
    mix = Mix([without_first_rows()], [1])
    first, second = stream(mix, grid_size=2), StreamLoader(mix, Buckets(100), "ids", window=100)
    served = SAVED["mix"]["served"] + served_ids(first, SAVED["mix"]["states"], 4)
    counts = Counter(served + served_ids(second, first.state_dict(), 5))
    laps = [json.loads(state["place"])["progress"][0][0][0] for state in SAVED["mix"]["states"]]
    assert laps == [0, 1]
    # Two laps went shard by shard, and only the later ones have each shard's first rows.
    later = [counts[i] - 2 * (i % 10 >= 2) for i in range(2, 80)]
    assert later == sorted(later, reverse=True)
    assert later[0] - 1 <= later[-1] > 0


def test_all_shards_of_an_endless_stream_are_read():
    endless = Dataset.from_list(ROWS).to_iterable_dataset(num_shards=32).repeat(None)
    assert {row["id"] for row in flat(islice(stream(endless), 60))} == set(range(80))


def test_a_shuffle_without_a_seed_is_other_data_in_each_process(dataset):
    assert Shards(dataset.shuffle(seed=1)).names == Shards(dataset.shuffle(seed=1)).names
    assert Shards(dataset.shuffle()).names != Shards(dataset.shuffle()).names


def test_it_resumes_with_other_processes(dataset):
    loader = stream(dataset.map(doubled))
    unbroken, first = list(loader.replace()), list(islice(loader, 9))
    busy = loader.replace(num_workers=1, num_readers=2)
    busy.load_state_dict(loader.state_dict())
    assert first + list(busy) == unbroken


def test_one_that_is_split_by_node_is_presharded(dataset):
    options = {"num_replicas": 2, "tail": "uneven", "presharded": True}
    loaders = [stream(split_dataset_by_node(dataset, r, 2), rank=r, **options) for r in range(2)]
    assert in_order(flat(flat(loaders))) == in_order(ROWS)
    with pytest.raises(ValueError, match="split by node already"):
        loaders[0].replace(presharded=False)


def test_it_can_be_mixed_with_an_indexed_dataset(dataset):
    mix = Mix([dataset, Dataset.from_list([{"id": -1, "ids": [1]}])], [1, 1], by="samples")
    assert {row["id"] for row in flat(islice(stream(mix), 99))} == set(range(-1, 80))


def test_a_saved_dataset_is_read_without_the_stale_shards_and_caches_in_its_folder(tmp_path):
    Dataset.from_list(ROWS[:9]).save_to_disk(tmp_path, num_shards=4)
    Dataset.from_list(ROWS).save_to_disk(tmp_path, num_shards=3)
    Dataset.load_from_disk(tmp_path).map(doubled)
    assert list(tmp_path.glob("cache-*.arrow"))
    rows = [row | {"ids": row["ids"].tolist()} for row in flat(stream(Shards(tmp_path)))]
    assert in_order(rows) == in_order(ROWS)


def tokenized(rows, **options):
    source = Shards(Dataset.from_list(rows).to_iterable_dataset(), **options)
    return [sample["input_ids"].tolist() for sample in source]


@pytest.mark.parametrize(
    ("name", "options", "eos", "added"),
    [
        ("openai-community/gpt2", {}, None, [50256]),
        ("openai-community/gpt2", {"split_special_tokens": True}, None, [50256]),
        ("google-t5/t5-small", {}, None, []),  # it adds its end token itself
        ("sentence-transformers/all-MiniLM-L6-v2", {}, 102, []),  # its file truncates and pads
        (None, {}, None, []),  # one that is written in Python
    ],
)
def test_a_transformers_tokenizer_gives_its_own_ids_and_one_end_token(name, options, eos, added):
    tokenizer = AutoTokenizer.from_pretrained(name, **options) if name else ByT5Tokenizer()
    texts = ["word " * 300, "Ça <|endoftext|> va?"]
    found = tokenized([{"text": text} for text in texts], tokenize=tokenizer, eos=eos)
    assert found == [ids + added for ids in tokenizer(texts, verbose=False)["input_ids"]]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.tsv"])
def test_text_and_tables_are_read_as_datasets_reads_them(tmp_path, monkeypatch, name):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    mark = "\t" if name == "a.tsv" else ","
    lines = 'id,text,ok,x\r\n1,"a,\n""b""",True,1.5\n\n2,NA,False,\n3, 7,True,2'.replace(",", mark)
    (tmp_path / name).write_bytes(lines.encode())
    kind, options = ("text", {}) if name == "a.txt" else ("csv", {"sep": mark})
    options |= {"data_files": str(tmp_path / name), "cache_dir": str(tmp_path / "cache")}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # datasets leaves the file open
        expected = list(load_dataset(kind, split="train", **options))
        gc.collect()
    assert list(Shards(tmp_path / name)) == expected
