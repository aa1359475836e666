"""DynamicCollator beside pad_sequence, DataCollatorWithPadding and a plain copy, on one thread."""

import numpy as np
import torch
from common import best_times, header, row
from tokenizers import Tokenizer, models
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

from omniloader import DynamicCollator


def pad_and_mask(samples):
    rows = [sample["input_ids"] for sample in samples]
    padded = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows])
    return padded, torch.arange(padded.shape[1]) < lengths[:, None]


def plain_copy(samples):
    return torch.cat([sample["input_ids"] for sample in samples])


def main():
    torch.set_num_threads(1)  # as in a DataLoader worker
    random = np.random.RandomState(0)
    tokens = [torch.randint(30_000, (n,)) for n in random.randint(112, 145, 64)]
    features = [torch.randn(n, 80) for n in random.randint(950, 1051, 32)]
    vocabulary = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocabulary, pad_token="[PAD]")
    collate = DynamicCollator(masks={"input_ids": "attention_mask"})
    lists = [tensor.tolist() for tensor in tokens]

    header("Collating one batch", "batch", "peer", "peer's time", "omniloader", "speed-up")
    for name, values, peer_name, peer in (
        ("64 tensors of about 128", tokens, "pad_sequence and a mask", pad_and_mask),
        (
            "64 lists of about 128",
            lists,
            "DataCollatorWithPadding",
            DataCollatorWithPadding(tokenizer),
        ),
        ("32 features of about 1,000 x 80", features, "one copy (torch.cat)", plain_copy),
    ):
        samples = [{"input_ids": value} for value in values]
        runs = (lambda f=f, samples=samples: f(samples) for f in (peer, collate))
        theirs, ours = best_times(*runs, rounds=30, calls=20) * 1e6
        row(name, peer_name, f"{theirs:,.0f} us", f"{ours:,.0f} us", f"{theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
