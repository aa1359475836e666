"""Real files, written by their own libraries and read by the functions in `docs/streams.md`."""

import gzip
import io
import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import webdataset

from omniloader import Budget, DynamicCollator, Shards, StreamLoader
from tests.helpers import flat
from tests.streaming.common import from_docs, read, resumed, stream, tokens, with_states

ROWS = [list(read(shard)) for shard in enumerate([40, 0, 7, 23])]
read_json_lines, row_groups, read_row_group, read_tar, seconds, decode = map(
    from_docs, ["read_json_lines", "row_groups", "read_row_group", "read_tar", "seconds", "decode"]
)


def json_lines(folder, start="", end="\n"):
    paths = [folder / f"{i}.jsonl.gz" for i in range(len(ROWS))]
    for path, rows in zip(paths, ROWS, strict=True):
        path.write_bytes(gzip.compress((start + end.join(map(json.dumps, rows))).encode()))
    return Shards(paths, read_json_lines)


def json_lines_from_windows(folder):
    return json_lines(folder, "\ufeff", "\r\n\r\n")


def parquet(folder):
    paths = [folder / f"{i}.parquet" for i in range(len(ROWS))]
    for path, rows in zip(paths, ROWS, strict=True):
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=16)
    return Shards(row_groups(paths), read_row_group, seek=True)


@pytest.mark.parametrize("write", [json_lines, json_lines_from_windows, parquet])
def test_text_is_served_once_and_resumed(write, tmp_path):
    source = write(tmp_path)
    unbroken = list(with_states(stream(source, "split")))
    assert tokens(batch for batch, _ in unbroken) == tokens(ROWS)
    for i in range(0, len(unbroken) - 1, 9):
        assert (
            list(with_states(resumed(stream(source, "split"), unbroken[i][1]))) == unbroken[i + 1 :]
        )


@pytest.fixture
def recordings(tmp_path):
    """Tar files of FLAC audio, and each clip's samples by its transcript."""
    clips, random = {}, np.random.RandomState(0)
    paths = [tmp_path / f"{i}.tar" for i in range(3)]
    for path in paths:
        with webdataset.TarWriter(str(path)) as tar:
            for _ in range(12):
                name, file = f"clip{len(clips)}", io.BytesIO()
                clips[name] = random.randint(-999, 999, random.randint(800, 8000), np.int16)
                soundfile.write(file, clips[name], 8000, format="FLAC")
                tar.write({"__key__": name, "flac": file.getvalue(), "txt": name})
    return paths, clips


@pytest.mark.parametrize("processes", [0, 2])
def test_audio_is_decoded_in_load_and_resumed(recordings, processes):
    paths, clips = recordings
    options = {"window": 10, "num_workers": processes, "num_readers": processes}
    loader = StreamLoader(
        Shards(paths, read_tar),
        Budget(2.5),
        seconds,
        load=decode,
        collate_fn=DynamicCollator(),
        multiprocessing_context="fork",
        **options,
    )
    batches = list(islice(loader, 4))
    batches += resumed(loader.replace(), loader.state_dict())
    assert sorted(flat(batch["text"] for batch in batches)) == sorted(clips)
    for batch in batches:
        assert batch["audio"].numel() <= 2.5 * 8000
        for name, audio, mask in zip(
            batch["text"], batch["audio"], batch["audio_mask"], strict=True
        ):
            assert (audio[mask.bool()] * 2**15).tolist() == clips[name].tolist()


def test_a_file_that_was_cut_short_is_named(recordings, tmp_path):
    for loader in [
        stream(json_lines(tmp_path)),
        StreamLoader(Shards(recordings[0], read_tar), Budget(2.5), seconds),
    ]:
        path = loader.arguments["source"].shards[0]
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 100])
        with pytest.raises(
            RuntimeError, match=rf"read failed at position \d+ of shard .*{path.name}"
        ):
            list(loader)
