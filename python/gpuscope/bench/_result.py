"""What a run of the suite leaves, and its file. `docs/reference/bench.md` has the layout."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_type_hints

from gpuscope._common.output import Kind, Output
from gpuscope._common.text_files import Mistake, read_text, shown
from gpuscope._core import mask_secrets
from gpuscope.errors import ReadError

REFERENCE = "reference"
_FORMAT, _VERSION = "gpuscope-bench", 1
_BUSY_PCT = 5
_RESULT = Kind.starting("a result", rb'\{\s*"format": "%s"' % _FORMAT.encode())


@dataclass(frozen=True)
class Machine:
    """Where and when the suite ran. What is unknown is `None`."""

    label: str
    """Its name in tables and charts."""
    host: str | None = None
    date: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    gpu: str | None = None
    gpu_count: int | None = None
    memory_bytes: int | None = None
    power_limit_w: float | None = None
    prior_load_pct: float | None = None
    """How busy the GPU was before the suite began."""
    driver_version: str | None = None
    python_version: str | None = None
    torch_version: str | None = None
    gpuscope_version: str | None = None

    @property
    def shared(self) -> bool:
        """Whether other work was running on the GPU, which makes every figure doubtful."""
        return (self.prior_load_pct or 0) > _BUSY_PCT


@dataclass(frozen=True)
class Measurement:
    """One case of one job. Times and energy are those of one repeat."""

    job: str
    case: str = ""
    status: str = "ok"
    """`ok`, `failed` or `skipped`. `message` says why."""
    message: str | None = None
    command: str | None = None
    repeats: int | None = None
    median_ns: float | None = None
    mean_ns: float | None = None
    stddev_ns: float | None = None
    min_ns: int | None = None
    max_ns: int | None = None
    peak_bytes: int | None = None
    energy_j: float | None = None
    mean_power_w: float | None = None
    bytes_per_s: float | None = None
    flops_per_s: float | None = None

    def __post_init__(self) -> None:
        for name in ("message", "command"):
            if text := getattr(self, name):
                object.__setattr__(self, name, mask_secrets(text))


@dataclass(frozen=True)
class Roofs:
    """The highest rates that the sweeps reached. A fused multiply-add is two operations."""

    bandwidth_bytes_per_s: float | None
    fp32_flops_per_s: float | None
    fp64_flops_per_s: float | None


@dataclass(frozen=True)
class Result:
    machine: Machine
    measurements: tuple[Measurement, ...] = ()

    @property
    def roofs(self) -> Roofs:
        def best(job: str, case: str, rate: str) -> float | None:
            sweep = (m for m in self.measurements if m.job == job and m.case.startswith(case))
            return max(filter(None, (getattr(m, rate) for m in sweep)), default=None)

        fma = (best("fma", precision, "flops_per_s") for precision in ("float32", "float64"))
        return Roofs(best("bandwidth", "", "bytes_per_s"), *fma)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write it as JSON, whole or not at all. Only `force` replaces a file of another kind."""
        content = {"format": _FORMAT, "version": _VERSION, "roofs": asdict(self.roofs)}
        with Output(Path(path), _RESULT, force).writing() as scratch:
            scratch.write_text(json.dumps(content | asdict(self), indent=1) + "\n")


def read(path: str | os.PathLike[str]) -> Result:
    """The result in a file. The word `"reference"` names the one that comes with gpuscope."""
    file = Path(path)
    if path == REFERENCE and not file.is_file():
        file = Path(__file__).with_name("reference.json")
    try:
        return _result(json.loads(read_text(file)))
    except Mistake as error:
        raise ReadError(f"cannot read {path}: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = f"it is not the JSON that `gpuscope bench` writes ({error})"
        raise ReadError(f"cannot read {path}: {cause}") from None


def _result(content: object) -> Result:
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise Mistake("it is not a result of `gpuscope bench`")
    if (version := content.get("version")) != _VERSION:
        raise Mistake(f"its version is {shown(version)}, and this gpuscope reads {_VERSION}")
    if not isinstance(rows := content.get("measurements"), list):
        raise Mistake("measurements must be a list")
    found: dict[tuple[str, str], Measurement] = {}
    for index, row in enumerate(rows):
        one = _record(Measurement, row, f"measurements[{index}]")
        if one.status not in ("ok", "failed", "skipped"):
            wanted = f"must be ok, failed or skipped, not {shown(one.status)}"
            raise Mistake(f"measurements[{index}].status {wanted}")
        if found.setdefault((one.job, one.case), one) is not one:
            raise Mistake(f"measurements[{index}] repeats the job and case of an earlier one")
    return Result(_record(Machine, content.get("machine"), "machine"), tuple(found.values()))


_Record = TypeVar("_Record", Machine, Measurement)


def field_types(record: type[_Record]) -> dict[str, type]:
    hints = get_type_hints(record)
    return {name: next(iter(get_args(hint)), hint) for name, hint in hints.items()}


def _record(record: type[_Record], content: object, where: str) -> _Record:
    """Keys that a later release added are passed over."""
    if not isinstance(content, dict):
        raise Mistake(f"{where} must be an object")
    types = field_types(record)
    if content.get(required := next(iter(types))) is None:
        raise Mistake(f"{where}.{required} is missing")
    values: dict[str, Any] = {}
    for name, kind in types.items():
        if (value := content.get(name)) is None:
            continue
        if kind is str and isinstance(value, str):
            values[name] = value.encode(errors="replace").decode()
        elif kind is not str and type(value) in (int, float) and 0 <= value < 2**63:
            values[name] = kind(value)
        else:
            wanted = "text" if kind is str else "a number, zero or more"
            raise Mistake(f"{where}.{name} must be {wanted}, not {shown(value)}")
    return record(**values)
