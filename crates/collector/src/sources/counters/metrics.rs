//! What is measured, under the names and in the base units of Nsight Compute.

use std::ffi::CStr;

pub type Name = &'static CStr;

pub const DURATION: Name = c"gpu__time_duration.sum";
pub const TENSOR_CYCLES: Name = c"sm__pipe_tensor_cycles_active.sum";
pub const HALF_ON_TENSOR: Name = c"sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum";
const INSTRUCTIONS: Name = c"smsp__inst_executed.sum";
const L2_WRITES: Name = c"lts__t_sectors_srcunit_tex_op_write.sum";

pub struct Metric {
    pub name: Name,
    pub unit: &'static str,
    /// What adds up to it, on a chip that lacks it or cannot count it in one launch.
    pub parts: &'static [Name],
}

const fn metric(name: Name, unit: &'static str, parts: &'static [Name]) -> Metric {
    Metric { name, unit, parts }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Traffic,
    /// Measured only for a kernel that uses the tensor cores.
    Tensor,
    /// Counted by a patched copy of the kernel, which runs many times slower.
    Patched,
}

/// A launch did the same work as the first of its sample if it has as much of `now` as that launch
/// had of `first`.
pub struct SameWorkCheck {
    pub now: Name,
    pub first: Name,
    pub tolerance: f64,
}

const fn check(now: Name, first: Name, tolerance: f64) -> SameWorkCheck {
    SameWorkCheck { now, first, tolerance }
}

pub struct Group {
    pub kind: Kind,
    /// They are read in each of the group's passes.
    pub checks: &'static [SameWorkCheck],
    /// How many launches that do other work are tried, before a sample goes without the group.
    pub tries: u32,
    pub metrics: &'static [Metric],
}

pub static GROUPS: [Group; 3] = [
    Group {
        kind: Kind::Traffic,
        checks: &[check(DURATION, DURATION, 0.1)],
        tries: 8,
        metrics: TRAFFIC,
    },
    Group {
        kind: Kind::Tensor,
        checks: &[check(DURATION, DURATION, 0.1), check(L2_WRITES, L2_WRITES, 0.03)],
        tries: 8,
        metrics: TENSOR,
    },
    Group {
        kind: Kind::Patched,
        checks: &[check(c"smsp__sass_inst_executed.sum", INSTRUCTIONS, 0.03)],
        tries: 3,
        metrics: ARITHMETIC,
    },
];

/// Volta and Turing need several passes for these, so what matters most comes first.
#[rustfmt::skip]
const TRAFFIC: &[Metric] = &[
    metric(DURATION, "ns", &[]),
    metric(INSTRUCTIONS, "inst", &[]),
    metric(c"lts__t_sectors_srcunit_tex_op_read.sum", "sector", &[]),
    metric(TENSOR_CYCLES, "cycle", &[]),
    metric(HALF_ON_TENSOR, "inst", &[]),
    metric(c"sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed", "%", &[]),
    metric(c"sm__cycles_elapsed.avg.per_second", "hz", &[]),
    metric(c"sm__warps_active.avg.pct_of_peak_sustained_active", "%", &[]),
    metric(c"dram__bytes_read.sum", "byte", &[c"dram__bytes_op_read.sum"]),
    metric(c"dram__bytes_write.sum", "byte", &[c"dram__bytes_op_write.sum"]),
    metric(L2_WRITES, "sector", &[]),
    metric(c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum", "sector",
        &[c"syslts__t_sectors_srcunit_tex_aperture_sysmem_op_read.sum"]),
    metric(c"lts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum", "sector",
        &[c"syslts__t_sectors_srcunit_tex_aperture_sysmem_op_write.sum"]),
];

/// Each chip has some of these, and no two that it has count the same operation.
#[rustfmt::skip]
const TENSOR: &[Metric] = &[
    metric(c"sm__ops_path_tensor_src_bf16_dst_fp32.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_tf32_dst_fp32.sum", "",
        &[c"sm__ops_path_tensor_src_tf32_dst_fp32_realtime.sum"]),
    metric(c"sm__ops_path_tensor_src_fp16.sum", "", &[
        c"sm__ops_path_tensor_op_hgmma_src_fp16.sum",
        c"sm__ops_path_tensor_op_hmma_src_fp16_dst_fp16.sum",
        c"sm__ops_path_tensor_op_hmma_src_fp16_dst_fp32.sum",
    ]),
    metric(c"sm__ops_path_tensor_src_fp16_dst_fp16.sum", "",
        &[c"sm__ops_path_tensor_src_fp16_dst_fp16_realtime.sum"]),
    metric(c"sm__ops_path_tensor_src_fp16_dst_fp32.sum", "",
        &[c"sm__ops_path_tensor_src_fp16_bf16_tf32_dst_fp32.sum"]),
    metric(c"sm__ops_path_tensor_src_fp64.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_fp8.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_fp8_dst_fp16.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_fp8_dst_fp32.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp16.sum", "", &[]),
    metric(c"sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp32.sum", "",
        &[c"sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp32_realtime.sum"]),
    metric(c"sm__ops_path_tensor_src_fp4_dst_fp32.sum", "", &[]),
];

const ARITHMETIC: &[Metric] = &[
    metric(c"smsp__sass_thread_inst_executed_op_dadd_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_dmul_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_dfma_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_fadd_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_fmul_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_ffma_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_hadd_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_hmul_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_hfma_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_fadd2_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_fmul2_pred_on.sum", "inst", &[]),
    metric(c"smsp__sass_thread_inst_executed_op_ffma2_pred_on.sum", "inst", &[]),
];
