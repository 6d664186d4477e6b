//! What a kernel is for.

use self::Category::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Category {
    Matmul,
    Convolution,
    Attention,
    Normalization,
    Reduction,
    Elementwise,
    Copy,
    Optimizer,
    Communication,
    Other,
}

/// Only this much of a name is read.
const LONGEST: usize = 1024;

/// Beginnings of words, in lower case and without underscores. The first row with a match decides,
/// so a specific row stands above the general ones that would also match.
#[rustfmt::skip]
const BY_NAME: &[(Category, &[&str])] = &[
    (Communication, &[
        "nccl", "rccl", "msccl", "nvshmem", "rocshmem", "deepep", "internode::", "internodell::",
        "intranode::", "crossdevicereduce", "allreduce", "allgather", "reducescatter", "alltoall",
        "all2all", "multimem", "symmetricmemory", "symmmem", "userbuffers", "quickreduce",
    ]),
    // Inductor names a kernel after the operators around it too, so only its own kind counts.
    (Attention, &["tritontemfusedflexattention", "tritonflex"]),
    (Matmul, &["tritontem"]),
    (Elementwise, &["tritonpoi"]),
    (Reduction, &["tritonred", "tritonper"]),
    (Copy, &["reshapeandcache", "nchwtonhwc", "nhwctonchw", "catarraybatchedcopy", "copyfunctor", "copy<", "transpose"]),
    (Copy, &["storekvcache", "indexselect", "vectorizedgather"]),
    // The helpers of cuDNN's fused attention, and of its convolutions by FFT.
    (Attention, &["computedotdoo", "convertdqto"]),
    (Convolution, &["gcgemm", "fft2dr2c", "fft2dc2r", "scalepackedtensor"]),
    (Reduction, &["lpnorm"]),
    (Elementwise, &["zerofunctor", "nonfinitecheck", "multitensorscale"]),
    (Optimizer, &["multitensorapply", "adam", "fusedsgd", "lambstage", "koptimizer", "tritonfor"]),
    (Attention, &["attention", "attn", "flashfwd", "flashbwd", "flash::", "fmha", "sdpa", "kvcachekernel", "mladecode"]),
    (Convolution, &[
        "fprop", "dgrad", "wgrad", "convol", "conv1d", "conv2d", "conv3d", "convdepthwise", "scudnn", "hcudnn",
        "winograd", "implicitgemm", "igemmfwd", "igemmbwd", "igemmwrw", "im2col", "col2im", "naiveconv",
    ]),
    (Matmul, &[
        "gemm", "gemv", "sgemm", "dgemm", "hgemm", "cgemm", "zgemm", "igemm",
         "nvjet", "matmul", "cijk", "splitkreduce", "wvsplitk", "marlin", "fusedmoekernel", "cutlass::kernel",
    ]),
    (Normalization, &[
        "layernorm", "rmsnorm", "lnfwd", "lnbwd",
        "batchnorm", "groupnorm", "instancenorm", "bnfw", "bnbw", "softmax", "gammabeta", "rowwisemoments",
    ]),
    (Reduction, &["reduce", "nllloss", "crossentropy", "scan", "cumsum", "pool"]),
    (Copy, &["directcopy", "copykernel", "memcpy", "memset", "copybuffer", "fillbuffer"]),
    (Elementwise, &["elementwise", "dropout", "actandmul", "gelu", "silu", "relu", "rotary", "rope"]),
];

/// Ends of operators' names, without underscores. Other operators leave it to their kernels.
#[rustfmt::skip]
const BY_OPERATOR: &[(Category, &[&str])] = &[
    (Matmul, &["mm", "mmv2", "::mv", "::addmv", "::dot", "::vdot", "matmul", "::linear", "addmmactivation"]),
    (Normalization, &["layernorm", "rmsnorm", "batchnorm", "groupnorm", "instancenorm", "softmax"]),
    (Reduction, &["::sum", "::mean", "::amax", "::amin", "::argmax", "::argmin", "::var", "::std", "vectornorm"]),
    (Copy, &["::copy", "::cat"]),
];

/// A name in lower case and without underscores, with the places where its words begin.
pub(super) struct Words {
    text: String,
    starts: Vec<usize>,
}

impl Words {
    pub fn of(name: &str) -> Words {
        let (mut words, mut before) = (Words { text: String::new(), starts: Vec::new() }, '_');
        // The types of a kernel's parameters say nothing of its purpose.
        for c in without_parameters(name).chars().take(LONGEST) {
            let capital = c.is_ascii_uppercase() && !before.is_ascii_uppercase();
            if c.is_ascii_alphabetic() && (capital || !before.is_ascii_alphabetic()) {
                words.starts.push(words.text.len());
            }
            words.text.extend((c != '_').then_some(c.to_ascii_lowercase()));
            before = c;
        }
        words
    }

    /// Whether a word begins with one of `parts`. So "hadamard" does not have "adam".
    pub fn has(&self, parts: &[&str]) -> bool {
        let text = self.text.as_bytes();
        let begins = |at: usize, part: &[u8]| text[at] == part[0] && text[at..].starts_with(part);
        self.starts.iter().any(|&at| parts.iter().any(|part| begins(at, part.as_bytes())))
    }
}

impl Category {
    pub const ALL: [Category; 10] = [
        Matmul,
        Convolution,
        Attention,
        Normalization,
        Reduction,
        Elementwise,
        Copy,
        Optimizer,
        Communication,
        Other,
    ];

    pub fn of_kernel(name: &str) -> Category {
        let words = Words::of(name);
        BY_NAME.iter().find(|(_, parts)| words.has(parts)).map_or(Other, |row| row.0)
    }

    /// The category of all that an operator such as `aten::mm` launches, if it has one.
    pub fn of_operator(name: &str) -> Option<Category> {
        if !name.contains("::") || name.contains("autograd::") {
            return None;
        }
        let words = Words::of(name);
        let stem = words.text.trim_end_matches("data").trim_end_matches("backward");
        let row = BY_OPERATOR.iter().find(|(_, ends)| ends.iter().any(|end| stem.ends_with(end)));
        match () {
            _ if words.has(&["attention", "attn"]) => Some(Attention),
            _ if words.has(&["conv"]) && !words.has(&["convert"]) => Some(Convolution),
            _ => row.map(|row| row.0),
        }
    }

    /// A kernel's category under an operator. A collective stays one, whoever launched it.
    pub fn under(self, operator: Option<Category>) -> Category {
        operator.filter(|_| self != Communication).unwrap_or(self)
    }

    /// Whether it is work for tensor cores, whose FLOPs make up MFU.
    pub fn is_dense(self) -> bool {
        matches!(self, Matmul | Convolution | Attention)
    }

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

fn without_parameters(name: &str) -> &str {
    let mut depth = 0;
    for (at, c) in name.bytes().enumerate().rev() {
        depth += i32::from(c == b')') - i32::from(c == b'(');
        if depth <= 0 {
            return if c == b'(' && at > 0 { &name[..at] } else { name };
        }
    }
    name
}
