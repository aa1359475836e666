"""The `omniloader` command."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec

from omniloader.report.reading import read_lengths
from omniloader.report.tuning import tune

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        _tune(args)
    except OSError as error:
        problem = f"{error.filename or args.file}: {error.strerror or error}"
    except (ValueError, ImportError) as error:
        problem = str(error)
    else:
        return 0
    print(f"omniloader: {problem}", file=sys.stderr)
    return 1


def _tune(args: argparse.Namespace) -> None:
    if args.plot and find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        lengths = read_lengths(args.file, args.field, header=args.header)
    for doubt in doubts:
        print(f"omniloader: warning: {args.file}: {doubt.message}", file=sys.stderr)
    result = tune(
        lengths, args.batch_size, max_tokens=args.max_tokens, ranks=args.ranks, seed=args.seed
    )
    if args.plot:
        from omniloader.report._plot import draw

        draw(result, lengths, args.seed).savefig(args.plot, dpi=110)
    print(json.dumps(asdict(result), indent=2) if args.json else result)


def _parser() -> argparse.ArgumentParser:
    def number(text: str) -> float:
        return int(text) if text.isdigit() else float(text)

    parser = argparse.ArgumentParser("omniloader", description="Batching for variable lengths.")
    summary = "Compare batching settings on a file of lengths, and recommend one."
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("tune", help=summary, description=summary).add_argument
    add("file", metavar="FILE", help="a table, .json, .jsonl, .npy or .parquet; text may be .gz")
    add("--batch-size", type=int, default=32, help="samples in one rank's batch (default: 32)")
    add(
        "--field",
        action="append",
        help="where the length is: a name, a column's number from 1, a dotted path such as "
        "audio.duration, or end-start; repeat it for several fields",
    )
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table has a row of column names (needed only if an error asks)",
    )
    add("--max-tokens", type=number, help="also try budgets and packing with this limit")
    add("--ranks", type=int, help="also show how long this many ranks wait for each other")
    add("--seed", type=int, default=0, help="seeds the epochs that are measured (default: 0)")
    add("--json", action="store_true", help="print JSON, with shares as fractions")
    add("--plot", metavar="PNG", help="draw the result into this file (needs matplotlib)")
    return parser
