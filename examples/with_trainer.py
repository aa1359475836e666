"""Fine-tune a pretrained language model with the transformers Trainer, and almost no padding.

It downloads the model by name, and trains on the docstrings of Python's `os` module.

    python examples/with_trainer.py
    torchrun --nproc-per-node 2 examples/with_trainer.py
"""

import argparse
import inspect
import os
import tempfile

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from omniloader import Budget
from omniloader.integrations.transformers import BatchSamplerTrainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--max-length", type=int, default=128)
    args = parser.parse_args()

    texts = {inspect.getdoc(member) for _, member in inspect.getmembers(os, inspect.isroutine)}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(sorted(filter(None, texts)), truncation=True, max_length=args.max_length)
    data = Dataset.from_dict({"input_ids": tokens["input_ids"]}).train_test_split(0.1, seed=0)

    with tempfile.TemporaryDirectory() as folder:
        trainer = BatchSamplerTrainer(
            model=AutoModelForCausalLM.from_pretrained(args.model),
            args=TrainingArguments(
                folder,
                per_device_train_batch_size=8,  # the samples in a step, for each process
                max_steps=args.steps,
                save_strategy="no",
                report_to="none",
            ),
            train_dataset=data["train"],
            eval_dataset=data["test"],
            train_batch_sampler=Budget(256),  # the most tokens that the model gets at once
            eval_batch_sampler=Budget(256),
        )
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")


if __name__ == "__main__":
    main()
