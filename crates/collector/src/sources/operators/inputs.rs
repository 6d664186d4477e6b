//! An operator's shapes, types, scalar arguments and sequence number.
//!
//! PyTorch exports no function for these, so they are read from its structures. Nothing is read
//! until a call with known arguments has shown where everything is.

use std::ffi::c_void;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::{ptr, slice};

use super::torch::Torch;
use crate::runtime::os;

/// The arguments that are described, and the tensors or numbers of one list.
const MAX_INPUTS: usize = 64;
const MAX_TENSORS: usize = 1024;
const MAX_NUMBERS: usize = 16;
/// A tensor with more dimensions keeps its sizes behind a pointer.
const INLINE_DIMENSIONS: usize = 5;

/// From the start of a `ListImpl` to its vector.
const ITEMS: usize = 16;
/// From a `TensorImpl`'s number of dimensions to its sizes, its `numel` and its type.
const SIZES: usize = 8;
const NUMEL: usize = 96;
const DTYPE: usize = 104;

/// `c10::ScalarType`, to which releases only append.
const DTYPES: &str = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 \
    complex128 bool qint8 quint8 qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 \
    bits16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64 uint1 \
    uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7 float8_e8m0fnu \
    float4_e2m1fn_x2";

#[repr(C)]
struct IValue {
    payload: usize,
    tag: u32,
}

pub struct Layout {
    /// In a `RecordFunction`: the inputs' address, which follows the sequence number and
    /// precedes their count.
    inputs: usize,
    /// In a `TensorImpl`: its number of dimensions.
    dimensions: usize,
    undefined: usize,
    tensor: u32,
    list: u32,
    int: u32,
    float: u32,
    flag: u32,
    dtypes: Vec<&'static str>,
}

pub static LAYOUT: OnceLock<Layout> = OnceLock::new();

/// The word at an address that may be anything. The kernel refuses a bad one.
fn peek(address: usize) -> Option<usize> {
    let (mut reader, writer) = io::pipe().ok()?;
    let mut word = [0; size_of::<usize>()];
    // SAFETY: only the kernel reads from the address.
    let written = unsafe { libc::write(writer.as_raw_fd(), address as *const c_void, word.len()) };
    drop(writer);
    (written > 0 && reader.read_exact(&mut word).is_ok()).then_some(usize::from_ne_bytes(word))
}

fn holds(address: usize, words: &[usize]) -> bool {
    words.iter().zip(0..).all(|(&word, index)| peek(address.wrapping_add(8 * index)) == Some(word))
}

/// The `Start` of a callback that learns the layout from the call in `hooks/_operators.py`.
pub unsafe extern "C" fn learn(result: *mut usize, function: *const c_void) -> *mut usize {
    os::guard(None, || LAYOUT.set(Layout::find(function as usize)?).ok());
    // SAFETY: C++ passes room for the result.
    unsafe { result.write(0) };
    result
}

/// # Safety
/// `address` holds a `T`.
unsafe fn read<T>(address: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { ptr::read(address as *const T) }
}

/// # Safety
/// `address` holds `count` of `T`, unless that is none.
unsafe fn array<'a, T>(address: usize, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { slice::from_raw_parts(address as *const T, count) } }
}

fn write_list<T>(
    text: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write_item: impl FnMut(&mut Vec<u8>, T),
) {
    text.push(b'[');
    for (index, item) in items.into_iter().enumerate() {
        text.extend((index > 0).then_some(b','));
        write_item(text, item);
    }
    text.push(b']');
}

fn write_number(text: &mut Vec<u8>, number: i64) {
    let _ = write!(text, "{number}");
}

impl Layout {
    /// The arguments are `(bfloat16[3, 5, 7], [11, 13], 17, 0.5, True)`.
    fn find(function: usize) -> Option<Layout> {
        let inputs = (8..512)
            .step_by(8)
            .find(|at| holds(function + at - 8, &[usize::MAX]) && holds(function + at + 8, &[5]))?;
        let values = peek(function + inputs)?;
        let value = |index: usize| {
            let at = values.checked_add(index * size_of::<IValue>())?;
            Some((peek(at)?, peek(at + 8)? as u32))
        };
        let [tensor, list, int, float, flag] = [0, 1, 2, 3, 4].map(value);
        let (tensor, list, int, float, flag) = (tensor?, list?, int?, float?, flag?);
        let dimensions =
            (0..256).step_by(8).find(|&at| holds(tensor.0.wrapping_add(at), &[3, 3, 5, 7]))?;
        let dtypes: Vec<_> = DTYPES.split(' ').collect();
        let dtype = usize::from(peek(tensor.0 + dimensions + DTYPE)? as u16);
        let items = peek(list.0.wrapping_add(ITEMS))?;
        let agrees = dtypes.get(dtype) == Some(&"bfloat16")
            && holds(tensor.0 + dimensions + NUMEL, &[3 * 5 * 7])
            && holds(items, &[11])
            && holds(items + size_of::<IValue>(), &[13])
            && holds(list.0 + ITEMS + 8, &[items + 2 * size_of::<IValue>()])
            && (int.0, float.0 as u64, flag.0 as u8) == (17, 0.5f64.to_bits(), 1);
        agrees.then_some(Layout {
            inputs,
            dimensions,
            undefined: Torch::get()?.undefined?,
            tensor: tensor.1,
            list: list.1,
            int: int.1,
            float: float.1,
            flag: flag.1,
            dtypes,
        })
    }

