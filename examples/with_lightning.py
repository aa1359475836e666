"""Train and predict in Lightning, on token budgets, whose number of batches varies by epoch.

python examples/with_lightning.py --devices 2
"""

import argparse

import lightning
import torch
from torch import nn

from omniloader import Budget, Loader
from omniloader.integrations.lightning import LightningLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.votes = nn.Embedding(20, 2, padding_idx=0)

    def forward(self, batch):
        lengths = batch["attention_mask"].sum(dim=1, keepdim=True)
        return self.votes(batch["input_ids"]).sum(dim=1) / lengths

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch), batch["labels"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def budgeted(texts, labels):
    return Loader({"input_ids": texts, "labels": labels}, Budget(512), pad_id=0)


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
    trainer.fit(model, LightningLoader(budgeted(texts[:400], labels[:400]), trainer))

    held_out = LightningLoader(budgeted(texts[400:], labels[400:]), trainer)
    outputs = trainer.predict(model, held_out)
    logits = held_out.restore_order(outputs)
    hits = torch.stack(logits).argmax(dim=1) == labels[400:]
    if trainer.is_global_zero:
        print(f"accuracy on {len(hits)} samples: {hits.float().mean():.0%}")


if __name__ == "__main__":
    main()
