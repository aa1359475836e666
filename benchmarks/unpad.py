"""`unpad` against the same padded batches, and beside the best other choice for each job.

The folder holds `banking77.tsv` (a label, a tab, a text) and `prefixes/` with `hh_pairs.txt`,
`gsm8k_solutions.txt` and `tau_airline.txt` (a line is a shared length, then each row's own).
"""

import argparse
import copy
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers as hf
import trl
from common import best_times, header, peak_megabytes, row
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from omniloader import Budget, Packs
from omniloader.collate.default import default_collator
from omniloader.integrations.transformers import token_counts, unpad, use_packed_attention

SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SMOLLM2 |= {"num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True}
PAD, PACK = default_collator(Budget(1), 0, None), default_collator(Packs(1), None, False)


def llama(auto=hf.AutoModel, layers=4, **options):
    torch.manual_seed(0)
    sizes = SMOLLM2 | {"num_hidden_layers": layers, "max_position_embeddings": 16384} | options
    return auto.from_config(hf.LlamaConfig(**sizes, pad_token_id=0, use_cache=False))


def groups_of(lengths):
    """Return a prefix and each row's own tokens for each line of `lengths`, in a random order."""
    tokens = partial(np.random.default_rng(0).integers, 1, 49152)
    order = np.random.default_rng(0).permutation(len(lengths))
    return [[tokens(n).tolist() for n in lengths[i]] for i in order]


def prefixes(name):
    return groups_of(np.loadtxt(OPTIONS.folder / "prefixes" / f"{name}.txt", int))


def rows_of(groups):
    return [prefix + own for prefix, *owns in groups for own in owns]


def samples(rows):
    return [{"input_ids": each} for each in rows]


def drawn(items, size, times=1):
    return [items[i * size : (i + 1) * size] for i in range(OPTIONS.batches * times)]


def grouped(items, size, length, times=1):
    """Return evenly spaced batches of 50 that are sorted by length, as the Trainer's grouping."""
    pool, count = sorted(items[: 50 * size], key=length), OPTIONS.batches * times
    return [pool[int((i + 0.5) * 50 / count) * size :][:size] for i in range(count)]


def longest(group):
    return len(group[0]) + max(map(len, group[1:]))


def variants(model):
    alone = unpad(copy.deepcopy(model), share_prefixes=False)
    return {"padded": model, "unpad, sharing nothing": alone, "unpad": unpad(copy.deepcopy(model))}


def with_packed_attention(model):
    use_packed_attention(model := copy.deepcopy(model))
    return model


def compare(job, contenders, counted):
    """Print each contender's speed in real tokens. A contender is a step, batches and tokens."""
    runs = [partial(lambda f, xs: [f(x) for x in xs], *each[:2]) for each in contenders.values()]
    times = best_times(*runs, rounds=OPTIONS.rounds)
    speeds = [each[2] / time for each, time in zip(contenders.values(), times, strict=True)]
    counts = token_counts(counted)
    for (name, (step, batches, _)), speed in zip(contenders.items(), speeds, strict=True):
        peak = f"{peak_megabytes(partial(step, batches[0])):,.0f} MB" if OPTIONS.memory else ""
        limit = f"{counts['padded'] / counts['computed']:.2f}x" if name == "unpad" else ""
        row(job, name, f"{speed / speeds[0]:.2f}x", limit, peak)


def size_of(batches):
    return sum(len(each) for batch in batches for each in rows_of(batch))


def tokenizer():
    return hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="!")


def config(kind, **options):
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return kind(tempfile.gettempdir(), bf16=False, gradient_checkpointing=False, **quiet | options)


def reward():
    def step(model, batch):
        chosen, rejected = model(**PAD(samples(rows_of(batch)))).logits.view(-1, 2).T
        torch.nn.functional.softplus(rejected - chosen).mean().backward()
        model.zero_grad()

    models = variants(llama(hf.AutoModelForSequenceClassification, num_labels=1))
    on_pairs("a reward model", {name: partial(step, m) for name, m in models.items()}, models)


