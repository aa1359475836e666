"""DynamicCollator beside pad_sequence, DataCollatorWithPadding and a plain copy, on one thread."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from common import best_times, drain, header, row
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from omniloader import Concat, DynamicCollator, Pad, Stack

RANDOM = np.random.RandomState(0)


def around(size, count=32):
    """Sizes within 5% of `size`, as a bucketed batch has them."""
    return RANDOM.randint(round(0.95 * size), round(1.05 * size) + 1, count).tolist()


def pad_and_mask(samples):
    rows = [sample["x"] for sample in samples]
    padded = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def compare(name, peer_name, peer, ours, **timing):
    theirs, own = best_times(peer, ours, **timing) * 1e6
    row(name, peer_name, f"{theirs:,.0f} us", f"{own:,.0f} us", f"{theirs / own:.2f}x")


def tokens():
    header("Token batches", "batch", "peer", "peer's time", "omniloader", "speed-up")
    timing = {"rounds": 200, "calls": 5}
    for count, size in ((8, 128), (64, 128), (256, 32), (32, 2048)):
        samples = [{"x": torch.randint(30_000, (n,))} for n in around(size, count)]
        runs = (partial(collate, samples) for collate in (pad_and_mask, DynamicCollator()))
        compare(f"{count} tensors of about {size}", "pad_sequence and a mask", *runs, **timing)
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    samples = [{"input_ids": RANDOM.randint(30_000, size=n).tolist()} for n in around(128, 64)]
    ours = DynamicCollator(masks={"input_ids": "attention_mask"})
    runs = (partial(collate, samples) for collate in (DataCollatorWithPadding(tokenizer), ours))
    compare("64 lists of about 128", "DataCollatorWithPadding", *runs, **timing)


def copy(batch):
    """Copy every tensor of a finished batch, masks included."""
    if isinstance(batch, torch.Tensor):
        return batch.clone()
    return [copy(part) for part in (batch.values() if isinstance(batch, dict) else batch)]


def floats():
    header("Large floats", "batch", "rule", "omniloader", "/ copy of the batch", "/ torch.cat")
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
        ("32 x [80, 3000], nested twice", {0: {"y": Pad(-1)}}, None),
        ("32 x [3, 224, 224]", Stack(), [rand(3, 224, 224) for _ in range(32)]),
        ("32 x [100, 1176]", Concat(), [rand(n, 1176) for n in around(100)]),
    ):
        leaves = values = values or [rand(80, n) for n in around(3000)]
        if isinstance(rule, dict):
            values = [({"y": value},) for value in leaves]
        elif isinstance(values[0], list):
            leaves = [leaf for value in values for leaf in value]
        cat = partial(torch.cat, [leaf.view(-1) for leaf in leaves])
        ours = partial(DynamicCollator(rules={"x": rule}), [{"x": value} for value in values])
        copied, joined, own = best_times(partial(copy, ours()), cat, ours, rounds=30, calls=3)
        shown = rule[0]["y"] if isinstance(rule, dict) else rule
        shown = f"Pad({shown.axis})" if isinstance(shown, Pad) else f"{type(shown).__name__}()"
        row(name, shown, f"{own * 1e3:.1f} ms", f"{own / copied:.2f}", f"{own / joined:.2f}")


def unshared(samples):
    """Collate as outside a worker, so that the DataLoader must copy the batch to shared memory."""
    with patch("omniloader.collate._memory.get_worker_info", lambda: None):
        return DynamicCollator()(samples)


def workers(batches=10):
    header("Through one worker", "batch", "peer", "peer's time", "omniloader", "speed-up")

    def epoch(samples, collate):
        loader = DataLoader(
            samples,
            batch_sampler=[range(len(samples))] * batches,
            collate_fn=collate,
            num_workers=1,
            persistent_workers=True,
        )
        return partial(drain, loader)

    for name, lengths, peer_name, peer in (
        ("32 x [3000, 80], ragged", around(3000), "pad_sequence and a mask", pad_and_mask),
        ("32 x [3000, 80], ragged", around(3000), "omniloader, unshared", unshared),
        ("32 x [3000, 80], equal", [3000] * 32, "default_collate", default_collate),
    ):
        samples = [{"x": torch.rand(n, 80)} for n in lengths]
        runs = (epoch(samples, collate) for collate in (peer, DynamicCollator()))
        theirs, own = best_times(*runs, rounds=12) * 1e3 / batches
        row(name, peer_name, f"{theirs:.1f} ms", f"{own:.1f} ms", f"{theirs / own:.2f}x")


if __name__ == "__main__":
    torch.set_num_threads(1)  # as in a DataLoader worker
    tokens()
    floats()
    workers()
