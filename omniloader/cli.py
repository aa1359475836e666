"""The `omniloader` command."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from importlib.util import find_spec

from omniloader.report._code import File
from omniloader.report._job import Job
from omniloader.report.reading import read_lengths
from omniloader.report.tuning import compare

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
    job = Job.of(
        lengths,
        args.batch_size,
        args.max_tokens,
        args.ranks,
        args.seed,
        args.quadratic,
        args.window,
        args.estimate_from,
    )
    result = compare(job, File(args.file, args.field, args.header))
    if args.plot:
        from omniloader.report._plot import draw

        draw(result, job).savefig(args.plot, dpi=110)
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
        help="whether a table has a row of column names (a message says when to pass this)",
    )
    add(
        "--max-tokens",
        type=number,
        action="append",
        help="also try token budgets and packing with this limit, in the unit of the lengths; "
        "repeat it to give each field its own",
    )
    add("--ranks", type=int, help="also show how long this many ranks wait for each other")
    add(
        "--quadratic",
        type=number,
        metavar="Q",
        help="count attention too: a length n costs n + n**2 / Q; for a transformer, Q is about "
        "6 times the hidden size",
    )
    add("--window", type=int, help="measure a StreamLoader with this window, not the samplers")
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