def dpo():
    def step(trainer, batch):
        keys = "prompt_ids", "chosen_ids", "rejected_ids"
        inputs = trainer.data_collator([dict(zip(keys, each, strict=True)) for each in batch])
        trainer.compute_loss(trainer.model, inputs).backward()
        trainer.model.zero_grad()

    data = datasets.Dataset.from_dict({"prompt": ["a"], "chosen": [" b"], "rejected": [" c"]})
    trainers = {
        name: trl.DPOTrainer(
            m, copy.deepcopy(m), config(trl.DPOConfig), None, data, processing_class=tokenizer()
        )
        for name, m in variants(llama(hf.AutoModelForCausalLM, 8)).items()
    }
    on_pairs("DPOTrainer", {name: partial(step, t) for name, t in trainers.items()}, trainers)


def on_pairs(job, steps, counted):
    pairs = prefixes("hh_pairs")
    batches, similar = drawn(pairs, 8), grouped(pairs, 8, longest)
    contenders = {name: (step, batches, size_of(batches)) for name, step in steps.items()}
    contenders["length grouping"] = steps["padded"], similar, size_of(similar)
    compare(job, contenders, counted["unpad"])


def scalar_head(model, collate, trains, batch):
    inputs = collate(samples(rows_of(batch)))
    with torch.set_grad_enabled(trains):
        scores = model(**inputs).last_hidden_state @ torch.ones(model.config.hidden_size)
    if trains:
        (scores * inputs.get("attention_mask", 1)).sum().backward()
        model.zero_grad()


def with_scalar_head(job, batches, trains, layers):
    models, size = variants(llama(layers=layers)), size_of(batches)
    steps = {name: partial(scalar_head, m, PAD, trains) for name, m in models.items()}
    steps["Packs"] = partial(scalar_head, with_packed_attention(models["padded"]), PACK, trains)
    compare(job, {name: (step, batches, size) for name, step in steps.items()}, models["unpad"])


def solutions():
    with_scalar_head("GSM8K solutions", drawn(prefixes("gsm8k_solutions"), 4), True, 4)


def choices():
    lengths = np.random.default_rng(0).integers([40, 4, 4, 4, 4], [41, 9, 9, 9, 9], (400, 5))
    groups = [[[*range(1, 281), *question], *owns] for question, *owns in groups_of(lengths)]
    with_scalar_head("scoring choices", drawn(groups, 4), False, 8)


def banking():
    lines = (OPTIONS.folder / "banking77.tsv").read_text().splitlines()
    return [line.split("\t") for line in np.random.default_rng(0).permutation(lines).tolist()]


def embeddings():
    def step(model, features):
        MultipleNegativesRankingLoss(model)([dict(each) for each in features], None).backward()
        model.zero_grad()

    def contender(model, batches):
        features = [
            [plain.preprocess(list(texts)) for texts in zip(*b, strict=True)] for b in batches
        ]
        size = sum(int(each["attention_mask"].sum()) for pair in features for each in pair)
        return partial(step, model), features, size

    plain = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
    texts = [text for _, text in banking()]
    pairs, ours = list(zip(texts[::2], texts[1::2], strict=False)), unpad(copy.deepcopy(plain))
    similar = grouped(pairs, 64, lambda pair: max(map(len, pair)), 2)
    contenders = {"padded": contender(plain, drawn(pairs, 64, 2))}
    contenders["unpad"] = contender(ours, drawn(pairs, 64, 2))
    contenders["length grouping (other negatives)"] = contender(plain, similar)
    compare("MultipleNegativesRankingLoss", contenders, ours)


def language():
    def step(model, batch):
        model(**batch).loss.backward()
        model.zero_grad()

    def contender(model, collate, batches):
        size = sum(len(each) for batch in batches for each in batch)
        return partial(step, model), [collate(samples(each)) for each in batches], size

    plain = hf.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", use_cache=False
    ).train()
    rows, ours = (
        tokenizer()([text for _, text in banking()])["input_ids"],
        unpad(copy.deepcopy(plain)),
    )
    pad, pack = (default_collator(policy, 0, True) for policy in (Budget(1), Packs(1)))
    contenders = {
        "padded": contender(plain, pad, drawn(rows, 32, 2)),
        "unpad": contender(ours, pad, drawn(rows, 32, 2)),
        "length grouping": contender(plain, pad, grouped(rows, 32, len, 2)),
        "padding_free": contender(plain, hf.DataCollatorWithFlattening(), drawn(rows, 32, 2)),
        "Packs": contender(with_packed_attention(plain), pack, drawn(rows, 32, 2)),
    }
    compare("distilgpt2", contenders, ours)


