"""`gpuscope doctor`."""

import argparse
import textwrap

from gpuscope._doctor import checks as _doctor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=["table", "json", "csv", "markdown"], default="table")


def run(args: argparse.Namespace) -> int:
    checks = _doctor.checks()
    if args.format != "table":
        _emit(checks, args.format)
        return 0
    # Plain text, so that it works on a GPU node that has nothing but the recorder.
    for check in checks:
        print(f"{'ok' if check.ok else 'NO'}  {check.subject:<12} {check.detail}")
        if check.advice:
            print(textwrap.indent(textwrap.fill(check.advice, 80), " " * 17))
    print(f"\n{_doctor.verdict(checks)}")
    return 0


def _emit(checks: list[_doctor.Check], format: str) -> None:
    import polars as pl

    from gpuscope.cli import _output
    from gpuscope.reports.section import Section

    schema = {"subject": str, "ok": bool, "detail": str, "advice": str}
    section = Section("checks", "Checks", pl.DataFrame(checks, schema, orient="row"))
    _output.emit([section], argparse.Namespace(format=format, top=0, section=None))
