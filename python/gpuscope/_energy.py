"""Where the energy went."""

import polars as pl

from gpuscope._arguments import integer
from gpuscope._cache import cached
from gpuscope._core import energy
from gpuscope._distortion import timed
from gpuscope._tables import Tables


class EnergyAnalyses(Tables):
    """Analyses of `sensors`. Totals are measured; the energy of a kernel is an estimate."""

    @timed
    @cached
    def kernel_energy(self) -> pl.DataFrame:
        """A row for each kernel name, with the most energy first.

        `energy_j` estimates all that the board drew while the kernel ran, and `energy_low_j` and
        `energy_high_j` are its 95% interval. `resolved` is true if the readings, and not the
        prior, hold it within 25%. Kernels that cannot be told apart share a `group`, whose
        energy is known better than theirs. With no usable power readings the energies are null.
        """
        return self._frame(energy.kernel_energy(self._handle))

    @timed
    @cached
    def energy_summary(self) -> pl.DataFrame:
        """A row for each rank and device: the measured `total_j`, and how it divides.

        `kernel_j` and `idle_j` add up to the total. `idle_j` includes `copy_j`, the energy of
        copies. Ranks that share a GPU share its idle energy, so the column's sum is right.
        """
        return self._frame(energy.energy_summary(self._handle))

    @timed
    @cached
    def power_timeline(self, buckets: int = 1000) -> pl.DataFrame:
        """A row for each rank, device and time bucket: the lowest, mean and highest power.

        `time_ns` is the bucket's start. A bucket that the sensors did not cover has no row.
        """
        buckets = integer("buckets", buckets, floats=True, within=range(2**31 + 1))
        return self._frame(energy.power_timeline(self._handle, buckets))

    @timed
    @cached
    def sensor_summary(self) -> pl.DataFrame:
        """Energy, and the lowest, mean and highest value of each sensor, with no model.

        Each rank and device has a row for the whole run, whose `mark` is null, and a row for the
        time from each mark to the next. In a trace with no kernels, each range has a row too.
        """
        return self._frame(energy.sensor_summary(self._handle))

    @timed
    @cached
    def iterations(self) -> pl.DataFrame:
        """A row for each iteration of the job's loop, found with no annotations.

        The loop comes from the order of the kernels or, where there are none, from the power.
        `energy_j` is measured. An aperiodic job has no rows, and a diagnostic says so.
        """
        return self._frame(energy.iterations(self._handle))

    @cached
    def _range_energy(self) -> pl.DataFrame:
        """The energy of the work launched in each range name that launched any."""
        return self._frame(energy.range_energy(self._handle))
