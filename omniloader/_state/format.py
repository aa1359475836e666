"""The checks that all saved states share."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from zlib import crc32


@dataclass(frozen=True)
class Format:
    """One kind of saved state: a flat dict of plain values, of which `body` is a JSON object.

    The keys are the same at every point of a run and in every release, because
    `torch.distributed.checkpoint` loads only the keys that a fresh state has. So whatever varies
    goes into the body, and the checksum does too.

    Attributes:
        owner: What saves it, for errors.
        key: The key of the format's version.
        version: The version that is written. Every earlier one can be read.
        body: The key of the JSON string.
        types: The types that each other key may have. An integer is never negative.
    """

    owner: str
    key: str
    version: int
    body: str
    types: Mapping[str, tuple[type, ...]]

    def write(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return a state of `fields`, which hold the body as a dict."""
        state = {self.key: self.version, **fields}
        body = json.loads(json.dumps(state[self.body]))  # as it will be read: keys are strings
        body["checksum"] = self._checksum(state, body)
        return state | {self.body: json.dumps(body, separators=(",", ":"))}

    def read(self, state: Any) -> dict[str, Any]:
        """Return the version and fields of `state`, or refuse it as foreign, newer or damaged."""
        if not isinstance(state, Mapping) or self.key not in state:
            found = f"keys {list(state)}" if isinstance(state, Mapping) else reprlib.repr(state)
            raise ValueError(
                f"state has no {self.key!r} (got {found}); "
                f"pass what {self.owner}'s state_dict() returned"
            )
        if state[self.key] not in range(1, self.version + 1):
            raise ValueError(
                f"state has format version {state[self.key]!r}, but this release reads versions "
                f"up to {self.version}; upgrade omniloader"
            )
        if missing := [name for name in (*self.types, self.body) if name not in state]:
            raise ValueError(f"state is truncated: it lacks {', '.join(missing)}")
        for name, types in self.types.items():
            if type(state[name]) not in types or (type(state[name]) is int and state[name] < 0):
                raise damaged(name, state[name])
        try:
            body = state[self.body]  # the samplers' first format held a dict, or None
            body = {**(json.loads(body) if isinstance(body, str) else body or {})}
        except (TypeError, ValueError):
            raise damaged(self.body, state[self.body]) from None
        if "checksum" in body and body.pop("checksum") != self._checksum(state, body):
            raise ValueError(
                "state is damaged: it has changed since it was saved, and fails its checksum; "
                "load it as state_dict() returned it"
            )
        return {name: state[name] for name in (self.key, *self.types)} | {self.body: body}

    def _checksum(self, state: Mapping[str, Any], body: dict[str, Any]) -> int:
        fields = [state[name] for name in (self.key, *sorted(self.types))]
        return crc32(json.dumps([fields, body]).encode())


def damaged(name: str, value: Any) -> ValueError:
    return ValueError(f"state is damaged: {name} is {reprlib.repr(value)}")
