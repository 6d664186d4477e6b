"""A trace reduced to what a screen can show."""

import polars as pl

from gpuscope import _core
from gpuscope._arguments import integer
from gpuscope._cache import cached
from gpuscope._distortion import timed
from gpuscope._tables import Tables

# The core takes differences of these, which must fit in 64 bits.
_USABLE = range(-(2**62), 2**62 + 1)


class Views(Tables):
    """Results whose size depends on the screen, and not on the trace."""

    def timeline(
        self,
        buckets: int = 200,
        *,
        start_ns: int | None = None,
        end_ns: int | None = None,
        table: str | None = None,
    ) -> pl.DataFrame:
        """A row for each lane and each bucket of time in which it has an event.

        A lane is a stream's kernels, a kind of copy, a thread's API calls, or a thread's ranges
        of one kind and depth; `table` keeps the lanes of one table. `busy_ns` sums the time of a
        lane's `count` events within the bucket. `name`, `event_start_ns` and `event_end_ns` are
        those of the event that has the most.

        The figures are exact for each row's `start_ns` and `end_ns`, which may be up to a quarter
        of a bucket from an even split. The first wide view indexes this trace, so zoom with
        these arguments, and not with `select`.
        """
        buckets = integer("buckets", buckets, floats=True, within=_USABLE)
        start = integer("start_ns", start_ns, floats=True, within=_USABLE)
        end = integer("end_ns", end_ns, floats=True, within=_USABLE)
        return self._frame(_core.view.timeline(self._handle, buckets, start, end, table))

    def find_event(
        self, text: str, time_ns: int | None = None, *, backward: bool = False, exact: bool = False
    ) -> pl.DataFrame:
        """The next kernel, copy, range or API call with `text` in its name, in any case.

        That is the first to start at or after `time_ns`, or with `backward` the last to start
        before it. With `exact`, its name must be `text` itself. The frame has one row, or none.
        """
        if time_ns is None:
            time_ns = _USABLE[-1 if backward else 0]
        time_ns = integer("time_ns", time_ns, floats=True, within=_USABLE)
        return self._frame(_core.view.find_event(self._handle, text, time_ns, backward, exact))

    @timed
    @cached
    def duration_histogram(self) -> pl.DataFrame:
        """A row for each kernel name and each bin of durations that holds a run of it.

        A bin includes both `low_ns` and `high_ns`, and is 2% to 3% wide.
        """
        return self._frame(_core.view.duration_histogram(self._handle))

    @cached
    def launch_shapes(self) -> pl.DataFrame:
        """A row for each kernel name and each grid, block, register count and shared memory size
        that it was launched with, longest total first."""
        return self._frame(_core.view.launch_shapes(self._handle))
