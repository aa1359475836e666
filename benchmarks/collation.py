"""The collators beside pad_sequence, transformers' collators and a plain copy, on one thread."""

import time
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from common import header, row
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from transformers import (
    DataCollatorWithFlattening,
    DataCollatorWithPadding,
    PreTrainedTokenizerFast,
)

from omniloader import Concat, DynamicCollator, PackedCollator, Pad, Stack

RANDOM = np.random.RandomState(0)


def around(size, count=32):
    """Sizes within 5% of `size`, as a bucketed batch has them."""
    return RANDOM.randint(round(0.95 * size), round(1.05 * size) + 1, count).tolist()


def pad_and_mask(samples):
    rows = [sample["x"] for sample in samples]
    padded = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def best_calls(*functions, rounds):
    """Return the CPU time of each function's fastest call. They take turns of five calls."""
    best = np.full(len(functions), np.inf)
    for _, i, _ in np.ndindex(rounds, len(functions), 5):
        start = time.thread_time()
        functions[i]()
        best[i] = min(best[i], time.thread_time() - start)
    return best


def compare(name, samples, peer_name, peer, ours):
    theirs, own = best_calls(partial(peer, samples), partial(ours, samples), rounds=300) * 1e6
    row(name, peer_name, f"{theirs:,.0f} µs", f"{own:,.0f} µs", f"{theirs / own:.1f}x")


def tokens():
    header("Token batches", "batch", "peer", "peer's time", "omniloader", "speed-up")
    for count, size in ((8, 128), (64, 128), (256, 32), (32, 512), (32, 2048)):
        samples = [{"x": torch.randint(30_000, (n,))} for n in around(size, count)]
        name = f"{count} tensors of {size:,}"
        compare(name, samples, "`pad_sequence` and a mask", pad_and_mask, DynamicCollator())
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    samples = [{"input_ids": RANDOM.randint(30_000, size=n).tolist()} for n in around(128, 64)]
    padding = DynamicCollator(masks={"input_ids": "attention_mask"})
    for name, peer, ours in (
        ("64 lists of 128", DataCollatorWithPadding(tokenizer), padding),
        (
            "the same, packed",
            DataCollatorWithFlattening(return_flash_attn_kwargs=True),
            PackedCollator(),
        ),
    ):
        compare(name, samples, f"`{type(peer).__name__}`", peer, ours)


def copy(batch):
    """Return a copy of every tensor in a finished batch, masks included."""
    if isinstance(batch, torch.Tensor):
        return [batch.clone()]
    parts = batch.values() if isinstance(batch, dict) else batch
    return [tensor for part in parts for tensor in copy(part)]


def floats():
    header("Large floats", "batch", "rule", "size", "time", "in copies")
    rand = torch.rand
    for name, rule, values in (
        ("32 x [1000, 80]", Pad(), [rand(n, 80) for n in around(1000)]),
        ("32 x [80, 1000]", Pad(-1), [rand(80, n) for n in around(1000)]),
        ("32 x [3000, 80]", Pad(), [rand(n, 80) for n in around(3000)]),
        ("32 x [80, 3000]", Pad(-1), [rand(80, n) for n in around(3000)]),
        ("32 x [1, 160000]", Pad(-1), [rand(1, n) for n in around(160_000)]),
        ("32 x [3, 224, 224]", Pad((1, 2)), list(map(rand, [3] * 32, around(224), around(224)))),
        ("8 x [128, 128, 32]", Pad((0, 1)), [rand(n, n, 32) for n in around(128, 8)]),
        (
            "8 lists of 4 x [1000, 80]",
            Pad((0, 1)),
            [[rand(n, 80) for n in around(1000, 4)] for _ in range(8)],
        ),
        (
            "32 x [80, 3000], nested twice",
            {0: {"y": Pad(-1)}},
            [({"y": rand(80, n)},) for n in around(3000)],
        ),
        ("32 x [3, 224, 224]", Stack(), [rand(3, 224, 224) for _ in range(32)]),
        ("32 x [100, 1176]", Concat(), [rand(n, 1176) for n in around(100)]),
    ):
        ours = partial(DynamicCollator(rules={"x": rule}), [{"x": value} for value in values])
        batch = ours()
        copied, own = best_calls(partial(copy, batch), ours, rounds=60)
        size = sum(tensor.nbytes for tensor in copy(batch))
        shown = rule[0]["y"] if isinstance(rule, dict) else rule
        shown = f"Pad({shown.axis})" if isinstance(shown, Pad) else f"{type(shown).__name__}()"
        row(
            name, f"`{shown}`", f"{size / 1e6:.0f} MB", f"{own * 1e3:.1f} ms", f"{own / copied:.1f}"
        )


def unshared(samples):
    """Collate as outside a worker, so that the DataLoader must copy the batch to shared memory."""
    with patch("omniloader.collate._memory.get_worker_info", lambda: None):
        return DynamicCollator()(samples)


def stamped(collate, samples):
    return collate(samples), time.process_time()


def worker_time(samples, collate, batches=10):
    """Return a worker's median CPU time from one batch to the next, which includes sending it."""
    indices = [range(len(samples))] * batches
    loader = DataLoader(
        samples,
        batch_sampler=indices,
        collate_fn=partial(stamped, collate),
        num_workers=1,
        prefetch_factor=1,
    )
    return np.median(np.diff([stamp for _, stamp in loader]))


def workers():
    header("Through one worker", "batch", "peer", "peer's time", "omniloader", "speed-up")
    for size in (1000, 6000):
        for lengths, peer_name, peer in (
            (around(size), "`pad_sequence` and a mask", pad_and_mask),
            (around(size), "omniloader without shared memory", unshared),
            ([size] * 32, "`default_collate`, equal lengths", default_collate),
        ):
            samples = [{"x": torch.rand(n, 80)} for n in lengths]
            times = [
                [worker_time(samples, each) for each in (peer, DynamicCollator())] for _ in range(3)
            ]
            theirs, own = np.min(times, axis=0) * 1e3
            name = f"32 x [{size}, 80]"
            row(name, peer_name, f"{theirs:.0f} ms", f"{own:.0f} ms", f"{theirs / own:.1f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a DataLoader worker
    tokens()
    floats()
    workers()
