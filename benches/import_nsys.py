"""Summarises 3 million kernels straight from a SQLite export, against `nsys stats`.

    python benches/import_nsys.py EXPORT.sqlite --nsys PATH/TO/nsys

The given real export's kernels, copies and API calls are played again and again.
"""

import argparse
import csv
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import common

TABLES = [f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "RUNTIME", "MEMCPY", "MEMSET")]


def repeat(source: Path, target: Path, kernels: int) -> None:
    shutil.copyfile(source, target)
    with closing(sqlite3.connect(target)) as database, database:
        database.execute("PRAGMA journal_mode = OFF")
        sql = f"SELECT count(*), max(end) - min(start) FROM {TABLES[0]}"
        count, span_ns = database.execute(sql).fetchone()
        moved = {
            "start": f"start + n * {2 * span_ns}",
            # Durations vary a little, as they would in a real run.
            "end": f"end + n * {2 * span_ns} + n * 7919 % 512",
            "correlationId": "correlationId + n * 100000",
        }
        for table in TABLES:
            if columns := [row[1] for row in database.execute(f"PRAGMA table_info({table})")]:
                database.execute(
                    f"WITH copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT ?) "
                    f"INSERT INTO {table} SELECT {', '.join(moved.get(c, c) for c in columns)} "
                    f"FROM copies CROSS JOIN {table}",
                    [kernels // count],
                )
                print(table, f"{database.execute(f'SELECT count(*) FROM {table}').fetchone()[0]:,}")


def totals(output: str, *columns: str) -> list[list[str]]:
    lines = output.splitlines()
    header = next(at for at, line in enumerate(lines) if columns[0] in line)
    return sorted([row[column] for column in columns] for row in csv.DictReader(lines[header:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--nsys", default="nsys")
    parser.add_argument("--kernels", type=int, default=3_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="where to keep the large export between runs")
    args = parser.parse_args()
    common.require_release_build()
    with tempfile.TemporaryDirectory() as folder:
        path = args.keep or Path(folder, "large.sqlite")
        if not path.exists():
            repeat(args.export, path, args.kernels)
        print(f"{path.stat().st_size / 1e6:.0f} MB")
        commands: dict[str, common.Command] = {
            "nsys stats": [args.nsys, "stats", "-q", "-r", "cuda_gpu_kern_sum", "-f", "csv", path],
            "gpuscope kernels": common.gpuscope("kernels", path, "--format", "csv"),
        }
        peer, ours = common.compare(commands, args.repeats).values()
    wanted = totals(peer.stdout, "Total Time (ns)", "Instances", "Name")
    if totals(ours.stdout, "total_ns", "count", "name") != wanted:
        sys.exit("the two summaries differ")
    print(f"gpuscope is {peer.seconds / ours.seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
