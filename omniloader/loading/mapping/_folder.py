"""The Parquet files that `map` writes, one for each part. They are its only state.

A file is named `part-SHARD-NUMBER.parquet`, and a shard's last has `-last` before the ending, so
that a listing tells which shards are finished. Its metadata says what data it was made from.
"""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from omniloader.collate._columns import columns_of
from omniloader.data._remote import located, patiently, without_queries
from omniloader.loading.mapping._outputs import named
from omniloader.loading.mapping._parts import Name, Part, Source

_FORMAT = 1
_PLACES = ("index", "shard", "position")
_FILE = re.compile(r"part-(\d+)-(\d+)(-last)?\.parquet")
_DRAFT = re.compile(r"\.(part-.*\.parquet)\.\w+")  # Parquet's readers pass over hidden files


class Folder:
    """A local or remote folder of parts. One that was made from other data is refused.

    Attributes:
        finished: The parts that were there at the start, in order.
    """

    def __init__(self, to: str, source: Source) -> None:
        self._system, self._path = located(to)
        self.name, self._identity = without_queries(to), {"format": _FORMAT, **source.identity}
        self._tag = cache(source.tag)
        patiently(self._system.makedirs, self._path, True)
        self.finished, self._schema = self._listing()[0], pa.schema([])
        if self.finished:
            self._schema = self._schema_of(self.finished[-1])

    def check_shards(self, rank: int, ranks: int) -> None:
        """Refuse edited shards, among this rank's share of those that have parts."""
        firsts = {name.shard: name for name in reversed(self.finished)}
        for name in (name for name in firsts.values() if name.shard % ranks == rank):
            if self._metadata(name)[1].get("shard") != self._tag(name.shard):
                shard = self.read(name)["shard"][0]
                raise ValueError(
                    f"{self.name} was made from other data: {shard} has changed; choose another "
                    f"folder, or delete part-{name.shard:07}-* to compute that shard again"
                )

    def read(self, name: Name) -> pa.Table:
        # Arrow's own threads would not survive the workers' fork.
        return patiently(self._opened, name, lambda file: file.read(use_threads=False))

    def table(self, part: Part, rows: Mapping[int, Any]) -> pa.Table:
        """Return a batch's rows by position as a table, or refuse what Parquet cannot hold."""
        try:
            table = table_of(part, rows)
            schema = _joined([self._schema.empty_table(), table]).schema
            if schema != self._schema:
                pq.write_table(table, pa.BufferOutputStream())
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise ValueError(
                f"Parquet cannot hold the outputs of {part.where(sorted(rows))}: {error}; return "
                "numbers, text, bytes, arrays, or lists and dicts of those, of one type throughout"
            ) from error
        self._schema = schema
        return table

    def write(self, part: Part, tables: Sequence[pa.Table]) -> None:
        """Write a part from its batches' tables. A sample that is in none gets a null row."""
        missing = set(part.positions).difference(*map(_positions, tables))
        nulls = [table_of(part, dict.fromkeys(missing))] if missing else []
        whole = _joined([self._schema.empty_table(), *tables, *nulls])
        try:
            patiently(self._write, part.name, whole.take(np.argsort(_positions(whole))))
        except OSError as error:
            where = part.where(f"{part.positions[0]} to {part.positions[-1]}")
            raise OSError(f"cannot write the outputs of {where} to {self.name}: {error}") from error

    def tidy(self) -> None:
        """Give all parts one schema, and remove the drafts that a kill left.

        A part may have had nothing to show a column's type, such as only empty lists.
        """
        names, drafts = self._listing()
        distinct: dict[pa.Schema, list[Name]] = {}
        for name in names:
            distinct.setdefault(self._schema_of(name), []).append(name)
        common = _joined([each.empty_table() for each in (*distinct, pa.schema([]))])
        for name in (n for each in distinct if each != common.schema for n in distinct[each]):
            patiently(self._write, name, _joined([common, self.read(name)]))
        for draft in drafts:
            with suppress(FileNotFoundError):
                self._system.rm_file(f"{self._path}/{draft}")

    def _listing(self) -> tuple[list[Name], list[str]]:
        """Return the finished parts, and the drafts of those."""
        self._system.invalidate_cache(self._path)
        files = set[str]()
        with suppress(FileNotFoundError):  # an object store has no empty folders
            files = set(map(os.path.basename, patiently(self._system.ls, self._path, False)))
        parts = [match for match in map(_FILE.fullmatch, files) if match]
        for other in files - {match[0] for match in parts} - {""}:
            if not other.startswith((".", "_")):
                raise ValueError(f"{self.name} holds {other}; give map a folder of its own")
        drafts = [match[0] for match in map(_DRAFT.fullmatch, files) if match and match[1] in files]
        return sorted(Name(int(m[1]), int(m[2]), bool(m[3])) for m in parts), drafts

    def _schema_of(self, name: Name) -> pa.Schema:
        schema, theirs = self._metadata(name)
        for key, own in self._identity.items():
            if theirs.get(key) != own:
                raise ValueError(
                    f"{self.name} holds the outputs of another job: {key} was {theirs.get(key)}, "
                    f"and is now {own}; change that back, or choose another folder"
                )
        return schema

    def _metadata(self, name: Name) -> tuple[pa.Schema, dict[str, Any]]:
        schema = patiently(self._opened, name, lambda file: file.schema_arrow)
        known = json.loads((schema.metadata or {}).get(b"omniloader", "{}"))
        return schema.remove_metadata(), known

    def _opened(self, name: Name, use: Callable[[pq.ParquetFile], Any]) -> Any:
        with self._system.open(self._file(name)) as file:
            return use(pq.ParquetFile(file, pre_buffer=False))

    def _write(self, name: Name, table: pa.Table) -> None:
        known = self._identity | ({"shard": tag} if (tag := self._tag(name.shard)) else {})
        table = table.replace_schema_metadata({"omniloader": json.dumps(known)})
        draft = f"{self._path}/.{os.path.basename(self._file(name))}.{uuid4().hex}"
        try:
            with self._system.open(draft, "wb") as file:
                pq.write_table(table, file)
                if getattr(self._system, "local_file", False):  # or a power cut could empty it
                    file.flush()
                    os.fsync(file.fileno())
            self._system.mv(draft, self._file(name))
        except BaseException:
            with suppress(OSError):
                self._system.rm_file(draft)
            raise

    def _file(self, name: Name) -> str:
        return f"{self._path}/part-{name.shard:07}-{name.number:07}{'-last' * name.is_last}.parquet"


