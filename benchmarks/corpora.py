"""From files to collated packs of 2,048 tokens, beside the tokenizer alone, Zephon and TRL.

It needs `pip install zephon`, and the `bench` and `files` extras.
"""

import argparse
import json
import logging
import multiprocessing
import sysconfig
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import docstrings, header, row
from torch.utils.data import DataLoader
from transformers import AutoTokenizer
from trl import pack_dataset
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from zephon import Pipeline
from zephon.io import Dataset
from zephon.work import StaticMixtureWorkSource

from omniloader import Loader, Packs, Shards, TokenFile

PACK, SHARDS, EOS = 2048, 8, 50256
COPIES = 3  # of the tokens, which are read so much faster that start-up would count too much
FORK = multiprocessing.get_context("fork")


def source_files():
    """Return long texts that every Python has: the modules at the top of its standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [file.read_text(errors="replace") for file in files]


def repeated(texts, characters):
    """Return the texts in a fixed random order, again and again up to so many characters."""
    texts = [texts[i] for i in np.random.RandomState(0).permutation(len(texts))]
    ends = np.cumsum([len(text) for text in texts])
    laps, rest = divmod(characters, ends[-1])
    return texts * int(laps) + texts[: ends.searchsorted(rest)]


def write(folder, texts, tokenizer):
    """Write the texts as JSON Lines, and their tokens as Parquet and as a flat token file."""
    documents = [[*ids, EOS] for ids in tokenizer(texts, verbose=False)["input_ids"]]
    copies = documents * COPIES
    for kind in ("text", "parquet"):
        (folder / kind).mkdir()
    for i in range(SHARDS):
        lines = (json.dumps({"text": text}) + "\n" for text in texts[i::SHARDS])
        (folder / f"text/{i}.jsonl").write_text("".join(lines))
        ids = pa.array(copies[i::SHARDS], pa.list_(pa.int32()))
        pq.write_table(pa.table({"input_ids": ids}), folder / f"parquet/{i}.parquet")
    np.fromiter(chain.from_iterable(copies), np.uint16).tofile(folder / "tokens.bin")
    return sum(map(len, documents))


# Each contender does the whole job, start-up included, and returns the tokens that it served.


def tokenizer_alone(texts, encode):
    batches = (encode(texts[at : at + 1000]) for at in range(0, len(texts), 1000))
    return sum(len(ids) + 1 for batch in batches for ids in batch)


def with_loader(make_data, **options):
    loader = Loader(make_data(), Packs(PACK, oversize="split"), causal=True, **options)
    return sum(batch["input_ids"].numel() for batch in loader)


def with_zephon(folder, tokenizer, parallelism, **options):
    dataset = Dataset.from_path("text", str(folder))
    # It leaves out a last chunk that is not full, so it loses least with all in one chunk.
    source = StaticMixtureWorkSource([dataset], {"text": 1.0}, chunk_size=len(dataset))
    pipeline = Pipeline(source).tokenize(
        tokenizer,
        field="text",
        add_attention_mask=False,
        special_tokens="eos",
        parallelism=parallelism,
    )
    pipeline = pipeline.pack_flat(PACK, algorithm="wrap").batch(1, drop_last=False)
    return sum(batch.to_training()["input_ids"].numel() for batch in pipeline.options(**options))


def tokenized(batch, tokenizer):
    rows = tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]
    return {"input_ids": [[*ids, EOS] for ids in rows]}


def with_trl(folder, tokenizer, strategy, streaming):
    """Do what SFTTrainer does with `packing=True`, on a cache that is still empty."""
    with tempfile.TemporaryDirectory() as cache:
        kind, files = "json" if tokenizer else "parquet", sorted(map(str, folder.iterdir()))
        rows = datasets.load_dataset(
            kind, data_files=files, split="train", streaming=streaming, cache_dir=cache
        )
        if tokenizer:
            rows = rows.map(
                partial(tokenized, tokenizer=tokenizer), batched=True, remove_columns="text"
            )
        collate = DataCollatorForLanguageModeling(EOS, padding_free=True)
        packs = DataLoader(pack_dataset(rows, PACK, strategy), collate_fn=collate)
        return sum(batch["input_ids"].numel() for batch in packs)


def timed_apart(function):
    """Run it in a fork, so that no contender inherits another's caches or thread settings."""

    def timed():
        start = time.perf_counter()
        theirs.send((function(), time.perf_counter() - start))

    ours, theirs = FORK.Pipe()
    (process := FORK.Process(target=timed)).start()
    theirs.close()
    result = ours.recv()
    process.join()
    return result


