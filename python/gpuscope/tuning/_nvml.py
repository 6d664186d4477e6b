"""The NVML calls that change a GPU. Only tuning makes them."""

from gpuscope._common import nvml


class Gpu(nvml.Gpu):
    """A device whose clocks can be locked."""

    def lock(self, domain: str, mhz: int) -> None:
        """`domain` is `Gpu` for the SM clock, or `Memory`, as in NVML's names."""
        self._nvml.call(f"nvmlDeviceSet{domain}LockedClocks", self._handle, mhz, mhz)

    def reset(self, domain: str) -> None:
        self._nvml.call(f"nvmlDeviceReset{domain}LockedClocks", self._handle)
