"""The first thing to run on a GPU: checks in bfloat16, then a Llama of 1B parameters, timed.

It downloads nothing, and is sized for one GPU of 40 GB. A check that fails does not stop the
others. With `--tiny` it runs the same code on a small model, on the CPU if there is no GPU.
"""

import argparse
import copy
import gc
import sys
import time
import traceback
import warnings
from functools import partial

import numpy as np
import torch
import transformers as hf
from common import header, row
from torch.nn.functional import scaled_dot_product_attention

from omniloader import Budget, Loader, PackedCollator, Packs, packed_attention
from omniloader.collate.default import default_collator
from omniloader.integrations.transformers import token_counts, unpad, use_packed_attention

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAD, PACK = (default_collator(policy, 0, True) for policy in (Budget(1), Packs(1)))
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}
LARGE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LARGE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32000}


def model_of(kind="mistral", attention="sdpa", **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, pad_token_id=0, use_cache=False, **options)
    with DEVICE:
        return hf.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation=attention
        ).train()


def pairs(count, median, seed=0):
    """Return samples in pairs with a common prompt, whose lengths have a long tail."""
    rng = np.random.default_rng(seed)
    lengths = rng.lognormal(np.log(median / 2), 0.7, (count // 2, 3)).clip(4, 2 * median)
    parts = [[rng.integers(1, 512, int(n)).tolist() for n in each] for each in lengths]
    return [{"input_ids": prompt + own} for prompt, *owns in parts for own in owns]


def moved(batch):
    return {key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in batch.items()}


def assert_near(actual, expected):
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < 0.04, f"it is {error:.1%} off"


def gradient(model, batches):
    model.zero_grad()
    for batch, weight in batches:
        (model(**moved(batch)).loss * weight).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


def check_attention(compile, size, causal):
    lengths = [len(each["input_ids"]) for each in pairs(40, 24)]
    q, k, v = torch.randn(3, 1, 2, sum(lengths), size, device=DEVICE).bfloat16().requires_grad_()
    boundaries, weights = torch.tensor([0, *np.cumsum(lengths)]), torch.randn_like(q)
    parts = zip(*(x.float().split(lengths, 2) for x in (q, k, v)), strict=True)
    expected = torch.cat([scaled_dot_product_attention(*x, is_causal=causal) for x in parts], 2)
    attend = partial(compile(packed_attention), q, k, v, boundaries, causal=causal)
    outputs = [[x, *torch.autograd.grad(x, (q, k, v), weights)] for x in (attend(), expected)]
    assert_near(*map(torch.cat, outputs))
    dropped = attend(dropout=0.1).float()  # it is linear in v, if both passes drop alike
    assert_near(
        (torch.autograd.grad(dropped, v, dropped)[0].float() * v).sum(), dropped.square().sum()
    )


def check_packs(compile, window):
    plain = model_of(sliding_window=window, initializer_range=0.05, **SMALL)
    use_packed_attention(model := copy.deepcopy(plain))
    model = compile(model)
    for seed in range(3):  # other boundaries each time, which a CUDA graph must not replay
        samples = pairs(8, 32, seed)
        pack = PackedCollator(pad_to=1024)(samples)
        assert_near(gradient(model, [(pack, 1)]), gradient(plain, [(PAD(samples), 1)]))


def check_unpad(compile, window):
    plain = model_of(sliding_window=window, initializer_range=0.05, **SMALL)
    model = compile(unpad(copy.deepcopy(plain)))
    for seed in range(3):
        batch = [(PAD(pairs(8, 32, seed)), 1)]
        assert_near(gradient(model, batch), gradient(plain, batch))
    assert token_counts(model)["computed"] < token_counts(model)["real"]


def check_steps():
    model, samples = unpad(model_of(**SMALL)), pairs(32, 32)
    for policy in (Budget(256), Packs(256)):
        loader = Loader(samples, policy, step_size=32, pad_id=0, causal=True, device=DEVICE)
        (step,) = loader.steps(mean_over="next_tokens", model=model)
        assert_near(gradient(model, step), gradient(model, [(PAD(samples), 1)]))


@torch.no_grad()
def check_map():
    model, samples = unpad(model_of(**SMALL)).eval(), pairs(32, 32)
    loader = Loader(samples, Budget(256), pad_id=0, device=DEVICE)
    outputs = loader.map(lambda batch: model(**batch).logits, per_token=True)
    alone = [model(**moved(PAD([sample]))).logits[0].cpu() for sample in samples]
    assert_near(torch.cat(list(outputs)).cpu(), torch.cat(alone))


def check_pinned_memory():
    for workers in (0, 2):
        loader = Loader(
            pairs(32, 32), Packs(256), causal=True, num_workers=workers, pin_memory=True
        )
        assert {batch["input_ids"].is_pinned() for batch in loader} == {DEVICE.type == "cuda"}


def checks(tiny):
    ways = {"eager": lambda f: f, "compiled": torch.compile}
    if tiny:  # generating code would take minutes
        ways["compiled"] = partial(torch.compile, backend="aot_eager")
    for way, compile in ways.items():
        for size, causal in ((64, True), (64, False), (256, True)):
            name = f"{'causal ' * causal}attention with heads of {size}, {way}"
            yield name, partial(check_attention, compile, size, causal)
        for window in (None, 16) if way == "eager" else (16,):
            yield f"packs with a window of {window}, {way}", partial(check_packs, compile, window)
            yield f"trees with a window of {window}, {way}", partial(check_unpad, compile, window)
    if DEVICE.type == "cuda":
        graphs = partial(torch.compile, mode="reduce-overhead")
        yield "packs in CUDA graphs", partial(check_packs, graphs, None)
    yield from {"steps": check_steps, "map": check_map, "pinning": check_pinned_memory}.items()


def speed(model, batches):
    """Return the seconds for a forward and a backward pass over the batches, and the peak bytes."""
    batches, gpu = list(map(moved, batches)), DEVICE.type == "cuda"
    for timed in (batches[:2], batches):
        if gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        for batch in timed:
            model(**batch).loss.backward()
            model.zero_grad()
    if gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() if gpu else 0


def timing(tiny):
    samples = pairs(*(32, 32) if tiny else (512, 256))
    batches, by_length = (
        [each[i : i + 16] for i in range(0, len(each), 16)]
        for each in (samples, sorted(samples, key=lambda sample: len(sample["input_ids"])))
    )
    padded = list(map(PAD, batches))
    flatten = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    flash = "flash_attention_2" if hf.utils.is_flash_attn_2_available() else "sdpa"
    dropout = {"attention_dropout": 0.1}  # with it, padded groups replace the variable-length call
    ways = {  # the batches, what is done to the model, and its options
        "padded": (padded, None, {}),
        "length grouping": (list(map(PAD, by_length)), None, {}),
        f"padding_free, {flash}": (list(map(flatten, batches)), None, {"attention": flash}),
        "Packs": (list(map(PACK, batches)), use_packed_attention, {}),
        "unpad, sharing nothing": (padded, partial(unpad, share_prefixes=False), {}),
        "unpad, with dropout": (padded, unpad, dropout),
        "unpad": (padded, unpad, {}),
    }
    header("Forward and backward, 16 rows a batch", "way", "speed", "limit in tokens", "peak")
    places, times = sum(batch["input_ids"].numel() for batch in padded), []
    for name, (inputs, change, options) in ways.items():
        model = model_of("llama", **(SMALL if tiny else LARGE) | options)
        if change:
            change(model)
        seconds, peak = speed(model, inputs)
        times.append(seconds)
        limit = places / sum(batch["input_ids"].numel() for batch in inputs)
        if name.startswith("unpad"):
            limit = token_counts(model)["padded"] / token_counts(model)["computed"]
        row(name, f"{times[0] / seconds:.2f}x", f"{limit:.2f}x", f"{peak / 1e9:.1f} GB")
        del model
        gc.collect()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny, failures = parser.parse_args().tiny, 0
    if DEVICE.type == "cpu" and not tiny:
        parser.error("there is no GPU; pass --tiny to run on the CPU")
    warnings.simplefilter("ignore")
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "a CPU"
    header(f"Checks on {device}, with torch {torch.__version__}", "check", "result", "seconds")
    for name, check in checks(tiny):
        start, result = time.perf_counter(), "passed"
        torch.compiler.reset()
        try:
            check()
        except Exception:
            failures, result = failures + 1, "FAILED"
            traceback.print_exc()
        row(name, result, f"{time.perf_counter() - start:.0f}")
    timing(tiny)
    sys.exit(f"{failures} checks failed" if failures else 0)
