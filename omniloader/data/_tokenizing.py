"""Turning many texts into tokens at once, with nothing truncated and nothing padded."""

import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from omniloader._checks import Array, whole_number

_Pair: TypeAlias = tuple[str | None, Any]  # a text if there is one, and what goes with it

_MOST_TEXTS, _MOST_CHARACTERS = 1024, 2**20


class Tokenizing:
    """A tokenizer of transformers or of `tokenizers`, or a function, and the end token to add."""

    def __init__(self, tokenizer: Any, eos: int | bool | None = None) -> None:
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
        self._eos = None if eos is False else whole_number("eos", eos, 0)
        self._tokenizer, self._backend = tokenizer, None
        self._compiled = backend if type(backend).__name__ == "CompiledTokenizer" else None
        if hasattr(backend, "encode_batch_fast"):
            self._splits_special = backend.encode_special_tokens or getattr(
                tokenizer, "split_special_tokens", False
            )
            self._backend = _copy(backend.__class__, backend.to_str(), self._splits_special)

    def text_of(self, value: Any) -> str:
        """Return a string as it is, and chat messages as the tokenizer's template writes them."""
        if isinstance(value, str):
            return str(value)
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

    def each(self, pairs: Iterable[_Pair]) -> Iterator[tuple[Array | None, Any]]:
        """Yield the pairs with each text, as `text_of` gave it, replaced by its tokens."""
        for some in _in_batches(pairs):
            plain = self._tokens([text for text, _ in some if type(text) is str], False)
            chats = self._tokens([text for text, _ in some if type(text) is _Chat], True)
            for text, other in some:
                yield None if text is None else next(chats if type(text) is _Chat else plain), other

    def _tokens(self, texts: list[str], is_chat: bool) -> Iterator[Array]:
        """A chat's template has written its special tokens already."""
        rows = self._encode(texts, not is_chat)
        if len(rows) != len(texts) or isinstance(rows, Mapping):
            raise ValueError(
                f"tokenize must return a list of ids for each of its {len(texts)} texts, got "
                f"{reprlib.repr(rows)}"
            )
        for ids in rows:
            yield _ended(ids, None if is_chat else self._eos)

    def _encode(self, texts: list[str], add_special_tokens: bool) -> Sequence[Sequence[int]]:
        options = {"add_special_tokens": add_special_tokens}
        if self._compiled is not None:
            encoded = self._compiled.encode_batch(texts, padding=None, truncation=None, **options)
            return [each.ids for each in encoded]
        if self._backend is not None:
            if self._splits_special and not self._backend.encode_special_tokens:
                self._backend.encode_special_tokens = True  # pickling loses it
            return [each.ids for each in self._backend.encode_batch_fast(texts, **options)]
        if hasattr(self._tokenizer, "eos_token_id"):  # a transformers tokenizer written in Python
            return self._tokenizer(texts, verbose=False, **options)["input_ids"]
        return self._tokenizer(texts)


class _Chat(str):
    """Text that a chat template wrote."""


@lru_cache(maxsize=4)
def _copy(kind: Any, definition: str, splits_special: bool) -> Any:
    """Return a tokenizer that neither truncates nor pads. The sources of a `Mix` share it."""
    backend = kind.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = splits_special
    return backend


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value


def _in_batches(pairs: Iterable[_Pair]) -> Iterator[list[_Pair]]:
    """Batches start small, because a `Mix` may want only a few samples of each of many sources."""
    batch: list[_Pair] = []
    most, texts, characters = 16, 0, 0
    for pair in pairs:
        batch.append(pair)
        if pair[0] is not None:
            texts, characters = texts + 1, characters + len(pair[0])
        if texts in (0, most) or characters > _MOST_CHARACTERS:
            yield batch
            most = min(most + texts, _MOST_TEXTS)
            batch, texts, characters = [], 0, 0
    yield batch


def _ended(ids: Sequence[int], eos: int | None) -> Array:
    if eos is not None and not (len(ids) and ids[-1] == eos):
        ids = [*ids, eos]
    return np.fromiter(ids, np.int64, len(ids))
