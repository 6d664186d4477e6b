"""The trace that users hold. Each member documents itself, and delegates."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import polars as pl

from gpuscope import _findings
from gpuscope._analysis import (
    energy,
    hangs,
    history,
    kernels,
    memory,
    operators,
    ranks,
    time,
    view,
    waste,
)
from gpuscope._analysis.predict import ways_out
from gpuscope._engine.arguments import integer, number
from gpuscope._engine.handle import Handle
from gpuscope._io import export, notebook, sql


class Trace:
    """One or more recorded processes. Get one from `gpuscope.load` or `gpuscope.from_frames`.

    Tables are properties, and analyses are methods. Both read the files a chunk at a time: a query
    reads only the columns that it uses, and only the chunks in its span of time.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def __repr__(self) -> str:
        return f"<gpuscope.Trace of {self._handle.label!r}>"

    def _repr_html_(self) -> str:
        return notebook.summary(self, self._handle.label)

    @property
    def paths(self) -> list[Path]:
        """The files that were read."""
        return self._handle.core.paths()

    @property
    def ranks(self) -> list[int]:
        """The rank of each process, in order."""
        return self._handle.core.ranks()

    @property
    def span_ns(self) -> tuple[int, int] | None:
        """The first and the last time in the trace, or `None` if nothing in it has a time."""
        return self._handle.core.span()

    @property
    def origin_ns(self) -> int:
        """The first time in the trace before any selection. Reports count their times from it."""
        return self._handle.core.origin_ns()

    def select(
        self,
        *,
        start_ns: int | None = None,
        end_ns: int | None = None,
        rank: int | Iterable[int] | None = None,
        device: int | Iterable[int] | None = None,
    ) -> "Trace":
        """The part of this trace in a span of time, on some ranks, or on some devices.

        An event is kept, whole, if any of it lies from `start_ns` up to but not at `end_ns`.
        Rows with no device, such as API calls, are kept whatever `device` is.
        """
        return Trace(self._handle.select(start_ns, end_ns, rank, device))

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the trace, or the selected part of it, as one file. It appears whole or not at all.

        With a span of time, earlier memory events and accesses are kept too: they decide what is
        live in it, and whether that was used. An earlier trace at `path` is replaced, any other
        file only with `force`, and one of this trace's own files never.
        """
        export.save(self._handle, Path(path), force)

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        weight: str | None = None,
        objects: bool = False,
        force: bool = False,
    ) -> None:
        """Write the trace, or the selected part of it, for other tools.

        - "parquet" and "csv" write a folder with a file for each table.
        - "perfetto" writes a timeline as JSON, gzipped if `path` ends in `.gz`. `objects` adds a
          track for each allocation, with its uses and the gaps in which it was not needed.
        - "folded" writes stacks for flame graphs. `weight` is "time", for GPU time by range and
          kernel, "idle", for its idle time by the host's stack, or "memory", for peak memory by
          call stack. It is time if there are kernels.

        With no `format`, the ending of `path` chooses: `.json`, `.json.gz`, `.folded`, `.csv`,
        and Parquet for any other. An earlier export of the same format is replaced, any other file
        only with `force`, and one of this trace's own files never.
        """
        export.export(self, Path(path), format, weight, objects, force)

    # Tables

    @property
    def kernels(self) -> pl.LazyFrame:
        """A row for each run of a kernel."""
        return self.table("kernels")

    @property
    def copies(self) -> pl.LazyFrame:
        """A row for each copy or memset."""
        return self.table("copies")

    @property
    def api_calls(self) -> pl.LazyFrame:
        """A row for each call to the CUDA runtime or driver."""
        return self.table("api_calls")

    @property
    def ranges(self) -> pl.LazyFrame:
        """A row for each NVTX range or framework operator."""
        return self.table("ranges")

    @property
    def memory_events(self) -> pl.LazyFrame:
        """A row for each allocation, free or failure, in the driver or in a pool."""
        return self.table("memory_events")

    @property
    def sensors(self) -> pl.LazyFrame:
        """A row for each reading of a sensor."""
        return self.table("sensors")

    @property
    def counters(self) -> pl.LazyFrame:
        """A row for each launch and hardware metric, in base units."""
        return self.table("counters")

    @property
    def operations(self) -> pl.LazyFrame:
        """A row for each launch, copy, memset or wait, in the order that the host issued them."""
        return self.table("operations")

    @property
    def accesses(self) -> pl.LazyFrame:
        """A row for each span of memory that an operation touched."""
        return self.table("accesses")

    @property
    def coverage(self) -> pl.LazyFrame:
        """A row for each window in which a process was recorded."""
        return self.table("coverage")

    @property
    def progress(self) -> pl.LazyFrame:
        """A row for about each second of a continuous recording: its steps and its peak memory."""
        return self.table("progress")

    @property
    def collective_calls(self) -> pl.LazyFrame:
        """A row for each collective, send or receive that a process asked for."""
        return self.table("collective_calls")

    @property
    def communicators(self) -> pl.LazyFrame:
        """A row for each communicator, or process group, of each process."""
        return self.table("communicators")

    @property
    def unfinished_kernels(self) -> pl.LazyFrame:
        """A row for each kernel that had not ended when the job exited or stood still."""
        return self.table("unfinished_kernels")

    @property
    def graph_nodes(self) -> pl.LazyFrame:
        """A row for each node of a CUDA graph, with the time and the thread of its capture."""
        return self.table("graph_nodes")

    @property
    def host_samples(self) -> pl.LazyFrame:
        """A row for each run of equal samples of a thread that feeds the GPU."""
        return self.table("host_samples")

    @property
    def stacks(self) -> pl.LazyFrame:
        """A row for each frame of each call stack."""
        return self.table("stacks")

    @property
    def devices(self) -> pl.LazyFrame:
        """A row for each GPU of each rank."""
        return self.table("devices")

    @property
    def metadata(self) -> pl.LazyFrame:
        """Facts about each process, as keys and values."""
        return self.table("metadata")

    @property
    def diagnostics(self) -> pl.LazyFrame:
        """Everything lost, skipped, repaired or assumed. Collecting it checks the whole trace."""
        return self.table("diagnostics")

    def table(self, name: str) -> pl.LazyFrame:
        """The table of this name."""
        return self._handle.table(name)

    def sql(self, query: str | None = None) -> pl.DataFrame:
        """The result of a query in polars' SQL, in which each table and analysis has its name.

        Only the analyses that it names are run, with their default arguments. It can neither read
        nor write a file. With no query, there is a row for each name, with its `columns`.
        """
        return sql.query(self, query)

    def row_counts(self) -> dict[str, int]:
        """How many rows each table has, `diagnostics` apart."""
        return self._handle.row_counts()

    def known_diagnostics(self) -> pl.DataFrame:
        """The `diagnostics` that loading and analysis have met so far. It makes no new pass."""
        return self._handle.diagnostics(complete=False)

    # Time

    def iterations(self) -> pl.DataFrame:
        """A row for each step of the job's loop, on each rank and device.

        The job's own marks give the steps, or else the order of its kernels, or else its power.
        `kernel_count` and `gpu_ns` are of the work that the step launched, on any thread. `warmup`
        marks slow first steps. An aperiodic job has no rows, and a diagnostic says so.
        """
        return self._handle.timed("iterations")

    def history(self) -> pl.DataFrame:
        """A continuous recording's whole run: a row for each period between two changes.

        Its steps, memory and power are measured. `mfu` is an estimate from the period's windows,
        and `cause` is the part of a traced step that changed most from the period before.
        """
        return history.periods(self)

    def step_summary(self) -> pl.DataFrame:
        """A row for each rank, device and phase: the `count` of its steps after warm-up.

        The other figures are of one step. `gpu_ns` is the time for which its work ran, and
        `idle_ns` the time for which the GPU waited. `startup_ns` is the time before these steps.
        `flops` are those of the model's matmuls, convolutions and attention, and `mfu` their share
        of the GPU's peak. `hfu` adds recomputation. `modelled_share` of the GPU's time has a model.
        `energy_j` is measured, and `token_energy_j` is that over the step's `tokens`.
        """
        return operators.step_summary(self._handle)

    def step_breakdown(self) -> pl.DataFrame:
        """A row for each part of the mean step of `step_summary`, with its `time_ns`.

        Where `kind` is `gpu`, `name` is a category of work. Where it is `waiting`, it is a cause.
        """
        return self._handle.timed("step_breakdown")

    def kernel_summary(self) -> pl.DataFrame:
        """A row for each kernel name: its count, statistics of its durations, and its `category`.

        `operator` is the framework's operator that has most of its time, where that is known.
        The median is exact. `stddev_ns` divides by n - 1, and is null for a single run.
        """
        return self._handle.timed("kernel_summary")

    def operator_summary(self, *, steady: bool = False) -> pl.DataFrame:
        """A row for each innermost operator that launched work, by shapes and type.

        `flops` and `bytes` are totals over its `count` calls, and null where it has no model.
        `peak_share` is how near it comes to the roof that is its `bound`. `seen_share` of its time
        was seen, and the rest carried over from other steps. Work under no operator has a row for
        each category. `steady` keeps only the steps after warm-up, and gives rows for each `phase`.
        """
        return operators.operator_summary(self._handle, steady)

    def module_summary(self, *, fold: bool = True, steady: bool = False) -> pl.DataFrame:
        """A row for each module, as a tree: its time, FLOPs and energy, with those inside it.

        The backward pass counts for the module that ran the forward. `fold` joins numbered layers,
        as in `GPT.h.*.mlp`. `steady` is as in `operator_summary`.
        """
        return operators.module_summary(self._handle, fold, steady)

    def api_summary(self) -> pl.DataFrame:
        """A row for each CUDA function, with the columns of `kernel_summary`."""
        return self._handle.timed("api_summary")

    def copy_summary(self) -> pl.DataFrame:
        """A row for each kind of copy: statistics of its durations, its bytes and its rate.

        `size_bytes` and `bytes_per_s` leave out the `unsized_count` copies of unknown size.
        """
        return self._handle.timed("copy_summary")

    def range_summary(self) -> pl.DataFrame:
        """A row for each range name: its time on the host, its GPU work, energy and memory.

        `gpu_ns` is the wall time for which the work that it launched ran, and `kernel_ns` the sum
        of its kernels. A range includes the ranges inside it. Energy is an estimate, with its 95%
        interval. Columns that the trace has no data for are null.
        """
        return time.range_summary(self._handle)

    def gpu_time(self) -> pl.DataFrame:
        """A row for each rank and device: how its wall time divides.

        The span runs from the first kernel or copy to the last. `busy_ns` is the time when any
        of them ran, `comm_ns` when a collective ran, `compute_ns` when another kernel ran,
        `overlap_ns` when both did, and `copy_ns` when a copy or memset ran. `unknown_ns` was not
        recorded or not timed, and is neither busy nor idle.
        """
        return self._handle.timed("gpu_time", False)

    def idle_causes(self) -> pl.DataFrame:
        """A row for each rank, device and `cause` of idle time. They add up to `idle_ns`.

        The cause is `host`, `sync`, `copy`, `launch`, `other_gpu`, `profiler` or `unknown`. Where
        the host had waited for the GPU, each `call` that it waited in has a row, which `wait_count`
        counts. `max_ns` is the cause's largest part of one gap, and `max_start_ns` its start.
        """
        return self._handle.timed("idle_causes", False)

    def host_stalls(self) -> pl.DataFrame:
        """A row for each source line and `kind` of stall: the time that it left a GPU idle.

        `file`, `line` and `function` are the innermost of your own code, and `inside` is the
        library's frame. Only the steps after warm-up count. `count` is the number of gaps, and
        `stack` the costliest stack, with a frame on each line. Times that come from samples are
        estimates, and the place is null where no stack could be read.
        """
        return self._handle.timed("host_stalls")

    def idle_stacks(self) -> pl.DataFrame:
        """Each rank's folded `stack`s, with the idle time that it caused as `weight`."""
        return self._handle.frame("idle_stacks")

    def slow_steps(self) -> pl.DataFrame:
        """A row for each step that is far slower than the median, with what differed in it.

        `extra_gpu_ns` is its GPU work above the median. `file`, `line`, `function` and `kind` are
        those of the stall that explains it, if one does, which left the GPU idle for
        `extra_idle_ns` more than in other steps. `every` is the number of steps between slow steps
        with that cause, where it is regular.
        """
        return time.slow_steps(self._handle)

    def launch_delays(self) -> pl.DataFrame:
        """A row for each kernel name: the time from the return of its launch call to its start.

        A long delay means that the host runs ahead of the GPU, which is healthy. `mean_call_ns`
        is the length of the call itself. Kernels whose calls are unknown are left out.
        """
        return self._handle.timed("launch_delays")

    def occupancy(self) -> pl.DataFrame:
        """A row for each kernel name and launch shape: how much of an SM it can fill.

        `blocks_per_sm` is how many of its blocks fit at once, and `limiter` the resource that
        allows no more. `occupancy_pct` is their warps as a part of all that an SM holds, and
        `waves` how many times the grid fills the GPU. None of those needs counters.
        """
        return kernels.occupancy(self)

    def roofline(self, roofs: str | os.PathLike[str] | None = None) -> pl.DataFrame:
        """A row for each kernel with counters: its traffic and FLOPs, against the GPU's peaks.

        Amounts are means over the `count` profiled launches. `bandwidth_share` and
        `compute_share` are how near it comes to each roof, and `bound` names the nearer. The
        roofs are the data sheet's, or those measured in `roofs`, a result of `gpuscope bench`.
        """
        return kernels.roofline(self._handle, roofs)

    # Ranks

    def rank_summary(self) -> pl.DataFrame:
        """A row for each rank: its time, waiting, clock, peak memory and energy.

        `wait_ns` is the time that its collectives waited for a later rank, and `transfer_ns` the
        rest of them. `late_ns` is the waiting that it caused, and did not merely pass on.
        `clock_offset_ns` is its host's clock less the lowest rank's, estimated to about
        `clock_error_ns`. `outlier` lists what sets it apart: compute, memory or energy.
        """
        return ranks.rank_summary(self)

    def stragglers(self) -> pl.DataFrame:
        """A row for each step: the rank that began the waits, if any did, and how late it was.

        Steps are the lowest rank's `iterations`, on its clock. Where it has none, each collective
        ends a step. `late_ns` is measured against `peer_rank`, and `late_compute_ns` is the part
        of it that kernels took. `name` is the collective at which `late_rank` was latest.
        """
        return self._handle.timed("stragglers", False)

    def rank_steps(self) -> pl.DataFrame:
        """A row for each step and rank: how long it waited, and how much waiting it caused.

        The steps are those of `stragglers`.
        """
        return self._handle.timed("rank_steps")

    def explain_waits(self) -> pl.DataFrame:
        """A row for the job's straggler, or none if waiting costs little.

        `cause` is `host`, `kernels`, `work` or `clock`. It is `turns`, with a null `rank`, if the
        ranks are late in turn. `late_ns` is the time that each GPU lost, without the worst step.
        """
        return ranks.explain_waits(self)

    def wait_chain(self, rank: int | None = None) -> pl.DataFrame:
        """How waits spread from a rank, by default the straggler: a row for each group held up.

        At `depth` 1, `waiting_ranks` wait for the rank itself, and at 2 for one of those.
        """
        return ranks.wait_chain(self, integer("rank", rank))

    def collectives(self) -> pl.LazyFrame:
        """A row for each GPU and collective, send or receive, on that GPU's own clock.

        `wait_ns` is the time until the last member came, and `transfer_ns` the rest. Both are null
        if it was not matched on the other members. `exposed_ns` is the part that no compute hid.
        """
        return ranks.collectives(self._handle)

    def communicator_summary(self, *, by_size: bool = False) -> pl.DataFrame:
        """A row for each communicator and kind: its `ranks`, its totals and its bus bandwidth.

        `count` and `size_bytes` take each collective once, and times are summed over the members.
        `by_size` divides rows further, into messages of `from_bytes` up to twice that.
        """
        return ranks.communicator_summary(self._handle, by_size)

    def pipeline_summary(self) -> pl.DataFrame:
        """A row for each stage of a pipeline: its `ranks`, and their mean compute and bubbles."""
        return ranks.pipeline_summary(self._handle)

    def explain_hang(self) -> pl.DataFrame:
        """A row for each rank that made the job hang, and none if nothing hung.

        `waiting_ranks` wait for it in collective `sequence` of `communicator`. `cause` is
        `missing`, `mismatch`, `dead`, `kernel` or `no_dump`. `stack` is where its host was, or else
        that of its last collective, innermost frame first.
        """
        return hangs.explain_hang(self)

    # Memory. These describe each device's main pool, such as "pytorch", or else the "driver".
    # `layer` chooses another. Where they take a `time_ns`, the default is each device's peak.

    def memory_summary(self, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank and device: peak and final requested, allocated and reserved bytes.

        `peak_driver_bytes` is the most that the process took from the driver, pools included.
        """
        return self._handle.frame("memory_summary", layer)

    def memory_timeline(self, buckets: int = 200, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank, device and span of time, with the highest levels in that span."""
        return self._handle.frame("memory_timeline", number("buckets", buckets), layer)

    def fragmentation(self, buckets: int = 200, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each rank, device and span of time, with the waste at its end, `time_ns`.

        `fragmentation` is the share of the cached free bytes that is not in their longest run.
        """
        return self._handle.frame("fragmentation", number("buckets", buckets), layer)

    def liveness(self, *, layer: str | None = None) -> pl.LazyFrame:
        """A row for each allocation of every layer, or of `layer`, in the order that they end.

        `end_ns` is null for a block that is never freed.
        """
        return memory.liveness(self._handle, layer)

    def memory_at(self, time_ns: int | None = None, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each live allocation, largest first, with its call site, range and kind."""
        return self._handle.frame("memory_at", number("time_ns", time_ns), layer)

    def memory_by_call_site(
        self, time_ns: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank, device, `call_site` and `origin`: its live `blocks` and their size.

        It is `memory_at` summed, and far lighter where millions of blocks are live.
        """
        return self._handle.frame("memory_by_call_site", number("time_ns", time_ns), layer)

    def memory_ledger(
        self, time_ns: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank and device: what makes up the memory that `nvidia-smi` shows.

        Requested, rounding, free, other and remainder bytes add up to `device_used_bytes`.
        """
        return self._handle.frame("memory_ledger", number("time_ns", time_ns), layer)

    def memory_map(self, time_ns: int | None = None, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each block and each gap in a pool's segments, in order of address.

        `pinned_bytes` is a block's share of the free bytes that its segment cannot give back.
        """
        return self._handle.frame("memory_map", number("time_ns", time_ns), layer)

    def memory_by_range(self, *, layer: str | None = None) -> pl.LazyFrame:
        """A row for each range and device: the levels at its end, its change and its peak."""
        return memory.by_range(self._handle, layer)

    def memory_growth(self, *, layer: str | None = None) -> pl.DataFrame:
        """A row for each call site whose live bytes climb as the run goes on."""
        return self._handle.frame("memory_growth", layer)

    def replay(
        self,
        settings: str | None = "",
        capacity_bytes: int | None = None,
        *,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """A row for each rank and device: how the same requests fare under other settings.

        `settings` is in the syntax of `PYTORCH_ALLOC_CONF`, where `backend` may also be `cub` or
        `cmssw`. `""` is PyTorch's defaults, and `None` the recorded settings. The default
        capacity is the one that the job ran under. `match_share` says how much of the recording
        a replay of its own settings repeats.
        """
        return self._handle.frame(
            "replay", settings, number("capacity_bytes", capacity_bytes), layer
        )

    def memory_advice(
        self, capacity_bytes: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """The rows of `replay` for each setting that is worth trying, the best first."""
        return self._handle.frame("memory_advice", number("capacity_bytes", capacity_bytes), layer)

    def explain_oom(
        self, capacity_bytes: int | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each failed allocation: its cause, the numbers behind it, and advice.

        `settings` is null unless a replay under them serves the request. `capacity_bytes` is the
        process's cap or the device's size, for a trace that lacks it, as snapshots do.
        """
        return self._handle.frame("explain_oom", number("capacity_bytes", capacity_bytes), layer)

    def memory_fixes(self, capacity_bytes: int | None = None) -> pl.DataFrame:
        """A row for each change that would make a PyTorch job hold less, the largest first.

        `saving_bytes` estimates what it frees at the fatal failure, or else at the highest peak.
        It is `enough` if even `saving_low_bytes` covers the `needed_bytes` that are lacking there.
        """
        return ways_out.memory_fixes(self, number("capacity_bytes", capacity_bytes))

    # Wasted memory, from `record --accesses`. An object is an allocation of the driver's or a
    # block of a pool. `thresholds` changes those of some rules: `{"temporary-idleness": 5}`.

    def memory_waste(
        self,
        thresholds: Mapping[str, float] | None = None,
        *,
        by_object: bool = False,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """A row for each rule and call site that wastes memory, the largest saving first.

        `saving_bytes` is what fixing that row alone takes off the peak. `evidence` and `advice`
        put it in words, and `notable` marks the few rows that `findings` reports. `by_object` gives
        a row for each rule and object instead. Without accesses, only `memory-leak` is found.
        """
        return waste.findings(self._handle, thresholds, layer, by_object)

    def memory_needed(
        self, thresholds: Mapping[str, float] | None = None, *, layer: str | None = None
    ) -> pl.DataFrame:
        """A row for each rank, device and layer: the peak, and how low it could be.

        `trimmed_peak_bytes` is the peak if each object lived only from its first use to its last,
        and `mended_peak_bytes` with every finding fixed. `kernel_bytes` is the most that any one
        kernel touched, below which no fix can go.
        """
        return waste.needed(self._handle, thresholds, layer)

    def memory_heatmap(
        self,
        address: int,
        time_ns: int,
        *,
        buckets: int = 64,
        steps: int = 64,
        layer: str | None = None,
    ) -> pl.DataFrame:
        """The accesses of the object that holds `address` at `time_ns`, over its whole life.

        There is a row for each of up to `steps` runs of operations, and each of `buckets` parts
        of the object. `touches` is how often a byte there was read or written, on average. It is
        null where the recording knows only that the object was used.
        """
        return waste.heatmap(self._handle, address, time_ns, buckets, steps, layer)

    # Energy. Totals are measured, and the energy of a kernel is an estimate.

    def kernel_energy(self) -> pl.DataFrame:
        """A row for each kernel name, with the most energy first.

        `energy_j` estimates all that the board drew while the kernel ran, and `energy_low_j` and
        `energy_high_j` are its 95% interval. `resolved` is true if the readings, and not the
        prior, hold it within 25%. Its `basis` is then `readings`. Otherwise that is `work` if its
        FLOPs and bytes are known, and else `time`. Kernels that cannot be told apart share a
        `group`, whose energy is known better than theirs. With no usable power readings the
        energies are null.
        """
        return self._handle.timed("kernel_energy", energy.rates(self._handle))

    def category_energy(self, *, steady: bool = False) -> pl.DataFrame:
        """A row for each category of work: its `gpu_ns`, and its energy as in `kernel_energy`.

        `steady` keeps only the steps after warm-up, and gives rows for each `phase`.
        """
        return operators.category_energy(self._handle, steady)

    def energy_summary(self) -> pl.DataFrame:
        """A row for each rank and device: the measured `total_j`, and how it divides.

        `kernel_j` and `idle_j` add up to the total. `idle_j` includes `copy_j`, the energy of
        copies. Ranks that share a GPU share its idle energy, so the column's sum is right.
        """
        return self._handle.timed("energy_summary", energy.rates(self._handle))

    def power_timeline(self, buckets: int = 1000) -> pl.DataFrame:
        """A row for each rank, device and time bucket: the lowest, mean and highest power.

        `time_ns` is the bucket's start. A bucket that the sensors did not cover has no row.
        """
        return self._handle.timed("power_timeline", number("buckets", buckets, range(2**31 + 1)))

    def sensor_summary(self) -> pl.DataFrame:
        """Energy, and the lowest, mean and highest value of each sensor, with no model.

        Each rank and device has a row for the whole run, whose `mark` is null, and a row for the
        time from each mark to the next. In a trace with no kernels, each range has a row too.
        """
        return self._handle.timed("sensor_summary")

    # Advice

    def findings(
        self, *, roofs: str | os.PathLike[str] | None = None, quick: bool = False
    ) -> pl.DataFrame:
        """A row for each piece of advice, the most important first.

        The order is by `severity` (`error`, `warning`, `info`), and then by `saving_share`: the
        estimated saving as a part of the peak memory, a step's time or the energy. Findings with no
        estimate come last. `message` has the evidence, and `fix` what to do. A saving of time is
        that of one GPU, and takes the mean step from `step_ns` to `fixed_step_ns`.

        `roofs` is as for `roofline`. `quick` leaves out the rules that need passes of their own,
        and the replay from which savings of time come.
        """
        return _findings.findings(_findings.Run(self, quick, roofs))

    def what_if(self, fixes: _findings.replay.Fixes) -> pl.DataFrame:
        """One row: the mean step, and an estimate of it with all of `fixes` made, with bounds.

        `fixes` is a list of rule names, or rows of `findings`. A sample of the steps is replayed
        over their dependencies, so savings that overlap count once. `replayed` is false where the
        trace does not allow that, and the rules' own shares were multiplied.
        """
        return _findings.what_if(_findings.Run(self, False), fixes)

    def critical_path(self, time_ns: int | None = None) -> pl.DataFrame:
        """A row for each part of the chain that decides a step's length, on the first rank.

        The step is the one that has the GPU at `time_ns`, or one of the median length. `kind`
        is `kernel`, `copy`, `host`, or `latency` for the time from one of those to the next.
        """
        return self._handle.timed("critical_path", number("time_ns", time_ns))

    # Views, whose size depends on the screen and not on the trace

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
        return view.timeline(self._handle, buckets, start_ns, end_ns, table)

    def find_event(
        self, text: str, time_ns: int | None = None, *, backward: bool = False, exact: bool = False
    ) -> pl.DataFrame:
        """The next kernel, copy, range or API call with `text` in its name, in any case.

        That is the first to start at or after `time_ns`, or with `backward` the last to start
        before it. With `exact`, its name must be `text` itself. The frame has one row, or none.
        """
        return view.find_event(self._handle, text, time_ns, backward, exact)

    def duration_histogram(self) -> pl.DataFrame:
        """A row for each kernel name and each bin of durations that holds a run of it.

        A bin includes both `low_ns` and `high_ns`, and is 2% to 3% wide.
        """
        return self._handle.timed("duration_histogram")

    def launch_shapes(self) -> pl.DataFrame:
        """A row for each kernel name and each grid, block, register count and shared memory size
        that it was launched with, longest total first."""
        return self._handle.frame("launch_shapes")
