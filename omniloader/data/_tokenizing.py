"""Turning many texts into tokens at once, with nothing truncated and nothing padded."""

import copy
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from omniloader._checks import Array, whole_number

_MOST_TEXTS, _MOST_CHARACTERS = 1024, 2**20


class Tokenizing:
    """A tokenizer of transformers or of `tokenizers`, or a function, and the end token to add."""

    def __init__(self, tokenizer: Any, eos: int | bool | None = None) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not (callable(tokenizer) or hasattr(backend, "encode_batch_fast")):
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
        self._tokenizer, self._backend = tokenizer, None
        if hasattr(backend, "encode_batch_fast"):
            self._backend = copy.deepcopy(backend)
            self._backend.no_truncation()
            self._backend.no_padding()
            self._splits_special = backend.encode_special_tokens or getattr(
                tokenizer, "split_special_tokens", False
            )

    def text_of(self, value: Any) -> str:
        """Return a string as it is, and chat messages as the tokenizer's template writes them."""
        if isinstance(value, str):
            return value
        if isinstance(value, bytes):
            return value.decode("utf-8-sig")
        if not (isinstance(value, list) and value and all(map(_is_message, value))):
            raise ValueError(
                f"{reprlib.repr(value)} is neither text nor a list of messages with a role and "
                "content"
            )
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("these are chat messages, but the tokenizer has no chat template")
        return _Chat(self._tokenizer.apply_chat_template(value, tokenize=False))

    def each(self, pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[Array, Any]]:
        """Yield the pairs with each text, as `text_of` gave it, replaced by its tokens."""
        for some in _in_batches(pairs):
            texts, others = zip(*some, strict=True)
            is_chat = isinstance(texts[0], _Chat)  # the template has written the special tokens
            rows = self._encode(list(texts), not is_chat)
            if len(rows) != len(texts) or isinstance(rows, Mapping):
                raise ValueError(
                    f"tokenize must return a list of ids for each of its {len(texts)} texts, got "
                    f"{reprlib.repr(rows)}"
                )
            eos = None if is_chat else self._eos
            yield from zip((_ended(ids, eos) for ids in rows), others, strict=True)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        options = {"add_special_tokens": add_special_tokens}
        if self._backend is not None:
            if self._splits_special and not self._backend.encode_special_tokens:
                self._backend.encode_special_tokens = True  # copying and pickling lose it
            return [each.ids for each in self._backend.encode_batch_fast(texts, **options)]
        if hasattr(self._tokenizer, "eos_token_id"):  # a transformers tokenizer written in Python
            return self._tokenizer(texts, verbose=False, **options)["input_ids"]
        return self._tokenizer(texts)


class _Chat(str):
    """Text that a chat template wrote."""


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _in_batches(pairs: Iterable[tuple[str, Any]]) -> Iterator[list[tuple[str, Any]]]:
    """Batches start small, because a `Mix` may want only a few samples of each of many sources."""
    batch: list[tuple[str, Any]] = []
    most, characters = 16, 0
    for pair in pairs:
        is_full = len(batch) == most or characters > _MOST_CHARACTERS
        if batch and (is_full or isinstance(pair[0], _Chat) != isinstance(batch[0][0], _Chat)):
            yield batch
            batch, most, characters = [], min(2 * most, _MOST_TEXTS), 0
        batch.append(pair)
        characters += len(pair[0])
    if batch:
        yield batch


def _ended(ids: Sequence[int], eos: int | None) -> Array:
    if eos is not None and not (len(ids) and ids[-1] == eos):
        ids = [*ids, eos]
    return np.fromiter(ids, np.int64, len(ids))