def _positions(table: pa.Table) -> list[int]:
    return table["position" if "position" in table.column_names else "index"].to_pylist()


def outputs_of(table: pa.Table, last: int | None = None) -> dict[int, Any]:
    """Return the rows that are not null, by position. With `last`, only from the final so many."""
    outputs = table.drop_columns([key for key in _PLACES if key in table.column_names])
    has_any = np.any([column.is_valid().to_numpy() for column in outputs.columns], axis=0)
    kept = np.flatnonzero(has_any)
    kept = kept[kept > kept.max(initial=0) - last] if last else kept
    return dict(zip(_positions(table.take(kept)), outputs.take(kept).to_pylist(), strict=True))


def table_of(part: Part, rows: Mapping[int, Any]) -> pa.Table:
    """The columns are a dict's keys, `output_0` and so on for a tuple, or else `output`."""
    records = []
    for position, row in rows.items():
        items = {k if type(k) is str else f"output_{k}": v for k, v in named(row).items()}
        for key in items.keys() & _PLACES:
            raise ValueError(f"map itself writes the columns {_PLACES}, so rename the key {key!r}")
        place = {"shard": part.shard_name, "position": position}
        place = {"index": position} if part.shard_name is None else place
        is_bare = not (row is None or isinstance(row, Mapping | tuple))
        records.append(place | _plain({"output": row} if is_bare else items))
    return pa.table(columns_of(records))


def _plain(value: Any) -> Any:
    """Return `value` as Arrow takes it. Arrays keep their dtype, except bfloat16."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        return value if value.ndim == 1 else list(map(_plain, value)) if value.ndim else value[()]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")
