"""`map` with `to=`: the files, restarts and refusals."""

import errno
import json
import pickle
import random
import time
from collections import Counter, namedtuple
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist

from omniloader import Buckets, Budget, Loader, Mix, Packs, Shards
from tests.helpers import chunks, flat
from tests.loading.common import rows
from tests.ranks import _CONTEXT, _rank, on_ranks

KINDS = {"indexed": None, "many shards": 23, "one shard": 10_000}


def corpus(folder, kind, size, **options):
    """The samples of `rows`, as a list or as files."""
    if KINDS[kind] is None:
        return rows(size)
    if not (folder := Path(folder, "corpus")).exists():
        folder.mkdir()
        for at, some in enumerate(chunks(rows(size), KINDS[kind])):
            (folder / f"{at:03}.jsonl").write_text("\n".join(map(json.dumps, some)))
    return Shards(folder, **options)


def embed(batch):
    sums = batch["input_ids"].sum(dim=1)
    return {"id": batch["id"], "vector": torch.stack([sums.sqrt(), -sums], dim=1)}


def check_whole(folder, size):
    table = pq.read_table(folder)
    alone = [embed({k: torch.tensor([v]) for k, v in row.items()}) for row in rows(size)]
    assert table["id"].to_pylist() == list(range(size))
    assert table["vector"].to_pylist() == [each["vector"][0].tolist() for each in alone]
    assert table.schema.field("vector").type == pa.list_(pa.float32())
    assert not list(Path(folder).glob(".*"))
    return table


def finished(folder):
    return flat(pq.read_table(file)["id"].to_pylist() for file in Path(folder).glob("*.parquet"))