    /// # Safety
    /// `function` is a live `RecordFunction`.
    pub unsafe fn sequence(&self, function: usize) -> Option<i64> {
        // SAFETY: `find` saw it there.
        Some(unsafe { read(function + self.inputs - 8) }).filter(|&number| number >= 0)
    }

    /// Appends the columns `shapes`, `dtypes` and `arguments`, each after a zero byte. It appends
    /// nothing if a tensor has no plain shape, as a nested one has not.
    ///
    /// # Safety
    /// `function` is a `RecordFunction` whose `Start` is running, and which was asked for inputs.
    pub unsafe fn describe(&self, function: usize, text: &mut Vec<u8>) {
        // SAFETY: the caller's promise.
        let inputs: &[IValue] = unsafe {
            let [address, count] = read(function + self.inputs);
            array(address, MAX_INPUTS.min(count))
        };
        let (before, mut is_plain) = (text.len(), true);
        let mut write_shape = |text: &mut Vec<u8>, value: &IValue| {
            let sizes = self.tensor(value).map_or(Some(&[][..]), |tensor| self.sizes(tensor));
            is_plain &= sizes.is_some();
            write_list(text, sizes.unwrap_or_default().iter().copied(), write_number);
        };
        text.push(0);
        write_list(text, inputs, |text, value| match self.items(value) {
            tensors if tensors.len() <= MAX_TENSORS && self.first_tensor(tensors).is_some() => {
                write_list(text, tensors, &mut write_shape);
            }
            _ => write_shape(text, value),
        });
        if !is_plain || inputs.is_empty() {
            return text.truncate(before);
        }
        for (index, value) in inputs.iter().enumerate() {
            text.push(if index == 0 { 0 } else { b',' });
            if let Some(tensor) = self.tensor(value).or(self.first_tensor(self.items(value))) {
                // SAFETY: `find` saw a tensor's type there.
                let dtype: u16 = unsafe { read(tensor + DTYPE) };
                text.extend(self.dtypes.get(usize::from(dtype)).unwrap_or(&"unknown").bytes());
            }
        }
        for (index, value) in inputs.iter().enumerate() {
            text.push(if index == 0 { 0 } else { b'|' });
            let items = self.items(value);
            let is_number = |item: &IValue| item.tag == self.int || item.tag == self.flag;
            if value.tag == self.list && items.len() <= MAX_NUMBERS && items.iter().all(is_number) {
                write_list(text, items, |text, item| self.write_scalar(text, item));
            } else {
                self.write_scalar(text, value);
            }
        }
    }

    /// The address of a defined tensor's number of dimensions.
    fn tensor(&self, value: &IValue) -> Option<usize> {
        let is_defined = value.tag == self.tensor && value.payload != self.undefined;
        is_defined.then(|| value.payload + self.dimensions)
    }

    /// A list of indices may start with `None`.
    fn first_tensor(&self, items: &[IValue]) -> Option<usize> {
        items.iter().take(MAX_NUMBERS).find_map(|item| self.tensor(item))
    }

    fn sizes<'a>(&self, tensor: usize) -> Option<&'a [i64]> {
        // SAFETY: the address came from `tensor`, and the operator's caller keeps that alive.
        let (sizes, numel): (&[i64], i64) = unsafe {
            let (count, at) = (read(tensor), tensor + SIZES);
            let address = if count > INLINE_DIMENSIONS { read(at) } else { at };
            (array(address, count), read(tensor + NUMEL))
        };
        let product = sizes.iter().fold(1, |product: i64, &size| product.wrapping_mul(size));
        // A nested tensor has a zero for each dimension.
        let is_nested = sizes.len() > 1 && sizes.iter().all(|&size| size == 0);
        (product == numel && !is_nested).then_some(sizes)
    }

    fn items<'a>(&self, value: &'a IValue) -> &'a [IValue] {
        if value.tag != self.list {
            return &[];
        }
        // SAFETY: the tag says that this is a `ListImpl`, whose vector `find` saw.
        unsafe {
            let [start, end]: [usize; 2] = read(value.payload + ITEMS);
            array(start, (end - start) / size_of::<IValue>())
        }
    }

    fn write_scalar(&self, text: &mut Vec<u8>, &IValue { payload, tag }: &IValue) {
        if tag == self.int {
            write_number(text, payload as i64);
        } else if tag == self.float {
            let _ = write!(text, "{:?}", f64::from_bits(payload as u64));
        } else if tag == self.flag {
            text.extend(if payload as u8 == 0 { "False" } else { "True" }.bytes());
        }
    }
}
