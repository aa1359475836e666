"""Turning many samples into tokens at once, with nothing truncated and nothing padded."""

import json
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array, whole_number
from omniloader._samples import Key, look_up
from omniloader.data._chats import OPTIONS, Chat, Template, advice

# A sample's position, its text, and its columns to keep. Without a text, it is left out.
_Row: TypeAlias = tuple[int, Any, Any]

_MOST_TEXTS, _MOST_CHARACTERS = 1024, 2**20


class Tokenizing:
    """Finds the samples' texts, and tokenizes them. The arguments are those of `Shards`."""

    def __init__(
        self,
        tokenizer: Any,
        text: Key | None,
        columns: Sequence[str],
        eos: int | bool | None,
        assistant_only: bool,
        from_arrow: bool,
    ) -> None:
        self._encoder = _Encoder(tokenizer, eos)
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if assistant_only and not (has_template and self._encoder.has_offsets):
            raise ValueError("assistant_only needs a tokenizer with a chat template and offsets")
        self._text, self._columns, self._assistant_only = text, columns, assistant_only
        self._template = Template(tokenizer, assistant_only, from_arrow)

    def needed(self, names: list[str]) -> list[str]:
        """Return the columns to read of a file that has `names`."""
        key = self._key(names) if self._text is None else self._text
        if not isinstance(key, str) or key not in names:
            return names  # for a function, or for the error's advice
        return list(dict.fromkeys([key, *self._columns, *(k for k in OPTIONS if k in names)]))

    def batches(self, samples: Iterable[Any], start: int) -> Iterator[list[Any]]:
        """Yield lists of tokenized samples. An error comes after all samples before its own."""
        begun = (
            (rows, self._begin(rows), error) for rows, error in self._in_batches(samples, start)
        )
        if self._encoder.is_fast:  # it works on the next batch while this one is used
            begun = (this for this, _ in pairwise(chain(begun, [None])) if this)
        for rows, result, error in begun:
            try:
                done = result()
            except Exception:
                yield from map(self._tokenized_alone, rows)
                raise
            yield done
            if error is not None:
                raise error

    def _begin(self, rows: list[_Row]) -> Callable[[], list[Any]]:
        """Return a function that gives the rows' samples. Only Rust is sure to be thread-safe."""
        if not self._encoder.is_fast:
            return partial(self._tokenized, rows)
        thread = ThreadPoolExecutor(1)
        future = thread.submit(self._tokenized, rows)
        thread.shutdown(wait=False)
        return future.result

    def _in_batches(
        self, samples: Iterable[Any], start: int
    ) -> Iterator[tuple[list[_Row], Exception | None]]:
        """Batches start small, because a `Mix` may want only a few samples of each source."""
        rows: list[_Row] = []
        most, texts, characters = 16, 0, 0
        try:
            for at, sample in enumerate(samples, start):
                rows.append(row := (at, None, None) if sample is None else self._row(at, sample))
                if row[1] is not None:
                    texts, characters = texts + 1, characters + len(row[1])
                if texts == most or characters > _MOST_CHARACTERS or len(rows) > 64 * most:
                    yield rows, None
                    most = min(most + texts, _MOST_TEXTS)
                    rows, texts, characters = [], 0, 0
        except Exception as error:
            yield rows, error
        else:
            yield rows, None

    def _row(self, at: int, sample: Any) -> _Row:
        try:
            kept = {key: look_up(key, sample) for key in self._columns} if self._columns else {}
            return at, self._text_of(sample), kept
        except Exception as error:
            raise _at(at, error) from error

    def _key(self, names: Any) -> str:
        is_chat = "messages" in names and (self._assistant_only or "text" not in names)
        return "messages" if is_chat else "text"

    def _text_of(self, sample: Any) -> str | None:
        if self._text is not None or isinstance(sample, str):
            value = look_up(self._text, sample)
        elif hasattr(sample, "keys") and (key := self._key(sample)) in sample:
            value = sample[key]
            value = json.loads(value) if key == "messages" and isinstance(value, str) else value
        else:
            has = list(sample) if isinstance(sample, Mapping) else reprlib.repr(sample)
            raise ValueError(f"there is no key 'text' or 'messages' in {has}{advice(sample)}")
        if isinstance(value, (str, bytes)):
            if self._assistant_only:
                raise ValueError(f"assistant_only needs chat messages, not text{advice(sample)}")
            return value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
        is_null = value is None or (isinstance(value, list) and not value)
        return None if is_null else self._template.write(value, sample)

    def _tokenized(self, rows: list[_Row]) -> list[Any]:
        encoder = self._encoder
        for kind in (str, Chat):
            texts: list[Any] = [text for _, text, _ in rows if type(text) is kind]
            if not texts:
                continue
            samples = [kept for _, text, kept in rows if type(text) is kind]
            if self._assistant_only:
                found = encoder.encodings(texts, add_special_tokens=False, with_offsets=True)
                for chat, sample, encoding in zip(texts, samples, found, strict=True):
                    sample["input_ids"] = np.array(encoding.ids, np.int64)
                    sample["assistant_masks"] = _mask(encoding.offsets, chat.answers)
            else:  # a chat's template has written its special tokens already
                found = encoder.ids(texts, False) if kind is Chat else encoder.documents(texts)
                for sample, ids in zip(samples, found, strict=True):
                    sample["input_ids"] = np.fromiter(ids, np.int64, len(ids))
        return [None if text is None else kept for _, text, kept in rows]

    def _tokenized_alone(self, row: _Row) -> list[Any]:
        try:
            (row[1] or "").encode()  # a tokenizer calls a lone surrogate a wrong type
            return self._tokenized([row])
        except Exception as error:
            raise _at(row[0], error) from error


