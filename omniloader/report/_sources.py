"""From the command's file to its lengths, and to the code that loads it."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from omniloader._checks import Array
from omniloader._tensors import IGNORE_INDEX, has_axis
from omniloader.collate._targets import LOSS_MASKS
from omniloader.data._files import endings, files_at, find
from omniloader.data._formats import READERS, TEXT_FORMATS
from omniloader.data._remote import needs
from omniloader.data.token_file import TokenFile
from omniloader.report._code import Data, call, stand_in
from omniloader.report._workload import stream_sample
from omniloader.report.padding import wasted_share
from omniloader.report.reading import read_lengths
from omniloader.streaming.sources import Shards

_CAUSAL = "# Use your model's pad_id, and add causal=True if it predicts the next token."
_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "shift_labels", *_TYPES, *LOSS_MASKS)
_is_for_models = re.compile(r"labels?$|decoder_|pixel_|\w+_grid_thw$").match
_UNPADDED = """
def unpadded(row):
    real = [at for at, flag in enumerate(row["attention_mask"]) if flag]
    return row | {{key: [row[key][at] for at in real] for key in {}}}
"""


def read_source(args: Namespace) -> tuple[Array, Data]:
    """Return the lengths of what `args.file` names: a token file, a corpus or a manifest."""
    is_token_file = endings(args.file)[0] in (".bin", ".idx") or os.path.isfile(f"{args.file}.idx")
    if args.dtype or is_token_file:
        _refuse(args, "a token file", "field", "header", "decimal", "tokenizer", "window")
        options = {"dtype": args.dtype, "eos": args.eos}
        line = f"data = {call('TokenFile', args.file, **options)}"
        data = Data([line, _CAUSAL], ["TokenFile"], ["pad_id=0"])
        return TokenFile(args.file, **options).lengths, data
    if args.tokenizer:
        _refuse(args, "text", "header", "decimal")
        return _texts(args)
    _refuse(args, "a file without --tokenizer or --dtype", "eos")
    if args.field in (None, ["input_ids"]) and "input_ids" in (keys := _keys(args.file)):
        _refuse(args, "a corpus", "header", "decimal")
        return _tokenized(args, [key for key in keys if key in _PER_TOKEN or _is_for_models(key)])
    field = args.field[0] if args.field and len(args.field) == 1 else args.field
    options = {"field": field, "header": args.header, "decimal": args.decimal}
    line = f"lengths = {call('read_lengths', args.file, **options)}"
    lengths = read_lengths(args.file, **options)
    return lengths, stand_in(line, ["read_lengths"], bool(args.window), lengths.ndim > 1)


def _texts(args: Namespace) -> tuple[Array, Data]:
    if len(args.field or ()) > 1:
        raise ValueError("--tokenizer takes one --field, the text or the messages")
    auto = needs("transformers", "text with --tokenizer").AutoTokenizer
    tokenizer = auto.from_pretrained(args.tokenizer)
    eos = False if args.eos is None and tokenizer.eos_token_id is None else args.eos
    options: dict[str, Any] = {"text": args.field[0] if args.field else None, "eos": eos}
    lines = [
        "from transformers import AutoTokenizer",
        "",
        f"tokenizer = {call('AutoTokenizer.from_pretrained', args.tokenizer)}",
    ]
    code = call("Shards", args.file, **options)[:-1] + ", tokenize=tokenizer)"
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    samples = _samples(args, Shards(args.file, tokenize=tokenizer, **options))
    lengths = np.fromiter((len(sample["input_ids"]) for sample in samples), np.int64)
    return lengths, _corpus(args, lines, code, pad_id or 0)


def _tokenized(args: Namespace, columns: list[str]) -> tuple[Array, Data]:
    """Measure rows of tokens. What their own masks hide is padding, which the code takes off."""
    lengths, stored, labels_follow = [], 0, "labels" in columns
    for row in _samples(args, Shards(args.file, columns=columns)):
        ids, mask, labels = row["input_ids"], row.get("attention_mask"), row.get("labels")
        lengths.append(len(ids) if mask is None else np.count_nonzero(mask))
        stored += len(ids)
        if labels_follow and lengths[-1] < len(ids):  # an encoder-decoder's labels do not
            hidden = np.equal(mask, 0)
            fills = [IGNORE_INDEX, ids[hidden.argmax()]]
            is_as_long = has_axis(labels) and len(labels) == len(ids)
            labels_follow = is_as_long and bool(np.isin(np.asarray(labels)[hidden], fills).all())
    data = _corpus(args, [], call("Shards", args.file, columns=columns), 0)
    if padding := wasted_share(int(sum(lengths)), stored):
        keys = [key for key in columns if key in _PER_TOKEN] + ["labels"] * labels_follow
        arguments = ['lambda row: sum(map(bool, row["attention_mask"]))', "load=unpadded"]
        lines = [_UNPADDED.format(keys), "", *data.lines]
        data = Data(lines, data.names, arguments + data.arguments, padding)
    return np.array(lengths, np.int64), data


def _samples(args: Namespace, source: Shards) -> Iterator[Any]:
    """Yield all samples, or for a stream the first ones of up to 100 shards."""
    shards, share = range(len(source.shards)), None
    if args.window:
        shards = shards[:: -(-len(shards) // 100)]
        share = -(-(args.estimate_from or stream_sample(args.window, args.ranks)) // len(shards))
    samples = chain.from_iterable(islice(source.whole(index), share) for index in shards)
    hint = "Reading" if args.window else "Reading all (--window reads a part)"
    yield from tqdm(filter(None, samples), hint, leave=False, delay=2, disable=None)


def _corpus(args: Namespace, lines: list[str], code: str, pad_id: int) -> Data:
    line = f"data = {code}" if args.window else f"data = list({code})  # in memory"
    return Data([*lines, line, _CAUSAL], ["Shards"], [f"pad_id={pad_id}"])


def _keys(path: str) -> list[Any]:
    """Return the keys of the first sample, unless the file is a table or an array of lengths."""
    ending = endings(files_at(find(path)[:1])[0].path)[0]
    if ending not in READERS or ending in TEXT_FORMATS:
        return []
    first = next(iter(Shards(path)), None)
    return list(first) if isinstance(first, dict) else []


def _refuse(args: Namespace, what: str, *names: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name} cannot be used with {what}")
