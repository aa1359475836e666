"""Train and predict in Lightning, on bucketed batches.

python examples/with_lightning.py --devices 2
"""

import argparse

import lightning
import torch
from torch import nn

from omniloader import make_loader
from omniloader.integrations.lightning import LightningLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.votes = nn.Embedding(20, 2, padding_idx=0)

    def forward(self, batch):
        tokens, lengths, _, _ = batch
        return self.votes(tokens).sum(dim=1) / lengths[:, None]

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch), batch[-1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    devices = parser.parse_args().devices
    lightning.seed_everything(0)
    # Class 0 uses tokens 1 to 11, and class 1 tokens 9 to 19.
    labels = torch.randint(2, (500,))
    texts = [torch.randint(1, 12, (int(torch.randint(3, 60, ())),)) + 8 * label for label in labels]

    model = Classifier()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=3, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, LightningLoader(make_loader(texts[:400], labels[:400], 16), trainer))

    held_out = LightningLoader(make_loader(texts[400:], labels[400:], 16), trainer)
    outputs = trainer.predict(model, held_out)
    logits = held_out.batch_sampler.restore_order(outputs)
    hits = torch.stack(logits).argmax(dim=1) == labels[400:]
    if trainer.is_global_zero:
        print(f"accuracy on {len(hits)} samples: {hits.float().mean():.0%}")


if __name__ == "__main__":
    main()
