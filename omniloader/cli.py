"""The `omniloader` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec

from omniloader.report._sources import read_source
from omniloader.report._workload import Workload
from omniloader.report.tuning import compare

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        _tune(args)
    except (OSError, ValueError, TypeError, ImportError, RuntimeError) as error:
        print(f"omniloader: {error}", file=sys.stderr)
        return 1
    return 0


def _tune(args: argparse.Namespace) -> None:
    if args.plot and find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    lengths, data = read_source(args)
    batches = args.batch_size, args.max_tokens, args.step_size, args.ranks
    workload = Workload(
        lengths, *batches, args.seed, args.quadratic, args.window, args.estimate_from
    )
    result = compare(workload, data)
    if args.plot:
        from omniloader.report._plot import draw

        draw(result, workload).savefig(args.plot, dpi=110)
    print(json.dumps(asdict(result), indent=2) if args.json else result)


def _parser() -> argparse.ArgumentParser:
    def number(text: str) -> float:
        return int(text) if text.isdigit() else float(text)

    parser = argparse.ArgumentParser("omniloader", description="Batching for variable lengths.")
    summary = "Compare batching settings on your data or its lengths, and print a Loader."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("tune", help=summary, description=summary).add_argument
    add(
        "file",
        metavar="FILE",
        help="a path, pattern or URL of a corpus, a token file, a table or a .npy file",
    )
    add("--batch-size", type=int, default=32, help="samples in one rank's batch (default: 32)")
    add(
        "--field",
        action="append",
        help="where the length or the text is: a name, a column's number from 1, a dotted path "
        "such as audio.duration, or end-start; repeat it for several fields",
    )
    add("--tokenizer", metavar="NAME", help="tokenize text or chat messages (needs transformers)")
    add("--dtype", help="the type of a flat token file, such as uint16")
    add("--eos", type=int, help="the token that ends a document")
    add("--decimal", choices=[".", ","], metavar="MARK", help="a table's decimal mark: . or ,")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table has a row of column names (a message says when to pass this)",
    )
    add(
        "--max-tokens",
        type=number,
        action="append",
        help="the limit of a batch, in the unit of the lengths; repeat it for several fields",
    )
    add("--step-size", type=int, help="samples in a step (default: one batch for each rank)")
    add("--ranks", type=int, help="also show how long this many ranks wait for each other")
    add(
        "--quadratic",
        type=number,
        metavar="Q",
        help="count attention too: a length n costs n + n**2 / Q; for a transformer, Q is about "
        "6 times the hidden size",
    )
    add(
        "--window",
        type=int,
        help="measure a stream with this window; only a part of a corpus is then read",
    )
    add(
        "--estimate-from",
        type=int,
        metavar="N",
        help="with more than N lengths, measure a random sample of N (default: 2000000, and "
        "fewer for a stream)",
    )
    add("--seed", type=int, default=0, help="the seed of the measured epochs (default: 0)")
    add("--json", action="store_true", help="print JSON, with shares as fractions")
    add("--plot", metavar="PNG", help="draw the result into this file (needs matplotlib)")
    return parser
