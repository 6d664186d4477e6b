"""What `--accesses` assumes of NVIDIA's interfaces and machine code, against their own."""

import ctypes
import re

import pytest
from test_standin_layouts import HEADERS, SOURCE, check, constants, header, newest_with
from touched import operations

pytestmark = pytest.mark.skipif(not HEADERS, reason="GPUSCOPE_TEST_NVIDIA names no headers")

CALLS = re.findall(
    r"(cu\w+) \[([\d, ]+)\](?: stream (\d))? =>", (SOURCE / "sources/accesses/call.rs").read_text()
)


@pytest.mark.parametrize("name", ["cupti_driver_cbid.h", "sanitizer_driver_cbid.h"])
def test_the_ids_of_calls(name):
    text = header(newest_with(name), name).read_text()
    names = {int(number): call for call, number in re.findall(r"_(cu[A-Z]\w+)\s*= (\d+)", text)}
    assert len(CALLS) > 60
    for call, ids, _ in CALLS:
        usual, *twins = (names[int(each)] for each in ids.split(","))
        assert re.fullmatch(f"{call}(_v2)?", usual)
        assert all(re.fullmatch(f"{usual}_pt(sz|ds)", twin) for twin in twins)
        assert twins or not {f"{usual}_ptsz", f"{usual}_ptds"} & {*names.values()}


def test_the_places_of_arguments():
    release = newest_with("generated_cuda_meta.h")
    text = header(release, "cupti_driver_cbid.h").read_text()
    facts = []
    for _, ids, stream in CALLS:
        call = re.search(rf"_(cu[A-Z]\w+)\s*= {ids.split(',')[-1].strip()},", text)[1]
        facts += [f"offsetof({call}_params, hStream) == {stream} * 8"] * bool(stream)
    words = {
        "cuLaunchKernel_params": {"gridDimX": 1, "kernelParams": 6, "extra": 7},
        "cuLaunchKernelEx_params": {"f": 1, "kernelParams": 2, "extra": 3},
        "CUlaunchConfig": {"gridDimX": 0, "hStream": 4},
        "CUDA_RESOURCE_DESC": {"res.linear.devPtr": 1, "res.pitch2D.devPtr": 1},
        "CUDA_MEMCPY2D": {"srcMemoryType": 2, "srcPitch": 6, "dstXInBytes": 7, "Height": 15},
    }
    for volume in ("CUDA_MEMCPY3D", "CUDA_MEMCPY3D_PEER"):
        words[volume] = {"srcMemoryType": 4, "srcPitch": 9, "dstXInBytes": 11, "Depth": 24}
    for struct, fields in words.items():
        facts += [f"offsetof({struct}, {field}) == {at} * 8" for field, at in fields.items()]
    ours = {}
    for file in ("driver", "kernel", "memory", "transfer", "patching/context", "patching/slot"):
        ours |= constants(f"sources/accesses/{file}.rs")
    for name, value in ours.items():
        if re.match("ERROR_|STREAM_|POINTER_|MEMORYTYPE_|RESOURCE_|MEMHOSTALLOC_", name):
            facts.append(f"{'CUDA' if name.startswith('ERROR') else 'CU'}_{name} == {value}")
    check(release, "cupti.h", facts)


def test_the_sanitizer_api():
    ids = constants("sources/accesses/patching/sanitizer.rs", "id")
    facts = [f"SANITIZER_{name} == {value}" for name, value in ids.items()]
    offsets = {
        "CallbackData": {"functionParams": 16, "functionReturnValue": 24, "symbolName": 32},
        "ResourceContextData": {"device": 8},
        "ResourceModuleData": {"module": 8, "cubinSize": 16, "pCubin": 24},
        "LaunchData": {"hStream": 16, "module": 24, "functionName": 40, "hLaunch": 96},
        "GraphNodeLaunchData": {"nodeType": 24, "launchData": 32},
    }
    for struct, fields in offsets.items():
        facts += [f"offsetof(Sanitizer_{struct}, {field}) == {at}" for field, at in fields.items()]
    flags = {"READ": 1, "WRITE": 2, "PREFETCH": 8}
    facts += [f"SANITIZER_MEMORY_DEVICE_FLAG_{name} == {value}" for name, value in flags.items()]
    check(newest_with("sanitizer.h"), "sanitizer.h", facts)


@pytest.fixture(scope="module")
def nvrtc():
    return header(newest_with("nvrtc.h"), "nvrtc.h").parent.parent / "lib/libnvrtc.so.13"


@pytest.mark.parametrize("level", ["objects", "addresses"])
def test_the_real_compiler_builds_the_patch(record, nvrtc, tmp_path, level):
    cache = {"GPUSCOPE_NO_CACHE": "", "GPUSCOPE_CACHE_DIR": tmp_path}
    record(level, 'launch("plain")', GPUSCOPE_NVRTC=nvrtc, **cache)
    [patch] = (tmp_path / "patches").iterdir()
    hooks = re.findall(r'c"(\w+)"', (SOURCE / "sources/accesses/patching/modules.rs").read_text())
    assert len(hooks) == 5
    assert all(f".text.{hook}\0".encode() in patch.read_bytes() for hook in hooks)


LOADS = ".shared::cluster.global.mbarrier::complete_tx::bytes [%1], "
INSTRUCTIONS = {
    "plain": "st.global.b32 [%0], %1",
    "prefetch": "prefetch.tensormap [%0]",
    "fence": "fence.proxy.tensormap::generic.acquire.gpu [%0], 128",
    "bulk_load": f"cp.async.bulk{LOADS}[%0], %1, [%1]",
    "bulk_reduce": "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%0], [%1], %1",
    "map_load": f"cp.async.bulk.tensor.1d{LOADS}[%0, {{%1}}], [%1]",
    "map_store": "cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [%0, {%1}], [%1]",
    "map_reduce": "cp.reduce.async.bulk.tensor.1d.global.shared::cta.add.bulk_group [%0,{%1}],[%1]",
}


@pytest.mark.parametrize("architecture", ["90a", "100a", "120"])
def test_instructions_that_no_patch_sees_are_found(record, nvrtc, tmp_path, architecture):
    source = "".join(
        f'extern "C" __global__ void {name}(long p, int x) {{ asm("{text};" :: "l"(p), "r"(x)); }}'
        for name, text in INSTRUCTIONS.items()
    )
    for builtins in nvrtc.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    compiler, program, size = ctypes.CDLL(nvrtc), ctypes.c_void_p(), ctypes.c_size_t()
    compiler.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(f"-arch=sm_{architecture}".encode())
    assert compiler.nvrtcCompileProgram(program, 1, options) == 0
    compiler.nvrtcGetCUBINSize(program, ctypes.byref(size))
    compiler.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
    (tmp_path / "cubin").write_bytes(cubin.raw)
    code = f"for name in {list(INSTRUCTIONS)}: launch(name, [A], [(A, 4, READ)])"
    trace = record("objects", code, STANDIN_CUBIN=tmp_path / "cubin", STANDIN_NO_BULK=1).trace
    assert [kernel.observed for kernel in operations(trace)] == ["objects"] * 2 + ["args"] * 6
