import pickle
import shutil

import numpy as np
import pytest

from omniloader.data.token_file import TokenFile
from tests.file_server import served
from tests.helpers import ROOT

# megatron-core 0.16.1 wrote the fixture. Its second document has two sequences.
SEQUENCES = [[5, 6, 50256], [7, 8], [9, 65000, 50256], [], [1]]


def documents(dataset):
    found = [dataset[i]["input_ids"].tolist() for i in range(len(dataset))]
    assert dataset.lengths.tolist() == list(map(len, found))
    return found


@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
def test_megatrons_pair_gives_its_sequences(ending):
    assert documents(TokenFile(ROOT / f"tests/fixtures/megatron{ending}")) == SEQUENCES


def test_a_url_is_downloaded():
    with served(ROOT / "tests/fixtures") as url:
        assert documents(TokenFile(f"{url}/megatron.bin")) == SEQUENCES
        assert documents(TokenFile(f"{url}/megatron.bin?signature=a.bin")) == SEQUENCES


@pytest.mark.parametrize("save", [np.ndarray.tofile, lambda array, path: np.save(path, array)])
@pytest.mark.parametrize("rest", [[], [[4, 4]]])
def test_a_flat_file_is_cut_after_each_end_token(tmp_path, monkeypatch, save, rest):
    monkeypatch.setattr("omniloader.data.token_file._CHUNK", 4)
    expected = [[70_000, 9], [9], [1, 2, 3, 4, 5, 9], *rest]
    save(np.concatenate(expected).astype("uint32"), tmp_path / "a.npy")
    assert documents(TokenFile(tmp_path / "a.npy", dtype="uint32", eos=9)) == expected


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "uint16"), (20240801, "uint32")])
def test_the_header_of_llm_c_is_not_tokens(tmp_path, magic, dtype):
    header, path = np.zeros(256, "int32"), tmp_path / "a.bin"
    header[:3] = magic, 1, 5
    path.write_bytes(header.tobytes() + np.array([5, 6, 0, 7, 0], dtype).tobytes())
    assert documents(TokenFile(path, dtype=dtype, eos=0)) == [[5, 6, 0], [7, 0]]
    with pytest.raises(ValueError, match=f"5 tokens of {dtype}"):
        TokenFile(path, dtype="uint8", eos=0)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="cut short"):
        TokenFile(path, dtype=dtype, eos=0)


@pytest.mark.parametrize("vocabulary", [4, 256, 50_257, 262_144])
def test_tokens_of_another_width_are_refused(tmp_path, vocabulary):
    tokens, path = np.random.RandomState(0).randint(0, vocabulary, 1000), tmp_path / "a.bin"
    types = ["uint32", "int64"] + ["uint16"] * (vocabulary < 2**16)
    for stored in types:
        tokens.astype(stored).tofile(path)
        assert TokenFile(path, dtype=stored, eos=int(tokens[9])).lengths.sum() == 1000
        for other in {"uint16", "uint32"} - {stored}:
            if stored != "uint16" or vocabulary > 256:
                with pytest.raises(ValueError, match=r"its type is (wider|narrower)"):
                    TokenFile(path, dtype=other, eos=int(tokens[9]) % 2**16)


def test_tokens_that_the_index_does_not_list_are_an_error(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures", tmp_path, dirs_exist_ok=True)
    with (tmp_path / "megatron.bin").open("ab") as file:
        file.write(b"\7\0")
    with pytest.raises(ValueError, match="has 20 bytes, but its index lists 18"):
        TokenFile(tmp_path / "megatron")


def test_a_worker_is_not_sent_the_tokens(tmp_path):
    np.arange(50_000, dtype="uint16").tofile(tmp_path / "a.bin")
    dataset = TokenFile(tmp_path / "a.bin", dtype="uint16", eos=9)
    assert len(sent := pickle.dumps(dataset)) < 1000
    assert documents(pickle.loads(sent)) == documents(dataset)


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [("bin", 10, "has 10 bytes"), ("idx", 60, "is cut short"), ("idx", 5, "is not a Megatron")],
)
def test_a_truncated_file_is_named(tmp_path, name, size, message):
    shutil.copytree(ROOT / "tests/fixtures", tmp_path, dirs_exist_ok=True)
    path = tmp_path / f"megatron.{name}"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"megatron.{name} {message}"):
        TokenFile(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no index .*a.idx; for a flat file"),
        ({"dtype": "uint16"}, "both dtype and eos"),
        ({"dtype": "uint16", "eos": 3}, "a.bin never holds eos=3"),
        ({"dtype": "uint32", "eos": 2}, "a.bin has 6 bytes"),
        ({"dtype": "float16", "eos": 2}, "type of integer"),
    ],
)
def test_a_flat_file_needs_its_dtype_and_end_token(tmp_path, options, message):
    np.arange(3, dtype="uint16").tofile(tmp_path / "a.bin")
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        TokenFile(tmp_path / "a.bin", **options)
