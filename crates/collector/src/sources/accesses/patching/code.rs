//! Finds the kernels that reach memory by instructions which no patch can see.
//!
//! The Sanitizer API of 13.0 has no hook for copies through a tensor map, which is how cuBLAS and
//! CUTLASS read their operands from Hopper on. Older ones may have none for bulk copies.

use foldhash::HashMap;
use object::{Object, ObjectSection};

const INSTRUCTION_BYTES: usize = 16;
const OPCODE_MASK: u16 = 0x1ff;
/// What `ptxas` makes of `cp.async.bulk.tensor` and `cp.reduce.async.bulk.tensor`, for sm_90 to sm_120.
const TENSOR_OPCODES: [u16; 3] = [0x1b4, 0x1b5, 0x1b6];
/// And of the same without `.tensor`.
const BULK_OPCODES: [u16; 2] = [0x1ba, 0x1bb];
/// And of `fence.proxy.tensormap`, or with this bit set, of `prefetch.tensormap`.
const FENCE_OPCODE: u16 = 0x1b9;
const PREFETCH_BIT: u32 = 82;

/// The hardest to see of a function's ways to memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum MemoryPath {
    #[default]
    Plain,
    Bulk,
    TensorMap,
    /// A tensor map in global memory, which has to be fenced before use.
    StoredTensorMap,
}

/// The code of one module.
#[derive(Default)]
pub struct Code {
    /// Only those that are not plain.
    kernels: HashMap<Box<[u8]>, MemoryPath>,
    /// That of its other functions, which any kernel may call.
    shared: MemoryPath,
    /// Whether the filter lets any of its kernels through.
    pub is_wanted: bool,
}

fn path(text: &[u8]) -> MemoryPath {
    let of = |instruction: &[u8; INSTRUCTION_BYTES]| {
        let bits = u128::from_le_bytes(*instruction);
        match bits as u16 & OPCODE_MASK {
            FENCE_OPCODE if bits >> PREFETCH_BIT & 1 == 0 => MemoryPath::StoredTensorMap,
            opcode if TENSOR_OPCODES.contains(&opcode) => MemoryPath::TensorMap,
            opcode if BULK_OPCODES.contains(&opcode) => MemoryPath::Bulk,
            _ => MemoryPath::Plain,
        }
    };
    text.as_chunks().0.iter().map(of).max().unwrap_or_default()
}

impl Code {
    /// `None` if it is no ELF file.
    pub fn read(cubin: &[u8], wants: impl Fn(&[u8]) -> bool) -> Option<Code> {
        let copy = (!cubin.as_ptr().cast::<u64>().is_aligned()).then(|| cubin.to_vec());
        let cubin = copy.as_deref().unwrap_or(cubin);
        let file = object::File::parse(cubin).ok()?;
        let named = |prefix: &'static [u8]| {
            file.sections().filter_map(move |section| {
                Some((section.name_bytes().ok()?.strip_prefix(prefix)?, section))
            })
        };
        // Only a kernel has a bank of constants for its arguments.
        let kernels: foldhash::HashSet<_> =
            named(b".nv.constant0.").map(|(name, _)| name).collect();
        let mut code =
            Code { is_wanted: kernels.iter().any(|name| wants(name)), ..Code::default() };
        for (name, section) in named(b".text.") {
            match path(section.data().ok()?) {
                MemoryPath::Plain => {}
                path if kernels.contains(name) => drop(code.kernels.insert(name.into(), path)),
                path => code.shared = code.shared.max(path),
            }
        }
        Some(code)
    }

    pub fn path_of(&self, kernel: &[u8]) -> MemoryPath {
        self.kernels.get(kernel).copied().unwrap_or_default().max(self.shared)
    }
}