class _Encoder:
    """A tokenizer of transformers or of `tokenizers`, or a function, and the end token to add."""

    def __init__(self, tokenizer: Any, eos: int | bool | None) -> None:
        backend: Any = getattr(
            tokenizer, "backend_tokenizer", getattr(tokenizer, "_tokenizer", tokenizer)
        )
        self._splits_special = getattr(tokenizer, "split_special_tokens", False)
        if hasattr(backend, "compile") and hasattr(backend, "to_str"):
            backend = backend.compile()  # since tokenizers 1.0, only a compiled one encodes
        elif hasattr(backend, "encode_batch_fast"):
            self._splits_special |= backend.encode_special_tokens
            backend = _plain_copy(backend)
        self.has_offsets = hasattr(backend, "encode_batch_fast")
        self.is_fast = self.has_offsets or type(backend).__name__ == "CompiledTokenizer"
        if not (self.is_fast or callable(tokenizer)):
            raise TypeError(
                "tokenize must be a tokenizer, or a function from a list of texts to their lists "
                f"of ids, got {reprlib.repr(tokenizer)}"
            )
        if eos is None and (eos := getattr(tokenizer, "eos_token_id", None)) is None:
            raise ValueError(
                "the tokenizer does not name an end token; pass its id as eos=, or eos=False to "
                "add none"
            )
        self._eos = None if eos is False else whole_number("eos", eos, 0)
        self._tokenizer = backend if self.is_fast else tokenizer
        self._is_function = not (self.is_fast or hasattr(tokenizer, "eos_token_id"))

    def documents(self, texts: list[str]) -> Iterator[Sequence[Any]]:
        """Yield each text's ids with one start token and one end token, even if it has its own."""
        added, eos = self._added, self._eos
        for ids in self.ids(texts, True):
            if added and len(ids) > 1:
                ids = ids[1:] if ids[0] == ids[1] == added[0] else ids
                ids = ids[:-1] if ids[-2:] == [added[-1]] * 2 else ids
            yield ids if eos is None or (len(ids) and ids[-1] == eos) else [*ids, eos]

    def ids(self, texts: list[str], add_special_tokens: bool) -> Iterable[Sequence[int]]:
        if self.is_fast:
            return (each.ids for each in self.encodings(texts, add_special_tokens))
        if not self._is_function:  # a transformers tokenizer written in Python
            options = {"add_special_tokens": add_special_tokens, "verbose": False}
            return self._tokenizer(texts, **options)["input_ids"]
        rows = self._tokenizer(texts)
        if len(rows) != len(texts) or isinstance(rows, Mapping):
            raise ValueError(
                f"tokenize must return a list of ids for each of its {len(texts)} texts, got "
                f"{reprlib.repr(rows)}"
            )
        return rows

    def encodings(
        self, texts: list[str], add_special_tokens: bool, with_offsets: bool = False
    ) -> Any:
        backend, options = self._tokenizer, {"add_special_tokens": add_special_tokens}
        if not self.has_offsets:  # a compiled one
            return backend.encode_batch(texts, padding=None, truncation=None, **options)
        if self._splits_special and not backend.encode_special_tokens:
            backend.encode_special_tokens = True  # copying and pickling lose it
        encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
        return encode(texts, **options)

    @cached_property
    def _added(self) -> Sequence[int]:
        """The tokens that the tokenizer puts around a text."""
        return [] if self._is_function else next(iter(self.ids([""], True)))


def _plain_copy(backend: Any) -> Any:
    """Return a tokenizer that neither truncates nor pads. It shares the other's vocabulary."""
    copy = type(backend)(backend.model)
    for name in ("normalizer", "pre_tokenizer", "post_processor"):
        if (step := getattr(backend, name)) is not None:
            setattr(copy, name, step)
    copy.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return copy


def _mask(offsets: Sequence[tuple[int, int]], answers: list[tuple[int, int]]) -> Array:
    """Return 1 for each token that has a character of an answer."""
    starts, ends = np.reshape(offsets, (-1, 2)).T
    mask = np.zeros(len(offsets), np.int8)
    for start, end in answers:
        mask[(ends > start) & (starts < end)] = 1
    return mask


def _at(position: int, error: Exception) -> ValueError:
    kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
    return ValueError(f"sample {position}: {kind}{error}")