def loader_of(data, budget=60, window=10, **options):
    return Loader(data, Budget(budget), pad_id=0, window=window, **options)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_a_row_for_each_sample_in_order(tmp_path, kind, workers):
    data = corpus(tmp_path, kind, 120)
    assert loader_of(data, num_workers=workers).map(embed, to=tmp_path / "out") is None
    table = check_whole(tmp_path / "out", 120)
    if kind == "indexed":
        assert table.column_names == ["index", "id", "vector"]
        assert table["index"] == table["id"]
    else:
        places = [(data.names[i // KINDS[kind]], i % KINDS[kind]) for i in range(120)]
        assert [(row["shard"], row["position"]) for row in table.to_pylist()] == places


def logged_job(folder, kind, budget, log):
    def slowly(batch):
        if len(batch["id"]) > 5:
            raise MemoryError
        with open(log, "a") as file:
            file.write(" ".join(map(str, batch["id"].tolist())) + " ")
        time.sleep(0.002 * (1 + 2 * dist.get_rank()))
        return embed(batch)

    loader_of(corpus(folder, kind, 600), budget).map(slowly, to=folder / "out")


@pytest.mark.processes
@pytest.mark.parametrize("kind", KINDS)
def test_a_job_that_is_killed_again_and_again_ends_with_each_output_once(tmp_path, kind):
    corpus(tmp_path, kind, 600)
    chance, out, kills = random.Random(kind), tmp_path / "out", 0
    for attempt, size in enumerate([2, 1, 3, 2, 3]):
        (meeting := tmp_path / f"attempt {attempt}").mkdir()
        (log := meeting / "log").touch()
        before = set(finished(out))
        call = pickle.dumps((logged_job, (tmp_path, kind, chance.randint(20, 90), log)))
        ranks = [_CONTEXT.Process(target=_rank, args=(meeting, size, r, call)) for r in range(size)]
        for each in ranks:
            each.start()
        moment = 16 * size + chance.randint(20, 90)
        while len(log.read_text().split()) < moment and any(each.is_alive() for each in ranks):
            time.sleep(0.001)
        time.sleep(chance.random() / 200)
        for each in ranks:
            each.kill()
        for each in ranks:
            each.join()
        kills += ranks[0].exitcode == -9
        computed, after = set(map(int, log.read_text().split())), finished(out)
        assert len(after) == len(set(after)) >= len(before)
        assert len(computed - set(after)) <= 10 * size  # a part for each rank
        assert len(computed & before) <= 10 * size  # to verify
    assert kills >= 3
    on_ranks(2, logged_job, tmp_path, kind, 50, tmp_path / "log")
    check_whole(out, 600)


def failing_on_one_rank(folder):
    def fn(batch):
        assert dist.get_rank() == 0, "a bad sample"
        return embed(batch)

    with pytest.raises(RuntimeError, match="a bad sample"):
        loader_of(rows(40)).map(fn, to=folder)


@pytest.mark.processes
def test_no_rank_waits_for_one_that_failed(tmp_path):
    on_ranks(2, failing_on_one_rank, tmp_path)
    assert sorted(finished(tmp_path)) == [*range(10), *range(20, 30)]


@pytest.mark.parametrize("sizes", [[400], [40] * 12, [300, 3, 0, 50, 7], [9] * 50])
@pytest.mark.parametrize("ranks", [2, 5])
def test_ranks_without_a_group_share_the_work_and_open_few_shards(tmp_path, sizes, ranks):
    files, data, opened = [], iter(rows(sum(sizes))), Counter()
    for at, size in enumerate(sizes):
        files.append(tmp_path / f"{at}.jsonl")
        files[-1].write_text("".join(json.dumps(next(data)).ljust(150) + "\n" for _ in range(size)))

    def read(path):
        opened[path] += 1
        return map(json.loads, Path(path).read_text().splitlines())

    for rank in range(ranks):
        before = len(finished(tmp_path / "out"))
        loader = loader_of(Shards(files, read), num_replicas=ranks, rank=rank)
        loader.map(embed, to=tmp_path / "out", verify=False)
        assert abs(len(finished(tmp_path / "out")) - before - sum(sizes) / ranks) <= 20
    check_whole(tmp_path / "out", sum(sizes))
    assert opened.total() < len(sizes) + ranks
    opened.clear()
    loader_of(Shards(files, read)).map(embed, to=tmp_path / "out", verify=False)
    assert opened.total() == sizes.count(0)  # a finished shard is not opened again


def test_a_restart_tokenizes_only_what_is_missing_and_a_few_to_verify(tmp_path):
    for at in range(4):
        lines = (json.dumps({"text": str(50 * at + i)}) for i in range(50))
        (tmp_path / f"{at}.jsonl").write_text("\n".join(lines))
    seen = []

    def run():
        seen.clear()
        tokenize = lambda texts: [seen.append(int(t)) or [int(t)] for t in texts]  # noqa: E731
        shards = Shards(tmp_path / "*.jsonl", tokenize=tokenize, eos=False)
        loader_of(shards, window=20).map(lambda b: b["input_ids"][:, 0], to=tmp_path / "out")
        return sorted(seen)

    assert run() == list(range(200))
    (tmp_path / "out/part-0000001-0000001.parquet").unlink()
    assert run() == [*range(70, 90), *range(190, 200)]
    assert pq.read_table(tmp_path / "out")["output"].to_pylist() == list(range(200))


def test_together_groups_stay_whole(tmp_path):
    def whole_groups(batch):
        assert set(Counter((batch["id"] // 3).tolist()).values()) == {3}
        return embed(batch)

    for _ in range(2):  # the second run verifies a part of a group
        loader_of(rows(1200), 600, None, together=np.arange(1200) // 3).map(
            whole_groups, to=tmp_path
        )
    check_whole(tmp_path, 1200)
    assert len(list(tmp_path.iterdir())) == 3
    size, far = 100_002, tmp_path / "far"
    scattered = np.append(np.arange(size - 1), 0)
    loader = Loader(range(size), Budget(9), np.ones(size), together=scattered, collate_fn=list)
    with pytest.raises(ValueError, match="each group's samples are neighbours"):
        loader.map(list, to=far)


@pytest.mark.filterwarnings("ignore:.*(is None|skipping)")
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_sample_without_an_output_has_a_null_row(tmp_path, is_stream):
    data = [None] * 3 + [[9] * 9] * 3 + [[1, 2], None, [0], [4], [9] * 9]
    loader = Loader(
        Shards([0], lambda _: data) if is_stream else data,
        Budget(4, oversize="skip"),
        load=lambda ids: ids if ids[0] else None,
        pad_id=0,
        window=3,
    )
    for _ in range(2):
        loader.map(lambda batch: batch["input_ids"].sum(dim=1, keepdim=True), to=tmp_path)
    assert pq.read_table(tmp_path)["output"].to_pylist() == [
        *[None] * 6,
        [3],
        None,
        None,
        [4],
        None,
    ]


def test_parts_that_do_not_show_a_type_get_the_others(tmp_path):
    values = [{"names": [], "score": 1}] * 4 + [{"names": ["a"], "score": 0.5, "note": "b"}] * 2
    loader = Loader(range(6), Buckets(1), [1] * 6, window=2, collate_fn=list)
    loader.map(lambda batch: [values[i] for i in batch], to=tmp_path)
    expected = [{"index": i, "note": None} | row for i, row in enumerate(values)]
    assert pq.read_table(tmp_path).to_pylist() == expected
    assert len({pq.read_schema(file).remove_metadata() for file in tmp_path.iterdir()}) == 1


def test_the_forms_of_outputs(tmp_path):
    def of(name, fn, **options):
        loader = Loader([[1, 2], [3]], Packs(8), causal=False)
        for _ in range(2):
            loader.map(fn, to=tmp_path / name, **options)
        return pq.read_table(tmp_path / name).drop_columns("index").to_pydict()

    def states(batch):
        return batch["input_ids"][..., None].expand(-1, -1, 2).bfloat16()

    assert of("a", states, per_token=True) == {"output": [[[1, 1], [2, 2]], [[3, 3]]]}
    assert of("b", lambda _: (["x"] * 2, np.ones(2))) == {"output_0": ["x"] * 2, "output_1": [1, 1]}
    pair = namedtuple("pair", "raw deep")([b"\xff"] * 2, {"x": torch.full((2,), torch.inf)})
    assert of("c", lambda _: pair) == {"raw": pair.raw, "deep": [{"x": np.inf}] * 2}


@pytest.mark.parametrize("value", [object(), 1j, {}, [1, "a"], 2**70, {"index": 1}])
def test_what_parquet_cannot_hold_is_refused_on_the_first_batch(tmp_path, value):
    calls = []
    row = value if value == {"index": 1} else {"x": value}
    with pytest.raises(ValueError, match=r"Parquet cannot hold .* indices \["):
        loader_of(rows(30)).map(lambda b: calls.append(b) or [row] * len(b["id"]), to=tmp_path)
    assert (len(calls), list(tmp_path.iterdir())) == (1, [])


@pytest.mark.parametrize("kind", ["indexed", "one shard"])
def test_a_fault_names_the_samples_and_damages_no_part(tmp_path, monkeypatch, kind):
    loader, out = loader_of(corpus(tmp_path, kind, 40)), tmp_path / "out"
    place = "indices" if kind == "indexed" else "positions"
    with pytest.raises(RuntimeError, match=rf"at {place} \[.*25.*\].*: ZeroDivisionError"):
        loader.map(lambda b: [1 / (i - 25) for i in b["id"].tolist()] and embed(b), to=out)

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        with pytest.raises(OSError, match=rf"at {place} 20 to 29 .*No space left"):
            loader.map(embed, to=out)
    assert (len(list(out.iterdir())), sorted(finished(out))) == (2, list(range(20)))
    loader.map(embed, to=out)
    check_whole(out, 40)


@pytest.mark.parametrize("kind", ["indexed", "one shard"])
def test_a_folder_of_another_job_is_refused(tmp_path, kind):
    data, out = corpus(tmp_path, kind, 30), tmp_path / "out"
    loader_of(data).map(embed, to=out)
    files = {file: file.read_bytes() for file in out.iterdir()}
    (tmp_path / "other").mkdir()
    truncating = Loader(data, Budget(20, oversize="truncate"), pad_id=0, window=10)
    for loader, fn, message in [
        (loader_of(corpus(tmp_path / "other", kind, 31)), embed, "data was"),
        (loader_of(data, window=11), embed, "window"),
        (loader_of(data), lambda b: embed(b) | {"vector": embed(b)["vector"] * 1.01}, "model"),
        (loader_of(data), lambda b: embed(b) | {"id": b["id"] + (b["id"] == 25)}, "model"),
        (loader_of(data), lambda b: embed(b) | {"more": b["id"]}, "model"),
        *[(truncating, embed, "truncation")] * (kind != "indexed"),
    ]:
        with pytest.raises(ValueError, match=message):
            loader.map(fn, to=out)
    loader_of(data).map(lambda batch: torch.rand(len(batch["id"])), to=out, verify=False)
    assert {file: file.read_bytes() for file in out.iterdir()} == files
    with pytest.raises(ValueError, match="a folder of its own"):
        loader_of(data).map(embed, to=tmp_path)


def refusal_of_an_edit(folder):
    with pytest.raises((ValueError, RuntimeError), match=r"other data: .*000.jsonl has changed"):
        loader_of(corpus(folder, "many shards", 60)).map(embed, to=folder / "out", verify=False)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.processes)])
def test_an_edit_that_keeps_a_shards_size_is_refused_and_a_new_copy_is_not(tmp_path, ranks):
    loader, out = loader_of(corpus(tmp_path, "many shards", 60)), tmp_path / "out"
    loader.map(embed, to=out)
    shard = tmp_path / "corpus/000.jsonl"
    text = shard.read_text()
    shard.write_text(text.replace('"id": 12', '"id": 13'))
    for file in out.glob("part-0000002-*"):
        file.unlink()
    on_ranks(ranks, refusal_of_an_edit, tmp_path) if ranks > 1 else refusal_of_an_edit(tmp_path)
    assert len(finished(out)) == 46
    shard.write_text(text)
    loader.map(embed, to=out)
    check_whole(out, 60)


def test_a_remote_shard_is_known_by_its_stores_checksum(tmp_path, monkeypatch):
    store, url, tags = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/a.jsonl", ["one"]
    store.pipe(url, "\n".join(map(json.dumps, rows(9))).encode())
    info = type(store).info
    monkeypatch.setattr(type(store), "info", lambda *a, **k: info(*a, **k) | {"ETag": tags[-1]})
    for _ in range(2):
        loader_of(Shards(url)).map(embed, to=tmp_path)
    tags.append("two")
    with pytest.raises(ValueError, match=r"a\.jsonl has changed"):
        loader_of(Shards(url)).map(embed, to=tmp_path)


def test_a_mix_that_ends_goes_on_after_a_restart(tmp_path):
    def run(weights, budget):
        mix = Mix([rows(30)[:9], rows(30)[9:]], weights, total_tokens=400)
        loader_of(mix, budget).map(embed, to=tmp_path)
        return pq.read_table(tmp_path)

    whole = run([1, 2], 60)
    (tmp_path / "part-0000000-0000001.parquet").unlink()
    assert run([1, 2], 40) == whole
    with pytest.raises(ValueError, match="another job"):
        run([1, 3], 60)


def test_rounding_that_follows_the_batch_is_not_another_model(tmp_path):
    def rounded(batch):
        generator = torch.Generator().manual_seed(batch["input_ids"].numel())
        return 1 + torch.randn(len(batch["id"]), 8, generator=generator) / 100

    for budget in (60, 100):
        loader_of(rows(30), budget).map(rounded, to=tmp_path)


def test_a_read_that_ignores_its_start_is_noticed(tmp_path):
    loader = loader_of(Shards([0], lambda _, start: rows(30), seek=True))
    loader.map(embed, to=tmp_path)
    with pytest.raises(ValueError, match="or from other data"):
        loader.map(embed, to=tmp_path)


def test_the_format_by_which_a_later_release_must_know_a_folder(tmp_path):
    loader_of(rows(12)).map(embed, to=tmp_path / "a")
    loader_of(Shards([12], rows)).map(embed, to=tmp_path / "b")
    files = sorted(tmp_path.glob("*/*"))
    names = ["part-0000000-0000000.parquet", "part-0000000-0000001-last.parquet"]
    assert [file.name for file in files] == names * 2
    assert [json.loads(pq.read_schema(file).metadata[b"omniloader"]) for file in files[::2]] == [
        {
            "format": 1,
            "data": "12 samples with checksum c42c2bce",
            "window": 10,
            "together": "00dd6543",
            "truncation": 0,
        },
        {
            "format": 1,
            "data": "1 shards whose names and sizes have checksum e31ef46f",
            "window": 10,
            "truncation": 0,
        },
    ]


def test_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/vectors"
    for _ in range(2):
        loader_of(rows(30)).map(embed, to=url)
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    check_whole(tmp_path / "copy", 30)
