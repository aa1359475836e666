"""A shard that is edited between a save and a resume."""

import json
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

from omniloader import Buckets, Loader, Shards
from tests.helpers import flat
from tests.streaming.common import read, resumed, shards, state_after, stream, tokens

EDITS = {
    "cut": lambda rows: rows[:150],
    "emptied": lambda _: [],
    "put first": lambda rows: [{"id": 999, "ids": [999] * 4}] * 10 + rows,
    "reordered": lambda rows: rows[::-1],
}


def rows_of(shard):
    """All have one length, and all lines of their file one size."""
    return [{"id": i, "ids": [i] * 4} for i in range(100 + 200 * shard, 300 + 200 * shard)]


def write(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.fixture
def files(tmp_path):
    files = [tmp_path / f"{shard}.jsonl" for shard in range(2)]
    for shard, file in enumerate(files):
        write(file, rows_of(shard))
    return files


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    ("window", "steps"),
    [(20, 7), (20, 8), (1000, 7)],
    ids=["within a window", "at its edge", "all of it held"],
)
def test_an_edited_file_is_an_error_that_names_it(files, edit, window, steps):
    def make():
        return stream(Shards(files), Buckets(5), window=window)

    state = state_after(make(), steps)
    write(files[1], edit(rows_of(1)))
    with pytest.raises(ValueError, match=r"1\.jsonl.*data_changed=True"):
        next(iter(resumed(make(), state)))


def test_so_is_a_presharded_file_that_was_cut_beyond_where_it_was_read(files):
    state = state_after(stream(Shards(files), presharded=True), 3)
    write(files[1], rows_of(1)[:150])
    with pytest.raises(ValueError, match=r"1\.jsonl does not give the samples"):
        next(iter(resumed(stream(Shards(files), presharded=True), state)))


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("edit", ["emptied", "put first", "reordered"])
def test_so_is_an_open_shard_that_is_no_file(edit, lanes):
    def edited(shard):
        return EDITS[edit](rows_of(shard)) if shard else rows_of(shard)

    state = state_after(stream(Shards(range(2), rows_of), Buckets(4)), 6)
    with pytest.raises(ValueError, match="shard 1 does not give the samples"):
        list(resumed(stream(Shards(range(2), edited), Buckets(4), grid_size=lanes), state))


def test_one_changed_length_among_the_unserved_samples_is_noticed():
    data = list(read((0, 40)))
    loader = stream(data, window=40)
    unserved = {*range(39)} - {sample["id"] for sample in flat(islice(loader, 2))}
    data[min(unserved)]["ids"].append(0)
    with pytest.raises(ValueError, match="does not give the samples"):
        list(resumed(loader, loader.state_dict()))


def test_a_sample_that_load_adds_to_is_not_taken_for_another():
    def make(data):
        return stream(data, load=lambda sample: sample.update(seen=True) or sample)

    loader = make(list(read((0, 40))))
    list(loader)
    head = list(islice(loader, 3))
    rest = list(resumed(make(list(read((0, 40)))), loader.state_dict()))
    assert tokens(head + rest) == tokens(loader)


@pytest.mark.filterwarnings("ignore:.*is None", "ignore:torch.distributed is")
@pytest.mark.parametrize("window", [20, 1000])
def test_an_edit_can_be_accepted_also_from_a_sharded_checkpoint(files, tmp_path, window):
    def make():
        return Loader(Shards(files), Buckets(5), "ids", window=window, collate_fn=list)

    first = make()
    served = [row["id"] for row in flat(islice(first, 7))]
    dcp.save({"loader": first}, checkpoint_id=tmp_path / "saved")
    write(files[1], rows_of(1)[:150])
    second = make()
    with pytest.raises(ValueError, match=r"load into `loader\.state_dict"):
        dcp.load({"loader": second}, checkpoint_id=tmp_path / "saved")
    saved = {"loader": second.state_dict()}
    dcp.load(saved, checkpoint_id=tmp_path / "saved")
    second.load_state_dict(saved["loader"], data_changed=True)
    rest = [row["id"] for row in flat(resumed(make(), second.state_dict()))]
    assert sorted(rest) == sorted({*range(100, 450)} - {*served})


@pytest.mark.filterwarnings("ignore:.*is None")
def test_an_accepted_edit_may_shorten_a_sample_that_was_begun():
    state = state_after(stream([{"ids": [1] * 80}, {"ids": [2] * 80}], "split"), 10)
    loader = stream([{"ids": [1]}, {"ids": [2] * 80}], "split")
    loader.load_state_dict(state, data_changed=True)
    assert set(tokens(loader)) == {2}


def test_accepting_changes_where_there_are_none_changes_no_batch():
    loader = stream(shards(40, 30), grid_size=2)
    loader.load_state_dict(state_after(loader.replace(), 3), data_changed=True)
    assert list(loader) == list(stream(shards(40, 30), grid_size=2))[3:]
