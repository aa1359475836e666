"""Turning many samples into tokens at once, with nothing truncated and nothing padded."""

import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array, whole_number
from omniloader._samples import Key, look_up
from omniloader.data._chats import OPTIONS, Chat, Template, advice

# A sample's position, its text, and its columns to keep. Without a text, it is left out.
_Row: TypeAlias = tuple[int, Any, Any]

_MOST_TEXTS, _MOST_CHARACTERS = 1024, 2**20


class Tokenizing:
    """A tokenizer of transformers or of `tokenizers`, or a function, with `Shards`' arguments."""

    def __init__(
        self,
        tokenizer: Any,
        text: Key | None,
        columns: Sequence[str],
        eos: int | bool | None,
        assistant_only: bool,
        from_arrow: bool,
    ) -> None:
        backend = getattr(
            tokenizer, "backend_tokenizer", getattr(tokenizer, "_tokenizer", tokenizer)
        )
        if hasattr(backend, "compile") and hasattr(backend, "to_str"):
            backend = backend.compile()  # since tokenizers 1.0, only a compiled one encodes
        if not (callable(tokenizer) or hasattr(backend, "encode_batch")):
            raise TypeError(
                "tokenize must be a tokenizer, or a function from a list of texts to their lists "
                f"of ids, got {reprlib.repr(tokenizer)}"
            )
        if eos is None and (eos := getattr(tokenizer, "eos_token_id", None)) is None:
            raise ValueError(
                "the tokenizer does not name an end token; pass its id as eos=, or eos=False to "
                "add none"
            )
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if assistant_only and not (has_template and hasattr(backend, "encode_batch")):
            raise ValueError("assistant_only needs a fast tokenizer with a chat template")
        self._eos = None if eos is False else whole_number("eos", eos, 0)
        self._text, self._columns, self._assistant_only = text, columns, assistant_only
        self._template = Template(tokenizer, assistant_only, from_arrow)
        self._tokenizer, self._backend = tokenizer, None
        self._compiled = backend if type(backend).__name__ == "CompiledTokenizer" else None
        if hasattr(backend, "encode_batch_fast"):
            self._splits_special = backend.encode_special_tokens or getattr(
                tokenizer, "split_special_tokens", False
            )
            self._backend = _copy(backend.__class__, backend.to_str(), self._splits_special)

    def needed(self, names: list[str]) -> list[str]:
        """Return the columns to read of a file that has `names`."""
        key = self._key(names) if self._text is None else self._text
        if not isinstance(key, str) or key not in names:
            return names  # for a function, or for the error's advice
        return list(dict.fromkeys([key, *self._columns, *(k for k in OPTIONS if k in names)]))

    def batches(self, samples: Iterable[Any], start: int) -> Iterator[list[Any]]:
        """Yield lists of tokenized samples. An error comes after all samples before its own."""
        for rows in self._rows(samples, start):
            try:
                done = self._tokenized(rows)
            except Exception:
                for row in rows:
                    yield self._tokenized_alone(row)
                raise
            yield done

    def _key(self, names: Any) -> str:
        is_chat = "messages" in names and (self._assistant_only or "text" not in names)
        return "messages" if is_chat else "text"

    def _rows(self, samples: Iterable[Any], start: int) -> Iterator[list[_Row]]:
        """Batches start small, because a `Mix` may want only a few samples of each source."""
        rows: list[_Row] = []
        most, texts, characters = 16, 0, 0
        try:
            for at, sample in enumerate(samples, start):
                rows.append(row := (at, None, None) if sample is None else self._row(at, sample))
                if row[1] is not None:
                    texts, characters = texts + 1, characters + len(row[1])
                if texts in (0, most) or characters > _MOST_CHARACTERS:
                    yield rows
                    most = min(most + texts, _MOST_TEXTS)
                    rows, texts, characters = [], 0, 0
        except Exception:
            yield rows
            raise
        yield rows

    def _row(self, at: int, sample: Any) -> _Row:
        try:
            kept = {key: look_up(key, sample) for key in self._columns} if self._columns else {}
            return at, self._text_of(sample), kept
        except Exception as error:
            raise ValueError(f"sample {at}: {_said(error)}") from error

    def _text_of(self, sample: Any) -> str | None:
        if self._text is not None or isinstance(sample, str):
            value = look_up(self._text, sample)
        elif (key := self._key(sample if hasattr(sample, "keys") else ())) in sample:
            value = sample[key]
            value = json.loads(value) if key == "messages" and isinstance(value, str) else value
        else:
            has = list(sample) if isinstance(sample, Mapping) else reprlib.repr(sample)
            raise ValueError(f"there is no key 'text' or 'messages' in {has}{advice(sample)}")
        if isinstance(value, str | bytes):
            if self._assistant_only:
                raise ValueError(f"assistant_only needs chat messages, not text{advice(sample)}")
            return value.decode("utf-8-sig") if isinstance(value, bytes) else str(value)
        is_null = value is None or (isinstance(value, list) and not value)
        return None if is_null else self._template.write(value, sample)

    def _tokenized_alone(self, row: _Row) -> list[Any]:
        try:
            (row[1] or "").encode()  # a tokenizer calls a lone surrogate a wrong type
            return self._tokenized([row])
        except Exception as error:
            raise ValueError(f"sample {row[0]}: {_said(error)}") from error

    def _tokenized(self, rows: list[_Row]) -> list[Any]:
        for kind in (str, Chat):
            if not (some := [row for row in rows if type(row[1]) is kind]):
                continue
            texts = [text for _, text, _ in some]
            if self._assistant_only:
                encodings = self._encodings(texts, False, with_offsets=True)
                for (_, chat, kept), encoding in zip(some, encodings, strict=True):
                    kept["input_ids"] = np.array(encoding.ids, np.int64)
                    kept["assistant_masks"] = _mask(encoding.offsets, chat.answers)
                continue
            # A chat's template has written its special tokens already.
            found = self._ids(texts, kind is str)
            for (_, _, kept), ids in zip(some, found, strict=True):
                ids = self._framed(ids) if kind is str else ids
                kept["input_ids"] = np.fromiter(ids, np.int64, len(ids))
        return [None if text is None else kept for _, text, kept in rows]

    @cached_property
    def _added(self) -> Sequence[int]:
        """The tokens that the tokenizer puts around a text. Of a function, none are known."""
        is_known = self._backend or self._compiled or hasattr(self._tokenizer, "eos_token_id")
        return self._ids([""], True)[0] if is_known else []

    def _framed(self, ids: Sequence[int]) -> Sequence[int]:
        """Return a text's ids with one start token and one end token, even if it had its own."""
        if self._added and len(ids) > 1:
            ids = ids[1:] if ids[0] == ids[1] == self._added[0] else ids
            ids = ids[:-1] if ids[-2:] == [self._added[-1]] * 2 else ids
        is_ended = self._eos is None or (len(ids) and ids[-1] == self._eos)
        return ids if is_ended else [*ids, self._eos]

    def _ids(self, texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        if self._backend is not None or self._compiled is not None:
            return [each.ids for each in self._encodings(texts, add_special_tokens)]
        if hasattr(self._tokenizer, "eos_token_id"):  # a transformers tokenizer written in Python
            options = {"add_special_tokens": add_special_tokens, "verbose": False}
            return self._tokenizer(texts, **options)["input_ids"]
        rows = self._tokenizer(texts)
        if len(rows) != len(texts) or isinstance(rows, Mapping):
            raise ValueError(
                f"tokenize must return a list of ids for each of its {len(texts)} texts, got "
                f"{reprlib.repr(rows)}"
            )
        return rows

    def _encodings(self, texts: list[str], add_special: bool, with_offsets: bool = False) -> Any:
        options, backend = {"add_special_tokens": add_special}, self._backend
        if backend is None:
            return self._compiled.encode_batch(texts, padding=None, truncation=None, **options)
        if self._splits_special and not backend.encode_special_tokens:
            backend.encode_special_tokens = True  # pickling loses it
        return (backend.encode_batch if with_offsets else backend.encode_batch_fast)(
            texts, **options
        )


@lru_cache(maxsize=4)
def _copy(kind: Any, definition: str, splits_special: bool) -> Any:
    """Return a tokenizer that neither truncates nor pads. The sources of a `Mix` share it."""
    backend = kind.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = splits_special
    return backend


def _mask(offsets: Sequence[tuple[int, int]], answers: list[tuple[int, int]]) -> Array:
    """Return 1 for each token that has a character of an answer."""
    starts, ends = np.reshape(offsets, (-1, 2)).T
    mask = np.zeros(len(offsets), np.int8)
    for start, end in answers:
        mask[(ends > start) & (starts < end)] = 1
    return mask


def _said(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
