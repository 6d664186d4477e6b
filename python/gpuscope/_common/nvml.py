"""The NVML calls that only read."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from ctypes import byref, c_uint, c_ulonglong, c_void_p

from gpuscope.errors import GpuscopeError, UsageError

# When this is set, no other library is ever loaded.
LIBRARY_VARIABLE = "GPUSCOPE_NVML_LIBRARY"

_NOT_SUPPORTED, _NO_PERMISSION = 3, 4
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_MOST_VALUES = 1024
_LONGEST_TEXT = 96
_PATIENCE_S = 60
# It makes no context. The first version of the call names the board even for a MIG instance.
_LIST_CUDA_DEVICES = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for device in range(count.value):
    assert cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


class NvmlError(GpuscopeError):
    """NVML is absent, or a call to it failed."""


class _Sample(ctypes.Structure):
    _fields_ = (("time_us", c_ulonglong), ("milliwatts", c_uint), ("_padding", c_uint))


class Nvml:
    def __init__(self) -> None:
        self.path = os.environ.get(LIBRARY_VARIABLE) or "libnvidia-ml.so.1"
        try:
            self._library = ctypes.CDLL(self.path)
        except OSError:
            raise NvmlError(f"{self.path} was not found: is there an NVIDIA driver?") from None
        self.call("nvmlInit_v2")

    def status(self, name: str, *arguments: object) -> int:
        function = getattr(self._library, name, None)
        return _NOT_SUPPORTED if function is None else int(function(*arguments))

    def call(self, name: str, *arguments: object) -> None:
        if status := self.status(name, *arguments):
            causes = {
                _NOT_SUPPORTED: "this GPU does not support it",
                _NO_PERMISSION: "it needs root",
            }
            raise NvmlError(f"{name} failed: {causes.get(status, f'NVML error {status}')}")

    def text(self, name: str, *arguments: object) -> str | None:
        answer = ctypes.create_string_buffer(_LONGEST_TEXT)
        failed = self.status(name, *arguments, answer, _LONGEST_TEXT)
        return None if failed else answer.value.decode(errors="replace")

    def visible(self) -> list[str]:
        """The GPUs that a job started from here can use, in CUDA's order, as NVML names them.

        NVML numbers GPUs by their place on the bus. CUDA puts the fastest first.
        """
        count = c_uint()
        self.call("nvmlDeviceGetCount_v2", byref(count))
        every = [str(number) for number in range(count.value)]
        given = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
        names = [name.strip() for name in given.split(",")] if given else every
        if len(every) == 1:
            return every
        if all(name.startswith("GPU-") for name in names):
            return names
        by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        if "MIG-" in given or not (by_bus or len({Gpu(self, n).name() for n in every}) == 1):
            return _cuda_devices()
        # A scheduler may hide the other GPUs from NVML, and keep the machine's numbers here.
        return every if len(names) == len(every) and set(names) != set(every) else names

    def choose(self, devices: Sequence[int | str] | None) -> list[int | str]:
        """These numbers or UUIDs of GPUs. By default, the only ones that the job can use."""
        if not devices:
            given = os.environ.get("CUDA_VISIBLE_DEVICES", "").strip()
            if "MIG-" in given:
                raise UsageError("a MIG instance shares its board's clocks and power with others")
            devices = self.visible()
            if not devices or (len(devices) > 1 and not given):
                raise UsageError(
                    f"there are {len(devices)} GPUs: say which the job uses with --device"
                )
        return list(dict.fromkeys(devices))


def _cuda_devices() -> list[str]:
    """Asks in another process, since a process that has started CUDA cannot fork."""
    env = {name: value for name, value in os.environ.items() if "_INJECTION64_" not in name}
    command = [sys.executable, "-I", "-S", "-c", _LIST_CUDA_DEVICES]
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, timeout=_PATIENCE_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        message = "CUDA does not list its GPUs: say which the job uses with --device"
        raise UsageError(message) from None
    return done.stdout.decode().split()


class Gpu:
    """One device. A reading that it does not have is `None`, or empty."""

    def __init__(self, nvml: Nvml, device: int | str) -> None:
        self._nvml, self.device, self._handle = nvml, str(device), c_void_p()
        self._last_sample_us = 0
        if self.device.isdecimal() and len(self.device) < 9:
            status = nvml.status("nvmlDeviceGetHandleByIndex_v2", int(device), byref(self._handle))
        else:
            uuid = os.fsencode(self.device)
            status = nvml.status("nvmlDeviceGetHandleByUUID", uuid, byref(self._handle))
        if status:
            raise UsageError(f"there is no GPU {self.device}: see `nvidia-smi -L`")

    def _read(self, name: str, *arguments: object) -> int | None:
        value = c_ulonglong() if name == "nvmlDeviceGetTotalEnergyConsumption" else c_uint()
        failed = self._nvml.status(name, self._handle, *arguments, byref(value))
        return None if failed else value.value

    def _list(self, name: str, *arguments: object) -> list[int]:
        count, values = c_uint(_MOST_VALUES), (c_uint * _MOST_VALUES)()
        failed = self._nvml.status(name, self._handle, *arguments, byref(count), values)
        return [] if failed else sorted(set(values[: count.value]) - {0})

    def name(self) -> str | None:
        return self._nvml.text("nvmlDeviceGetName", self._handle)

    def uuid(self) -> str | None:
        return self._nvml.text("nvmlDeviceGetUUID", self._handle)

    def memory_bytes(self) -> tuple[int, int] | None:
        """In use by all processes, and in all."""
        sizes = (c_ulonglong * 3)()
        failed = self._nvml.status("nvmlDeviceGetMemoryInfo", self._handle, sizes)
        return None if failed else (sizes[2], sizes[0])

    def limit_watts(self) -> float | None:
        milliwatts = self._read("nvmlDeviceGetEnforcedPowerLimit")
        return None if milliwatts is None else milliwatts / 1e3

    def memory_clocks(self) -> list[int]:
        return self._list("nvmlDeviceGetSupportedMemoryClocks")

    def sm_clocks(self, memory_mhz: int) -> list[int]:
        return self._list("nvmlDeviceGetSupportedGraphicsClocks", memory_mhz)

    def clocks(self) -> tuple[int | None, int | None]:
        name = "nvmlDeviceGetClockInfo"
        return self._read(name, _SM_CLOCK), self._read(name, _MEMORY_CLOCK)

    def watts(self) -> float | None:
        milliwatts = self._read("nvmlDeviceGetPowerUsage")
        return None if milliwatts is None else milliwatts / 1e3

    def joules(self) -> float | None:
        # On a superchip such as GH200, the counter includes the CPU.
        if self._read("nvmlDeviceGetC2cModeInfoV"):
            return None
        millijoules = self._read("nvmlDeviceGetTotalEnergyConsumption")
        return None if millijoules is None else millijoules / 1e3

    def utilization(self) -> tuple[int, int] | None:
        """Of the SMs and of the memory, in percent."""
        rates = (c_uint * 2)()
        failed = self._nvml.status("nvmlDeviceGetUtilizationRates", self._handle, rates)
        return None if failed else (rates[0], rates[1])

    def new_samples(self) -> list[tuple[float, float]]:
        """The driver's power samples since the last call, as seconds and watts."""
        kind, count, samples = c_uint(), c_uint(_MOST_VALUES), (_Sample * _MOST_VALUES)()
        since = self._last_sample_us
        arguments = (0, c_ulonglong(since), byref(kind), byref(count), samples)
        if self._nvml.status("nvmlDeviceGetSamples", self._handle, *arguments):
            return []
        new = sorted((s.time_us, s.milliwatts) for s in samples[: count.value] if s.time_us > since)
        self._last_sample_us = new[-1][0] if new else since
        return [(time_us / 1e6, milliwatts / 1e3) for time_us, milliwatts in new]
