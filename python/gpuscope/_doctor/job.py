"""A program that launches a few known kernels. It needs only the driver, which compiles them.

Given the path of a libcupti, it records them with cupti-python and prints what that saw, as JSON.
"""

import ctypes
import json
import sys
from typing import Any, NamedTuple

from gpuscope.bench._cuda import BLOCK_THREADS, Cuda

CANNOT_LAUNCH = 3
_BUFFER_BYTES = 1 << 20


class Launch(NamedTuple):
    name: str
    grid: list[int]
    block: list[int]
    duration_ns: int


LAUNCHES = [
    Launch(f"spin_{micros}us", [blocks, 1, 1], [BLOCK_THREADS, 1, 1], 1000 * micros)
    for micros, blocks, count in [(50, 2, 30), (200, 3, 20), (500, 4, 10)]
    for _ in range(count)
]

# It watches the GPU's timer, so its duration is known at any clock speed.
_SPIN = """
.visible .entry NAME(.param .u64 duration) {
    .reg .pred %more;
    .reg .u64 %now, %end;
    ld.param.u64 %end, [duration];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
WAIT:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %more, %now, %end;
    @%more bra WAIT;
    ret;
}
"""


def ptx() -> str:
    kernels = (_SPIN.replace("NAME", name) for name in sorted({it.name for it in LAUNCHES}))
    return "\n".join([".version 6.0", ".target sm_50", ".address_size 64", *kernels])


def launch() -> None:
    try:
        cuda = Cuda(ptx())
        for it in LAUNCHES:
            cuda.run(it.name, it.grid[0] * BLOCK_THREADS, it.duration_ns, wait=False)
        cuda.synchronize()
    except RuntimeError as error:
        print(error, file=sys.stderr)
        sys.exit(CANNOT_LAUNCH)


def launch_under_cupti_python(library: str) -> list[Launch]:
    # cupti-python takes the CUPTI that is installed beside it, or else one that is loaded.
    ctypes.CDLL(library)
    from cupti import cupti

    seen: list[Launch] = []

    def completed(records: list[Any]) -> None:
        for it in records:
            grid, block = [it.grid_x, it.grid_y, it.grid_z], [it.block_x, it.block_y, it.block_z]
            seen.append(Launch(it.name, grid, block, it.end - it.start))

    cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), completed)
    cupti.activity_enable(cupti.ActivityKind.CONCURRENT_KERNEL)
    launch()
    cupti.activity_flush_all(1)
    cupti.activity_disable(cupti.ActivityKind.CONCURRENT_KERNEL)
    return seen


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(launch_under_cupti_python(sys.argv[1]), default=int))
    else:
        launch()
