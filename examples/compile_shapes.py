"""Count how often torch.compile compiles in one epoch, with native lengths and with tiers."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader

from omniloader import (
    DynamicCollator,
    NativeLength,
    ShuffledSampler,
    Stack,
    TieredLength,
    TokenBudgetBatchSampler,
    padding_report,
)


def count_compilations(loader):
    graphs = []

    def backend(graph, example_inputs):
        """Called once for each compilation. It generates no kernels, so it needs no compiler."""
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    model = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 3))
    # Static shapes, as CUDA graphs and autotuned kernels want them.
    compiled = torch.compile(model, backend=backend, dynamic=False)
    # Past its usual limit, torch would stop compiling and fall back to eager mode.
    with torch._dynamo.config.patch(cache_size_limit=len(loader)):
        for batch in loader:
            nn.functional.cross_entropy(compiled(batch["input_ids"])[:, 0], batch["classes"])
    return len(graphs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiers", type=int, default=6)
    tiers = parser.parse_args().tiers
    torch.manual_seed(0)
    lengths = torch.empty(1000).log_normal_(4.5, 0.6).clamp(4, 512).long().tolist()
    dataset = [{"input_ids": torch.randint(100, (n,)), "classes": torch.rand(3)} for n in lengths]

    print(f"{'regime':<10}{'batches':>9}{'padding':>9}{'shapes':>8}{'compilations':>14}")
    for name, regime in (("native", NativeLength()), ("tiered", TieredLength.fit(lengths, tiers))):
        sampler = TokenBudgetBatchSampler(
            ShuffledSampler(len(lengths)), lengths, 2048, regime=regime
        )
        report = padding_report(sampler, lengths, regime)
        # Without Stack(), the 3 classes would be padded to a tier as well.
        collate = DynamicCollator(regime=regime, rules={"classes": Stack()})
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
        compilations = count_compilations(loader)
        print(
            f"{name:<10}{len(sampler):>9}{report.waste:>9.1%}{report.num_shapes:>8}{compilations:>14}"
        )


if __name__ == "__main__":
    main()
