"""The rules on wasted memory, on the recordings of record_accesses.py."""

from pathlib import Path

import polars as pl
import pytest
from waste.planted import EXAMPLES, NEED_ADDRESSES, check_twin, found, planted

pytestmark = pytest.mark.gpu

JOBS = Path(__file__).parent / "jobs"
LEVELS = ["args", "objects", "addresses"]


@pytest.mark.parametrize("level", LEVELS)
def test_each_pattern_is_found_at_its_line(access_job, level):
    trace = access_job(f"wasteful_{level}").trace
    hidden = set() if level == "addresses" else NEED_ADDRESSES
    assert found(trace) == [p for p in planted(EXAMPLES / "wasteful.cu") if p[0] not in hidden]
    assert set(trace.memory_waste()["likely"]) == {level == "args"}


def test_the_twin_has_the_predicted_peak(access_job):
    check_twin(access_job("wasteful_addresses").trace, access_job("mended").trace)


@pytest.mark.parametrize("level", LEVELS)
def test_traps_and_concurrent_streams(access_job, level):
    assert found(access_job(f"traps_{level}").trace) == planted(JOBS / "waste_traps.cu")


@pytest.mark.parametrize("level", [*LEVELS, "block"])
def test_no_operand_of_a_matrix_product_is_unused(access_job, level):
    done = access_job(f"gpt2_{level}")
    operands = [(end_ns, at) for _, end_ns, each in done.said["products"] for at in each]
    blocks = done.trace.liveness(layer="pytorch").collect()
    holders = pl.DataFrame(operands, ["time_ns", "at"], orient="row").join_where(
        blocks.with_columns(pl.col("end_ns").fill_null(2**62)),
        pl.col("at").is_between("address", pl.col("address") + pl.col("size_bytes"), "left"),
        pl.col("time_ns").is_between("start_ns", "end_ns"),
    )
    assert holders.height >= 3 * 147
    unused = done.trace.memory_waste(by_object=True).filter(rule="unused-allocation")
    assert holders.join(unused, on=["address", "start_ns"]).is_empty()


@pytest.mark.parametrize("level", LEVELS[1:])
def test_the_idle_tensor_is_the_top_finding(access_job, level):
    trace = access_job(f"gpt2_{level}").trace
    ((rule, place),) = planted(JOBS / "accesses_gpt2.py")
    top = trace.findings().row(0, named=True)
    assert (top["rule"], place in top["subject"]) == (rule, True)
    assert top["saving_bytes"] == trace.memory_waste()["saving_bytes"][0] > 1 << 30
    assert trace.memory_waste()["notable"].sum() <= 12
