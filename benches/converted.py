"""Analyses a converted trace, against the tools that analyse the same events in their own format.

    python benches/converted.py kineto TRACE.json --peer-python ENV/bin/python
    python benches/converted.py nsys EXPORT.sqlite --nsys PATH/TO/nsys

Use a large input, such as the import benchmarks keep. Times are of whole processes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import common
from import_nsys import totals

import gpuscope

OURS = """
import sys, gpuscope
trace = gpuscope.load(sys.argv[1])
trace.gpu_time()
print(trace.kernel_summary()["count"].sum())
"""
PEER = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
print((analysis.t.get_trace(0)["cat"] == analysis.t.symbol_table.sym_index["kernel"]).sum())
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["kineto", "nsys"])
    parser.add_argument("trace", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--nsys", default="nsys")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    common.require_release_build()
    with tempfile.TemporaryDirectory() as folder:
        native, alone = Path(folder, "trace.bin"), Path(folder, "peer")
        gpuscope.load(args.trace).save(native)
        print(
            f"{args.trace.stat().st_size / 1e6:.0f} MB became {native.stat().st_size / 1e6:.1f} MB"
        )
        if args.peer == "kineto":
            alone.mkdir()
            (alone / args.trace.name).symlink_to(args.trace.absolute())
            commands: dict[str, common.Command] = {
                "HolisticTraceAnalysis": [args.peer_python, "-c", PEER, alone],
                "gpuscope": common.python(OURS, native),
            }
        else:
            stats = [args.nsys, "stats", "-q", "-r", "cuda_gpu_kern_sum", "-f", "csv", args.trace]
            commands = {
                "nsys stats": stats,
                "gpuscope": common.gpuscope("kernels", native, "--format", "csv"),
            }
        peer, ours = common.compare(commands, args.repeats).values()
    if args.peer == "kineto":
        same = peer.stdout.split()[-1] == ours.stdout.split()[-1]
    else:
        wanted = totals(peer.stdout, "Total Time (ns)", "Instances", "Name")
        same = totals(ours.stdout, "total_ns", "count", "name") == wanted
    if not same:
        sys.exit("the two results differ")
    print(f"gpuscope is {peer.seconds / ours.seconds:.0f} times as fast")


if __name__ == "__main__":
    main()
