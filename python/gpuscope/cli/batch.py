"""`gpuscope batch`."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gpuscope
from gpuscope._common.sanitize import say
from gpuscope.cli import BAD_INPUT, _destination, _input, _output
from gpuscope.cli._limits import apply_limits
from gpuscope.cli._progress import progress_bar
from gpuscope.reports.section import Section

_CONNECT_S = 15
_COLUMNS = {
    "trace": "trace",
    "span_ns": "length",
    "busy_ns": "GPU busy",
    "kernel_count": "kernels",
    "peak_allocated_bytes": "peak memory",
    "energy_j": "energy",
    "warning_count": "warnings",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("traces", nargs="+", metavar="PATH", help="files, folders or globs")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FOLDER",
        help="where the Parquet tables go; give the same one again to resume",
    )
    _destination.add_force(parser)
    parser.add_argument(
        "--scheduler",
        metavar="ADDRESS",
        help="run on this Dask scheduler: its address, or its scheduler file",
    )
    _input.add_loading(parser)
    _output.add_arguments(parser)


@contextmanager
def _client(scheduler: str | None) -> Iterator[Any]:
    if scheduler is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise gpuscope.UsageError(
            "--scheduler needs Dask: install gpuscope's `dask` extra"
        ) from None
    try:
        if scheduler.endswith(".json"):
            # Dask would wait for ever for the file to appear.
            open(scheduler).close()
            client = Client(scheduler_file=scheduler, timeout=_CONNECT_S)
        else:
            client = Client(scheduler, timeout=_CONNECT_S)
    except (OSError, ValueError) as error:
        raise gpuscope.UsageError(f"cannot reach the Dask scheduler {scheduler}: {error}") from None
    with client:
        yield client


def run(args: argparse.Namespace) -> int:
    apply_limits(args)
    options = {"timezone": args.timezone, "interval_ms": args.interval_ms}
    # The bar counts traces here, so the passes within each must not move it.
    quiet = gpuscope.watch_progress(lambda done, total: None)
    with _client(args.scheduler) as client, progress_bar() as update, quiet:
        summary = gpuscope.batch(
            args.traces, args.output, client=client, on_trace=update, force=args.force, **options
        )
    errors = summary["error"].drop_nulls()
    note = f"{summary.height - len(errors):,} of {summary.height:,} traces are in {args.output}."
    _output.emit([Section("traces", "Traces", summary, _COLUMNS, 30, (note,))], args)
    for error in errors:
        say(error)
    return BAD_INPUT if len(errors) else 0
