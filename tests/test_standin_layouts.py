"""The collector's idea of NVIDIA's interfaces, against NVIDIA's own headers and libraries.

They are not ours to commit. `tests/standins/fetch_nvidia.sh FOLDER` gets them from PyPI, and
GPUSCOPE_TEST_NVIDIA names that folder.
"""

import re
import subprocess
from pathlib import Path

import pytest
import standins
from test_record import codes, rows

import gpuscope

SOURCE = Path(__file__).parents[1] / "crates/collector/src"
HEADERS = standins.nvidia_headers()
pytestmark = pytest.mark.skipif(not HEADERS, reason="GPUSCOPE_TEST_NVIDIA names no headers")

TRANSFERS = ["Memcpy", "MemcpyPtoP", "Memset"]
STRUCTS = {
    "Any": [""],
    "Kernel": ["Kernel"],
    "Transfer": TRANSFERS,
    "PeerTransfer": ["MemcpyPtoP"],
    "Call": ["API"],
    "Memory": ["Memory"],
    "Pool": ["MemoryPool"],
}
# Where our name is not NVIDIA's in snake case.
FIELDS = {
    "registers": "registersPerThread",
    "static_shared": "staticSharedMemory",
    "dynamic_shared": "dynamicSharedMemory",
    "has_carveout": "isSharedMemoryCarveoutRequested",
    "carveout": "sharedMemoryCarveoutRequested",
    "direction": "copyKind",
    "source_kind": "srcKind",
    "target_kind": "dstKind",
    "id": "cbid",
    "time": "timestamp",
    "Memory.operation": "memoryOperationType",
    "Memory.pool_type": "memoryPoolConfig.memoryPoolType",
    "Memory.pool_address": "memoryPoolConfig.address",
    "Memory.pool_bytes": "memoryPoolConfig.pool.size",
    "Pool.operation": "memoryPoolOperationType",
    "Pool.pool_type": "memoryPoolType",
    "Pool.bytes": "size",
    **{name: f"{name}Id" for name in ("device", "stream", "correlation", "graph", "thread")},
    "node": "graphNodeId",
}
UNREAD = {
    ("Transfer", "Memset"): {"direction", "source_kind", "target_kind"},
    ("Transfer", "MemcpyPtoP"): {"correlation", "graph", "node"},
}
RENAMED = {"MEMCPY_PEER": "MEMCPY2", "MEMORY": "MEMORY2"}


def constants(file, module=None):
    text = (SOURCE / file).read_text()
    text = re.search(rf"mod {module} {{(.*?)}}", text, re.DOTALL)[1] if module else text
    return {name: int(value) for name, value in re.findall(r"const (\w+): \w+ = (\d+);", text)}


def includes(release):
    """A release's own folders, then those of its major version, which has the runtime's."""
    related = [name for name in HEADERS if name.split(".")[0] == release.split(".")[0]]
    return [f"-I{folder}" for name in [release, *reversed(related)] for folder in HEADERS[name]]


def header(release, name):
    found = [folder / name for folder in HEADERS[release] if (folder / name).exists()]
    return found[0] if found else pytest.skip(f"{release} has no {name}")


def check(release, name, facts):
    header(release, name)
    assert facts
    lines = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    source = "\n".join(["#include <stddef.h>", f"#include <{name}>", *lines])
    command = ["cc", "-w", "-fsyntax-only", "-xc", "-", *includes(release)]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def field_facts(release):
    declared = header(release, "cupti_activity.h").read_text()
    views = (SOURCE / "nvidia/records.rs").read_text().split("records! {")[-1]
    views = dict(re.findall(r"(\w+) \{(.*?)\}", views, re.DOTALL))
    assert views.keys() == STRUCTS.keys()
    for view, struct in [(name, each) for name in views for each in STRUCTS[name]]:
        numbers = re.findall(rf"}}\s*CUpti_Activity{struct}(\d*);", declared)
        newest = f"CUpti_Activity{struct}{max(numbers, key=lambda number: int(number or 0))}"
        for ours, bits, offset in re.findall(r"(\w+): [ui](\w+) = (\d+)", views[view]):
            if ours in UNREAD.get((view, struct), ()) or (ours == "source" and release < "12.6"):
                continue
            camel = re.sub("_(.)", lambda letter: letter[1].upper(), ours)
            theirs = FIELDS.get(f"{view}.{ours}", FIELDS.get(ours, camel))
            size = 8 if bits == "size" else int(bits) // 8
            yield f"offsetof({newest}, {theirs}) == {offset}"
            yield f"sizeof((({newest} *)0)->{theirs}) == {size}"


