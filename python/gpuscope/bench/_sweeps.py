"""The micro-benchmarks that find a GPU's roofs. They need only the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial

from gpuscope.bench._cuda import Cuda
from gpuscope.bench._timing import Workload

# Three of these are far larger than any L2 cache, and fit on a GPU of 2 GiB.
_ARRAY_BYTES = 512 << 20
# Of the triad in a repeat, so that waiting for the GPU is a small part of it.
_PASSES = 4
_FMAS = {"float32": 2**36, "float64": 2**35}
# Independent values in a thread, which hide an FMA's latency, and their steps in one trip.
_CHAINS, _STEPS = 8, 32


def _kernel(name: str, body: str) -> str:
    """A kernel of `data` and `count`, that knows its thread's number and how many there are."""
    return f"""
    .visible .entry {name}(.param .u64 data, .param .u64 count) {{
        .reg .pred %more;
        .reg .u32 %thread, %threads, %block, %width, %bits;
        .reg .u64 %data, %count, %at, %stride, %address;
        .reg .f32 %f32_<{_CHAINS}>;
        .reg .f64 %f64_<{_CHAINS}>;
        ld.param.u64 %data, [data];
        cvta.to.global.u64 %data, %data;
        ld.param.u64 %count, [count];
        mov.u32 %thread, %tid.x;
        mov.u32 %block, %ctaid.x;
        mov.u32 %width, %ntid.x;
        mov.u32 %threads, %nctaid.x;
        mad.lo.u32 %thread, %block, %width, %thread;
        mul.lo.u32 %threads, %threads, %width;
        {body}
        ret;
    }}"""


def _over_bytes(name: str, step_bytes: int, body: str) -> str:
    """Runs `body` at each `%address` in the first `count` bytes."""
    loop = f"""
        mul.wide.u32 %at, %thread, {step_bytes};
        mul.wide.u32 %stride, %threads, {step_bytes};
    NEXT:
        add.u64 %address, %data, %at;
        {body}
        add.u64 %at, %at, %stride;
        setp.lt.u64 %more, %at, %count;
        @%more bra NEXT;"""
    return _kernel(name, loop)


# Moving zeros takes less energy than moving real data. These are hashes, as floats from 1 to 2.
_SCRAMBLE = """
        cvt.u32.u64 %bits, %at;
        mul.lo.u32 %bits, %bits, 2654435761;
        mul.lo.u32 %bits, %bits, %bits;
        shr.u32 %bits, %bits, 9;
        or.b32 %bits, %bits, 0x3f800000;
        st.global.u32 [%address], %bits;"""

_TRIAD = f"""
        ld.global.v4.f32 {{%f32_0, %f32_1, %f32_2, %f32_3}}, [%address + {_ARRAY_BYTES}];
        ld.global.v4.f32 {{%f32_4, %f32_5, %f32_6, %f32_7}}, [%address + {2 * _ARRAY_BYTES}];
        {" ".join(f"fma.rn.f32 %f32_{n}, %f32_{n + 4}, 0.3, %f32_{n};" for n in range(4))}
        st.global.v4.f32 [%address], {{%f32_0, %f32_1, %f32_2, %f32_3}};"""


def _fma_kernel(precision: str) -> str:
    """x² - 1.875 is chaotic and stays within ±2, so every bit keeps changing."""
    kind = f"f{precision[-2:]}"
    chains = [f"%{kind}_{n}" for n in range(_CHAINS)]
    start = (
        f"cvt.rn.{kind}.u32 {x}, %thread; fma.rn.{kind} {x}, {x}, 1e-8, 0.{n + 1};"
        for n, x in enumerate(chains)
    )
    body = f"""
        {" ".join(start)}
    NEXT:
        .pragma "nounroll";
        {" ".join(f"fma.rn.{kind} {x}, {x}, {x}, -1.875;" for x in chains * _STEPS)}
        sub.u64 %count, %count, 1;
        setp.ne.u64 %more, %count, 0;
        @%more bra NEXT;
        {" ".join(f"add.{kind} {chains[0]}, {chains[0]}, {x};" for x in chains[1:])}
        mad.wide.u32 %address, %thread, 8, %data;
        st.global.{kind} [%address], {chains[0]};"""
    return _kernel(f"fma_{precision}", body)


def ptx() -> str:
    kernels = [_over_bytes("scramble", 4, _SCRAMBLE), _over_bytes("triad", 16, _TRIAD)]
    header = [".version 6.0", ".target sm_50", ".address_size 64"]
    return "\n".join([*header, *kernels, *map(_fma_kernel, _FMAS), ""])


@cache
def _cuda() -> Cuda:
    return Cuda(ptx())


@contextmanager
def bandwidth(threads: int) -> Iterator[Workload]:
    size = 3 * _ARRAY_BYTES
    with _cuda().allocated(size) as data:
        _cuda().run("scramble", 2**20, data, size)
        run = partial(_cuda().run, "triad", threads, data, _ARRAY_BYTES, times=_PASSES)
        yield Workload(run, lambda: size, moved_bytes=_PASSES * size)


@contextmanager
def fma(precision: str, threads: int) -> Iterator[Workload]:
    trips = _FMAS[precision] // (threads * _CHAINS * _STEPS)
    with _cuda().allocated(8 * threads) as sums:
        run = partial(_cuda().run, f"fma_{precision}", threads, sums, trips)
        yield Workload(run, lambda: 8 * threads, flops=2 * _FMAS[precision])