def grpo(vocabulary=49152):
    """Time whole steps of four micro-batches of 8 rows. Completions are given, not generated."""
    groups = prefixes("gsm8k_solutions")[:8]
    groups = [[[1 + token % (vocabulary - 1) for token in part] for part in g] for g in groups]

    def rollouts(prompts, _):
        chosen = [(groups[int(prompt)], 1 + i % 4) for i, prompt in enumerate(prompts)]
        ids = {"prompt_ids": [g[0] for g, _ in chosen], "completion_ids": [g[i] for g, i in chosen]}
        return ids | {"logprobs": None}

    def trainer(**options):
        sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "max_steps": 1}
        made = trl.GRPOTrainer(
            llama(hf.AutoModelForCausalLM, 8, vocab_size=vocabulary),
            lambda completion_ids, **_: [float(len(each)) for each in completion_ids],
            config(trl.GRPOConfig, num_generations=4, **sizes | options),
            datasets.Dataset.from_dict({"prompt": list(map(str, range(8)))}),
            processing_class=tokenizer(),
            peft_config=LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05),
            rollout_func=rollouts,
        )
        made.remove_callback(hf.PrinterCallback)
        return made

    trainers = {"padded": trainer(), "unpad, at TRL's defaults": unpad(trainer())}
    trainers["unpad"] = unpad(trainer(steps_per_generation=1, disable_dropout=True))
    contenders = {name: (type(each).train, [each], 1) for name, each in trainers.items()}
    compare(f"GRPOTrainer, {vocabulary:,} words", contenders, trainers["unpad"])


def grpo_with_a_small_head():
    """On a CPU, TRL's head scores the padding too, which hides what the layers save."""
    grpo(2048)


def nothing_to_save():
    model, batches = llama(), drawn(groups_of(np.tile([0, 128], (400, 1))), 8)
    models = {"padded": model, "unpad": unpad(copy.deepcopy(model))}
    contenders = {
        name: (partial(scalar_head, m, PAD, True), batches, 1) for name, m in models.items()
    }
    compare("nothing to save", contenders, models["unpad"])


def distinct_tokens():
    header("Tokens computed", "set", "real over distinct", "computed over distinct")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    for name, size in (("hh_pairs", 8), ("gsm8k_solutions", 4), ("tau_airline", 1)):
        model, groups = unpad(llama(layers=1, num_key_value_heads=1, **sizes)), prefixes(name)
        for start in range(0, len(groups), size):
            scalar_head(model, PAD, False, groups[start : start + size])
        counts, distinct = token_counts(model), sum(len(each) for g in groups for each in g)
        row(name, *(f"{counts[key] / distinct:.3f}" for key in ("real", "computed")))


def growth():
    """Beside the plain model, since attention itself grows faster than a row's length."""
    plain, rows = llama(layers=2), []
    lengths = np.loadtxt(OPTIONS.folder / "prefixes/gsm8k_solutions.txt", int)[:1]
    jobs = [groups_of(each) for each in (lengths, lengths.repeat(10, 0), lengths * 10)]
    for name, model in (("padded", plain), ("unpad", unpad(copy.deepcopy(plain)))):
        model.embed_tokens.requires_grad_(False)  # its gradient is of one size for any job
        runs = [partial(scalar_head, model, PAD, True, job) for job in jobs]
        costs = best_times(*runs, rounds=OPTIONS.rounds), list(map(peak_megabytes, runs))
        rows.append([name, *(f"{each[i] / each[0]:.1f}x" for i in (1, 2) for each in costs)])
    header("Growth", "", "10x rows: time", "memory", "10x length: time", "memory")
    for cells in rows:
        row(*cells)


JOBS = reward, dpo, solutions, choices, embeddings, language, grpo, grpo_with_a_small_head
JOBS = {each.__name__: each for each in (*JOBS, nothing_to_save, distinct_tokens, growth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=JOBS)
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    OPTIONS = parser.parse_args()
    os.environ["KINETO_LOG_LEVEL"] = "6"
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    header("Speed against padded batches", "job", "way", "speed", "limit", "first batch's peak")
    for name in OPTIONS.jobs:
        JOBS[name]()