@pytest.mark.parametrize("release", HEADERS)
def test_cupti_records_and_constants(release):
    facts = list(field_facts(release))
    for name, value in constants("nvidia/records.rs", "kind").items():
        facts.append(f"CUPTI_ACTIVITY_KIND_{RENAMED.get(name, name)} == {value}")
    for name, value in constants("nvidia/records.rs", "memory_kind").items():
        facts.append(f"CUPTI_ACTIVITY_MEMORY_KIND_{name} == {value}")
    for name, value in constants("nvidia/records.rs", "prefer").items():
        facts.append(f"CU_FUNC_CACHE_PREFER_{name} == {value}")
    for name, value in constants("nvidia/driver.rs", "attribute").items():
        facts.append(f"CU_DEVICE_ATTRIBUTE_{name} == {value}")
    ours = constants("sources/activity/mod.rs")
    for file in ("records", "calls", "cupti", "callbacks"):
        ours |= constants(f"nvidia/{file}.rs")
    device_launch = ours["GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH"]
    domains = constants("nvidia/calls.rs")
    directions = ["HTOD", "DTOH", "HTOA", "ATOH", "ATOA", "ATOD", "DTOA", "DTOD", "HTOH", "PTOP"]
    facts += [f"CUPTI_ACTIVITY_MEMCPY_KIND_{name} == {n}" for n, name in enumerate(directions, 1)]
    facts += [
        f"CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION == {ours['ALLOCATION']}",
        f"CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE == {ours['RELEASE']}",
        f"CUPTI_ACTIVITY_MEMORY_POOL_TYPE_LOCAL == {ours['POOL_LOCAL']}",
        f"CUPTI_ACTIVITY_MEMORY_POOL_OPERATION_TYPE_DESTROYED == {ours['POOL_DESTROYED']}",
        f"CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM == {ours['SYSTEM_THREAD_IDS']}",
        f"CUPTI_ACTIVITY_ATTR_MEM_ALLOCATION_TYPE_HOST_PINNED + 1 == {ours['PER_THREAD_BUFFERS']}",
        f"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED == {ours['MULTIPLE_SUBSCRIBERS']}",
        f"CUPTI_ERROR_NOT_COMPATIBLE == {ours['NOT_COMPATIBLE']}",
        f"CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH == {device_launch}",
        "offsetof(CUDA_GRAPH_INSTANTIATE_PARAMS, flags) == 0",
        f"CUPTI_API_ENTER == {ours['ENTER']}",
        f"CUPTI_CB_DOMAIN_DRIVER_API == {domains['DRIVER']}",
        f"CUPTI_CB_DOMAIN_RUNTIME_API == {domains['RUNTIME']}",
        f"CUPTI_DRIVER_TRACE_CBID_SIZE < {domains['ID_LIMIT']}",
        f"CUPTI_RUNTIME_TRACE_CBID_SIZE < {domains['ID_LIMIT']}",
        f"CUPTI_CB_DOMAIN_RESOURCE == {ours['RESOURCE']}",
        f"CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED == {ours['GRAPHNODE_CREATED']}",
        f"CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED == {ours['GRAPHNODE_CLONED']}",
        "offsetof(CUpti_ResourceData, resourceDescriptor) == 16",
        "offsetof(CUpti_GraphData, node) == 16",
        "offsetof(CUpti_GraphData, originalNode) == 24",
        "offsetof(CUpti_CallbackData, functionName) == 8",
        "offsetof(CUpti_CallbackData, functionParams) == 16",
        "offsetof(CUpti_CallbackData, functionReturnValue) == 24",
        "offsetof(CUpti_CallbackData, symbolName) == 32",
        "offsetof(CUpti_CallbackData, context) == 40",
        "offsetof(CUpti_CallbackData, correlationId) == 64",
    ]
    check(release, "cupti.h", facts)


def names_from_headers(release, folder):
    """A library whose `cuptiGetCallbackName` gives the names in a release's headers."""
    entries = [
        f'[{domain}][{number}] = "{call}",'
        for domain, name in enumerate(["driver", "runtime"], 1)
        for call, number in re.findall(
            r"_CBID_(_*cu\w+)\s*= (\d+)", header(release, f"cupti_{name}_cbid.h").read_text()
        )
    ]
    source = folder / "names.c"
    source.write_text(
        f"static const char *names[3][2048] = {{{''.join(entries)}}};"
        "int cuptiGetCallbackName(int domain, int id, const char **name)"
        "{ return !(*name = names[domain][id]); }"
    )
    return standins.compile_c(source, folder / "names.so", "-shared", "-fPIC")


