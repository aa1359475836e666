import pickle

import pytest
import tokenizers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from omniloader import Budget, Loader, Shards
from tests.helpers import python

ROWS = [{"text": "a " * 300, "id": 0}, {"text": "b end", "id": 1}, {"text": "", "id": 2}]


def codes(texts):
    return [list(text.encode()) for text in texts]


def first_only(texts):
    return codes(texts[:1])


def tokenized(rows, start=0, **options):
    source = pickle.loads(pickle.dumps(Shards([rows], iter, **options)))
    return [each | {"input_ids": each["input_ids"].tolist()} for each in source.samples(0, start)]


def words():
    tokenizer = Tokenizer(models.WordLevel({"end": 0, "a": 1, "b": 2, "start": 3}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def test_a_text_that_has_its_start_or_end_token_gets_no_second():
    tokenizer = words()
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
        frame = processors.TemplateProcessing([{"ids": [3]}, {"seq": "A"}, {"ids": [0]}])
    else:
        frame = processors.BertProcessing(("end", 0), ("start", 3))
    tokenizer.post_processor = frame
    found = tokenized(["a a", "start a a", "start a a end"], tokenize=tokenizer, eos=0)
    assert found == [{"input_ids": [3, 1, 1, 0]}] * 3


@pytest.mark.parametrize(
    ("bad", "cause"),
    [({"text": "a \ud83d"}, "surrogates not allowed"), ({"text": "c"}, "UNK"), ({}, "no key")],
)
def test_an_error_comes_at_its_own_sample(bad, cause):
    rows = [{"text": "a b"}] * 3000 + [bad] + [{"text": "a"}] * 50
    source, found = Shards([rows], iter, tokenize=words(), eos=0), []
    with pytest.raises(RuntimeError, match=f"sample 3000: .*{cause}"):
        found.extend(source)
    assert len(found) == 3000
    with pytest.raises(RuntimeError, match=f"position 3000 .*{cause}"):
        list(Loader(source, Budget(99), pad_id=0))


def test_a_null_text_is_left_out_and_keeps_its_place():
    source = Shards([[{"text": None}, *ROWS]], iter, tokenize=codes, eos=0, columns=[])
    assert [each is None for each in source] == [True, False, False, False]
    with pytest.warns(UserWarning, match="position 0"):
        assert sum(len(batch["input_ids"]) for batch in Loader(source, Budget(999), pad_id=0)) == 3


def test_a_tokenizer_that_truncates_and_pads_does_neither_and_is_left_as_it_was():
    tokenizer = words()
    if is_old := hasattr(tokenizer, "enable_truncation"):  # before tokenizers 1.0
        tokenizer.enable_truncation(128)
        tokenizer.enable_padding(length=128, pad_id=7)
    else:
        tokenizer.truncation = tokenizers.Truncation(128)
        tokenizer.padding = tokenizers.Padding(length=128, pad_id=7)
    expected = [[1] * 300 + [0], [2, 0], [0]]
    assert tokenized(ROWS, tokenize=tokenizer, eos=0) == [{"input_ids": ids} for ids in expected]
    tokenizer = tokenizer if is_old else tokenizer.compile()
    assert len(tokenizer.encode("a").ids) == len(tokenizer.encode(ROWS[0]["text"]).ids) == 128


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ("a", {}, {}),
        ({"txt": b"a"}, {"text": "txt"}, {}),
        ({"x": "A"}, {"text": "x", "eos": 97}, {"input_ids": [65, 97]}),
        (("a", 5), {"text": 0}, {}),
        ({"text": "a", "id": 5, "url": "u"}, {"columns": ["id"]}, {"id": 5}),
    ],
)
def test_the_text_is_found_and_only_chosen_columns_stay(row, options, expected):
    options = {"tokenize": codes, "eos": False} | options
    assert tokenized([row], **options) == [{"input_ids": [97]} | expected]


def test_many_texts_are_tokenized_at_once_and_none_that_is_passed_over():
    calls, texts = [], list(map(str, range(5000)))
    source = Shards([texts], iter, tokenize=lambda some: calls.append(some) or codes(some), eos=0)
    texts[1002] = None  # an unreadable sample keeps its place
    found = [
        each and bytes(each["input_ids"][:-1].tolist()).decode()
        for each in source.samples(0, 1000, lambda at: at % 2 == 0)
    ]
    assert (found[::2], found[1::2]) == (texts[1000::2], [None] * 2000)
    assert [text for call in calls for text in call] == list(filter(None, texts[1000::2]))
    assert len(calls) < 12


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"tokenize": codes}, "pass its id as eos="),
        (ROWS, {"tokenize": codes, "eos": True}, "eos must be an integer"),
        (ROWS, {"tokenize": "gpt2"}, "must be a tokenizer"),
        (ROWS, {"text": "text"}, "no effect without tokenize"),
        (ROWS, {"columns": "id"}, "a list of keys"),
        (ROWS, {"tokenize": set, "eos": 0, "text": "id"}, "sample 0: 0 is neither text nor"),
        (["a", "a"], {"tokenize": first_only, "eos": 0}, "a list of ids for each of its 2 texts"),
        (ROWS, {"assistant_only": True}, "no effect without tokenize"),
        (ROWS, {"tokenize": codes, "eos": 0, "assistant_only": True}, "with a chat template"),
        ([{"text": [{"role": "user"}]}], {"tokenize": codes, "eos": 0}, "no chat template"),
    ],
)
def test_mistakes_are_named(rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tokenized(rows, **options)


def test_forked_readers_do_not_wait_for_the_tokenizers_threads(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    program = """
import signal
from omniloader import Budget, Loader, Shards
from tests.streaming.test_tokenizing import words
signal.alarm(100)
source = Shards([["a b"] * 99] * 2, iter, tokenize=words(), eos=0)
list(source)  # which starts those threads here
loader = Loader(source, Budget(99), pad_id=0, num_readers=2, multiprocessing_context="fork")
print(sum(len(batch["input_ids"]) for batch in loader))
"""
    assert python("-c", program).stdout.split() == ["198"]
