"""What cutting a step into micro-batches wastes, how long it takes, and how many to cut.

Waste is padding plus ranks waiting, as a share of all ranks' compute.
"""

import time
from unittest.mock import patch

import numpy as np
import torch
from common import arguments, best_times, header, length_sets, one_field, row

from omniloader import Budget, Packs
from omniloader._core import balancing
from omniloader._core.planner import Planner

JOBS = [(256, 8, 16), (1024, 7, 16), (32, 1, 8)]  # step size, ranks, budget in mean lengths
OVERHEADS = [64, 16, 8, 4]  # a micro-batch is taken to cost a full one's cost over this


def steps_of(lengths, size, count):
    random = np.random.RandomState(0)
    return [random.choice(len(lengths), size, replace=False) for _ in range(count)]


def slowest(shares, lengths, packed=False):
    def cost(batch):
        return lengths[batch].sum() if packed else len(batch) * lengths[batch].max(axis=0).sum()

    return max(sum(cost(batch) for batch in share if len(batch)) for share in shares)


def waste_row(name, lengths, size, ranks, means):
    steps = steps_of(lengths, size, 25_600 // size)
    limit = np.maximum(means * lengths.mean(axis=0), lengths.max(axis=0)).tolist()
    real = sum(lengths[step].sum() for step in steps)

    def waste(times):
        return f"{max(0, 1 - real / (ranks * sum(times))):.2%}"

    per_sample = lengths.reshape(len(lengths), -1).sum(axis=1)
    cells = [
        waste(max(per_sample[step].max(), per_sample[step].sum() / ranks) for step in steps),
        waste(slowest([[part] for part in np.array_split(s, ranks)], lengths) for s in steps),
    ]
    for policy in (Budget(limit), Packs(limit)):
        planner, start = Planner(lengths, policy), time.process_time()
        cuts = [balancing.cut_step(planner, step, ranks) for step in steps]
        seconds = (time.process_time() - start) / len(steps)
        cells.append(waste(slowest(cut, lengths, policy.packed) for cut in cuts))
        cells += [f"{np.mean([len(cut[0]) for cut in cuts]):.1f}", f"{1000 * seconds:.2f}"]
    row(name, *cells)


def encoder(width, layers):
    """A classifier shaped like a small BERT. Its large embedding is most of the fixed cost."""
    layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
    return torch.nn.Sequential(
        torch.nn.Embedding(30_522, width),
        torch.nn.TransformerEncoder(layer, layers),
        torch.nn.Linear(width, 77),
    )


def training_row(name, model, lengths, limit):
    """Time forward and backward passes, and the cutting. The optimizer is the same for all."""
    steps, planner, counts = steps_of(lengths, 32, 8), Planner(lengths, Budget(limit)), {}

    def train(batches):
        model.zero_grad()
        for batch in batches:
            mask = torch.arange(lengths[batch].max()) >= torch.tensor(lengths[batch])[:, None]
            hidden = model[1](model[0](torch.randint(30_522, mask.shape)), None, mask)
            model[2](hidden[:, 0]).logsumexp(-1).sum().backward()

    def contender(share, step):
        def run():
            with patch.object(balancing, "OVERHEAD", 1 / (share or 1)):
                batches = balancing.cut_step(planner, step, 1)[0] if share else [step]
            counts[share, id(step)] = len(batches)
            train(batches)

        return run

    times = sum(
        best_times(
            *(contender(share, step) for share in [None, *OVERHEADS]),
            rounds=2,
            clock=time.process_time,
        )
        for step in steps
    )
    cells = (
        f"{times[0] / seconds:.2f}x ({np.mean([counts[share, id(s)] for s in steps]):.1f})"
        for share, seconds in zip(OVERHEADS, times[1:], strict=True)
    )
    row(name, limit, *cells)


def main():
    sets = dict(length_sets(arguments(__doc__).files))
    sets |= {f"{name}, longer field": one_field(x) for name, x in sets.items() if x.ndim > 1}
    for size, ranks, means in JOBS:
        header(
            f"Steps of {size} on {ranks} ranks, with a limit of {means} mean lengths",
            *("lengths", "lower bound", "random padded"),
            *(each for name in ("budget", "packs") for each in (name, "batches a rank", "ms")),
        )
        for name, lengths in sets.items():
            waste_row(name, lengths, size, ranks, means)

    torch.set_num_threads(1)
    generated = np.random.RandomState(0).lognormal(2.45, 0.5, 10_000).astype(int).clip(2, 96)
    short = sets.get("banking77", generated)
    header(
        "Training on steps of 32 short samples: speed against one padded batch (micro-batches)",
        *("model", "budget", *(f"overhead 1/{share}" for share in OVERHEADS)),
    )
    for width, layers in [(128, 2), (256, 4)]:
        for limit in (1024, 2048, 4096):
            training_row(f"{layers} layers of {width}", encoder(width, layers), short, limit)


if __name__ == "__main__":
    main()