@pytest.mark.parametrize("release", HEADERS)
def test_every_launch_in_the_real_library_is_recorded(release, tmp_path):
    """The stand-in borrows the real library's names. From 13.2 that needs a real driver."""
    [real] = header(release, "cupti.h").parent.parent.glob("lib/libcupti.so.1?")
    expected = {}
    for domain, name in enumerate(["driver", "runtime"], 1):
        text = header(release, f"cupti_{name}_cbid.h").read_text()
        for call, number in re.findall(
            r"_CBID_(\w*(?:Launch|Memcpy[HDA2]|GetDevice_)\w*)\s*= (\d+)", text
        ):
            if not re.search("Graph(?!Launch)|^cu64", call):
                expected[domain, int(number)] = call.strip("_").split("_")[0]
    if release >= "13.2":
        real = names_from_headers(release, tmp_path)
    calls = "".join(f"gpu.call({domain}, {number})\n" for domain, number in expected)
    standins.record(f"gpu.start()\n{calls}", tmp_path / "trace.bin", STANDIN_NAMES_FROM=real)
    recorded = gpuscope.load(tmp_path / "trace.bin").api_calls.sort("correlation")
    wanted = [(name,) for name in expected.values() if "GetDevice" not in name]
    assert rows(recorded, "name") == wanted
    assert len(wanted) > 50


def newest_with(name):
    found = [r for r, folders in HEADERS.items() if any((f / name).exists() for f in folders)]
    return found[-1] if found else pytest.skip(f"no release has {name}")


def test_nvml_layouts_and_constants():
    ours = constants("nvidia/nvml.rs")
    names = {"INSUFFICIENT_SIZE": "ERROR_INSUFFICIENT_SIZE", "CLOCK_MEMORY": "CLOCK_MEM"}
    names["FIELD_POWER_INSTANT"] = "FI_DEV_POWER_INSTANT"
    del ours["RING_SAMPLES"]
    slots = ours.pop("METRIC_SLOTS")
    facts = [f"NVML_{names.get(name, name)} == {value}" for name, value in ours.items()]
    facts += [
        "sizeof(nvmlSample_t) == 16 && offsetof(nvmlSample_t, sampleValue) == 8",
        "sizeof(nvmlFieldValue_t) == 40 && offsetof(nvmlFieldValue_t, value) == 32",
        "offsetof(nvmlFieldValue_t, valueType) == 24",
        "offsetof(nvmlFieldValue_t, nvmlReturn) == 28",
        "sizeof(nvmlMemory_t) == 24 && offsetof(nvmlMemory_t, used) == 16",
        "nvmlMemory_v2 == (40 | 2 << 24) && offsetof(nvmlMemory_v2_t, used) == 32",
        "offsetof(nvmlMemory_v2_t, total) == 8 && offsetof(nvmlMemory_v2_t, reserved) == 16",
        "nvmlTemperature_v1 == (12 | 1 << 24) && offsetof(nvmlTemperature_t, temperature) == 8",
        "sizeof(nvmlC2cModeInfo_v1_t) == 4",
        "sizeof(nvmlGpmSupport_t) == 8 && offsetof(nvmlGpmSupport_t, isSupportedDevice) == 4",
        "sizeof(nvmlGpmMetric_t) == 40 && offsetof(nvmlGpmMetric_t, value) == 8",
        "offsetof(nvmlGpmMetricsGet_t, sample1) == 8",
        f"offsetof(nvmlGpmMetricsGet_t, metrics) == 24 && NVML_GPM_METRIC_MAX <= {slots}",
        "sizeof(nvmlUtilization_t) == 8 && offsetof(nvmlUtilization_t, memory) == 4",
    ]
    check(newest_with("nvml.h"), "nvml.h", facts)


def test_nvtx_ranges_of_every_kind(tmp_path):
    flags = [*includes(newest_with("nvtx3")), standins.folder() / "libcuda.so.1"]
    standins.record([standins.compile_c("ranges.c", tmp_path / "job", *flags)], tmp_path / "t.bin")
    trace = gpuscope.load(tmp_path / "t.bin")
    by_end = [name for (name,) in rows(trace.ranges.sort("end_ns"), "name")]
    assert by_end == ["before CUDA", "mark", "attributes", "registered", "wide é", "never closed"]
    assert codes(trace)["open-range"] == 1
