"""Hugging Face streams as sources."""

from functools import partial
from itertools import islice

import pytest
from datasets import Dataset, interleave_datasets, load_dataset
from datasets.distributed import split_dataset_by_node

from omniloader import Mix, Shards
from tests.helpers import flat
from tests.streaming.common import read, resumed, stream, tokens, with_states

ROWS = list(read((0, 110)))
KEPT = [{"ids": row["ids"][::2]} for row in ROWS if row["kind"]]


def halved(row):
    return {"ids": row["ids"][::2]}


@pytest.fixture(params=["files", "memory"])
def dataset(request, tmp_path, monkeypatch):
    # Else even loading local files sends a request, to count the download.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    if request.param == "files":
        files = [str(tmp_path / f"{i}.parquet") for i in range(5)]
        for i, file in enumerate(files):
            Dataset.from_list(ROWS).shard(5, i).to_parquet(file)
        rows = load_dataset(
            "parquet", data_files=files, split="train", streaming=True, cache_dir=str(tmp_path)
        )
    else:
        rows = Dataset.from_list(ROWS).to_iterable_dataset(num_shards=5)
    return rows.map(halved).filter(lambda row: row["kind"] > 0)


def test_it_is_served_once_with_any_processes_and_resumed(dataset):
    unbroken = list(with_states(stream(dataset, "split")))
    assert tokens(batch for batch, _ in unbroken) == tokens([KEPT])
    busy = resumed(stream(dataset, "split", num_workers=3, num_readers=2), unbroken[9][1])
    assert list(with_states(busy)) == unbroken[10:]


@pytest.mark.parametrize("ranks", [2, 7])
def test_its_shards_are_dealt_to_the_ranks(dataset, ranks):
    loaders = [stream(dataset, num_replicas=ranks, rank=r, tail="uneven") for r in range(ranks)]
    assert tokens(flat(loaders)) == tokens([KEPT])


def test_one_that_is_split_by_node_is_presharded(dataset):
    options = {"num_replicas": 2, "tail": "uneven", "presharded": True}
    loaders = [stream(split_dataset_by_node(dataset, r, 2), rank=r, **options) for r in range(2)]
    assert tokens(flat(loaders)) == tokens([KEPT])
    with pytest.raises(ValueError, match="split by node already"):
        loaders[0].replace(presharded=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.take(30), "take will choose other samples"),
        (lambda rows: rows.skip(30).map(halved), "skip will choose other samples"),
        (lambda rows: interleave_datasets([rows, rows.skip(9)]), "interleave_datasets and skip"),
        (lambda rows: interleave_datasets([rows, rows], [0.5, 0.5], 0), "interleave_datasets"),
        (lambda rows: rows.shuffle(seed=0), "leave shuffle out"),
    ],
)
def test_steps_that_span_shards_are_warned_of(dataset, change, message):
    changed = change(dataset)
    with pytest.warns(UserWarning, match=message):
        stream(changed)
    assert tokens(stream(Shards([changed], iter))) == tokens([changed])


def test_more_of_its_shards_can_be_open_at_once(dataset):
    n = dataset.num_shards
    source = Shards(range(n), partial(dataset.shard, n), interleave=16)
    assert tokens(stream(source, num_readers=5)) == tokens([KEPT])


def test_it_can_be_mixed(dataset):
    loader = stream(Mix([dataset, [{"ids": [-1]}]], [1, 1]), "packs")
    assert set(tokens(islice(loader, 150))) == {-1, *tokens([KEPT])}


def test_an_indexed_dataset_is_one_shard():
    assert tokens(stream(Dataset.from_list(ROWS))) == tokens([ROWS])