def compare(title, contenders, total, rounds):
    """Print each contender's best round. They take turns, so that noise falls on all alike."""
    best, served = dict.fromkeys(contenders, np.inf), {}
    for _ in range(rounds):
        for name, run in contenders.items():
            served[name], seconds = timed_apart(run)
            best[name] = min(best[name], seconds)
    speeds = {name: served[name] / seconds for name, seconds in best.items()}
    ours = [name for name in speeds if name.startswith("Loader")]
    header(title, "", "M tokens/s", *(f"{name} against it" for name in ours), "tokens lost")
    for name, speed in speeds.items():
        ratios = (f"{speeds[own] / speed:.2f}x" for own in ours)
        row(name, f"{speed / 1e6:.2f}", *ratios, f"{total - served[name]:,}")


def run(name, texts, tokenizer, folder, rounds):
    total, _ = timed_apart(partial(write, folder, texts, tokenizer))
    backend = tokenizer.backend_tokenizer
    title = f"{name}: {len(texts):,} documents, {total:,} tokens"
    text, parquet = folder / "text", folder / "parquet"

    def trl(folder, tokenizer):
        return {
            f"datasets and TRL, {strategy}{', streaming' * streaming}": partial(
                with_trl, folder, tokenizer, strategy, streaming
            )
            for strategy, streaming in [("bfd_split", False), ("wrapped", False), ("wrapped", True)]
        }

    corpus = partial(Shards, text, tokenize=tokenizer)
    from_text = {
        "tokenizer(texts)": partial(
            tokenizer_alone, texts, lambda some: tokenizer(some, verbose=False)["input_ids"]
        ),
        "encode_batch_fast(texts)": partial(
            tokenizer_alone, texts, lambda some: [e.ids for e in backend.encode_batch_fast(some)]
        ),
        "Loader": partial(with_loader, corpus),
        "Loader, num_readers=2": partial(with_loader, corpus, num_readers=2),
        "Zephon, inline": partial(with_zephon, text, tokenizer, 1, runner="inline"),
        "Zephon, threads": partial(with_zephon, text, tokenizer, 2, runner="threads"),
        "Zephon, processes": partial(
            with_zephon, text, tokenizer, 2, runner="process", mp_context=FORK, max_worker_retries=0
        ),
    }
    compare(f"JSON Lines. {title}", from_text | trl(text, tokenizer), total, rounds)
    flat = partial(TokenFile, folder / "tokens.bin", dtype="uint16", eos=EOS)
    from_tokens = {
        "Loader, Parquet": partial(with_loader, partial(Shards, parquet)),
        "Loader, TokenFile": partial(with_loader, flat),
    }
    title = f"Tokenized, {COPIES} times over. {title}"
    compare(title, from_tokens | trl(parquet, None), COPIES * total, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", help="your own files, with the key 'text'")
    parser.add_argument("--megabytes", type=float, default=4, help="of text, for each table")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or loading local files sends a request
    logging.disable(logging.WARNING)  # the table shows what the peers drop
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    if args.corpus:
        corpora = {args.corpus: [sample["text"] for sample in Shards(args.corpus)]}
    else:
        corpora = {"Docstrings": docstrings(), "Source files": source_files()}
    for name, texts in corpora.items():
        with tempfile.TemporaryDirectory() as folder:
            run(name, repeated(texts, args.megabytes * 1e6), tokenizer, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
