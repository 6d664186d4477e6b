//! The modules that a thread is inside, read from its Python frames.
//!
//! PyTorch's forward hooks would tell them too. But `torch.compile` guards on those, so adding
//! or removing one in mid-run makes it compile again.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::hash::BuildHasher;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};

use crate::runtime::dynamic::{Library, bytes};
use crate::runtime::os::{self, PerProcess};
use crate::stacks;

/// The code object of `Module.__call__`, or 0 if modules are not read from frames.
pub static CALL_CODE: AtomicUsize = AtomicUsize::new(0);

/// Under these functions, `torch.compile` runs operators on fake tensors, or times its kernels.
const COMPILERS: [&[u8]; 4] = [
    b"compile_inner",
    b"compile_fx_inner",
    b"autotune_to_one_config",
    b"coordinate_descent_tuning",
];
/// In an object, a type and a weak reference.
const OBJECT_TYPE: usize = 8;
const TYPE_NAME: usize = 24;
const REFERENT: usize = 16;

#[derive(Clone, Copy)]
pub struct ModuleCall {
    pub module: usize,
    /// A hash of the module and of the frames that called it.
    pub id: u64,
}

/// Where a thread is in its Python code.
#[derive(Default)]
pub struct Position {
    /// Of the frames and their modules. 0 if the thread runs no Python.
    pub hash: u64,
    /// Outermost first.
    pub modules: Vec<ModuleCall>,
    pub is_compiling: bool,
}

impl Position {
    /// It may wait for the interpreter's lock, so the caller holds no lock of the collector's.
    pub fn here() -> Position {
        let (mut here, call_code) = (Position::default(), CALL_CODE.load(Relaxed));
        for frame in stacks::running_frames() {
            let module = (frame.code() == call_code).then(|| frame.first_argument());
            here.modules.extend(module.map(|module| ModuleCall { module, id: here.hash }));
            let hash = FixedState::default().hash_one((frame.code(), frame.offset(), module));
            here.hash = here.hash.wrapping_add(hash);
            here.is_compiling |= COMPILERS.contains(&frame.function());
        }
        here.modules.reverse();
        for call in &mut here.modules {
            call.id = here.hash.wrapping_sub(call.id);
        }
        thread_local!(static NAMED: Cell<u64> = const { Cell::new(0) });
        if !here.is_compiling && NAMED.replace(here.hash) != here.hash {
            here.modules.iter().for_each(|call| learn_names(call.module));
        }
        here
    }
}

/// Each module's weak reference and name, by its address.
type Names = HashMap<usize, (usize, Vec<u8>)>;

static NAMES: PerProcess<Mutex<Names>> = PerProcess::new();

/// # Safety
/// `object` is live, and has a pointer at `offset`.
unsafe fn field(object: usize, offset: usize) -> usize {
    // SAFETY: the caller's promise.
    unsafe { ((object + offset) as *const usize).read_volatile() }
}

/// Whether the reference is still to that module, and not to a dead one at the same address.
fn refers_to(reference: usize, module: usize) -> bool {
    // SAFETY: `NAMES` owns the weak reference.
    unsafe { field(reference, REFERENT) == module }
}

pub fn name(module: usize) -> Option<Vec<u8>> {
    let names = os::lock(NAMES.get());
    names.get(&module).filter(|known| refers_to(known.0, module)).map(|known| known.1.clone())
}

/// Names a new module by its class, and those inside it by their paths from it.
fn learn_names(root: usize) {
    static API: OnceLock<Option<Api>> = OnceLock::new();
    if os::lock(NAMES.get()).get(&root).is_some_and(|known| refers_to(known.0, root)) {
        return;
    }
    let Some(api) = API.get_or_init(Api::find) else { return };
    // SAFETY: a frame of this thread keeps `root` alive. The thread has only just left Python
    // for an operator, so it may take the interpreter's lock again.
    unsafe {
        let state = (api.lock)();
        let found = api.named_modules(root);
        let mut names = os::lock(NAMES.get());
        let mut unused: Vec<_> =
            found.into_iter().filter_map(|(module, named)| names.insert(module, named)).collect();
        if names.len() > names.capacity() * 3 / 4 {
            let dead = names.extract_if(|&module, known| !refers_to(known.0, module));
            unused.extend(dead.map(|(_, known)| known));
        }
        drop(names);
        unused.into_iter().for_each(|(reference, _)| (api.release)(reference));
        (api.unlock)(state);
    }
}

/// Python's C interface. None of these runs Python code, which `torch.compile` would intercept.
struct Api {
    lock: unsafe extern "C" fn() -> c_int,
    unlock: unsafe extern "C" fn(c_int),
    attributes: unsafe extern "C" fn(usize, *mut ()) -> usize,
    item: unsafe extern "C" fn(usize, *const c_char) -> usize,
    next: unsafe extern "C" fn(usize, *mut isize, *mut usize, *mut usize) -> c_int,
    text: unsafe extern "C" fn(usize) -> *const c_char,
    weak_reference: unsafe extern "C" fn(usize, usize) -> usize,
    hold: unsafe extern "C" fn(usize),
    release: unsafe extern "C" fn(usize),
    clear_error: unsafe extern "C" fn(),
}

impl Api {
    fn find() -> Option<Api> {
        let program = Library::program()?;
        // SAFETY: these have had these signatures in every release.
        unsafe {
            Some(Api {
                lock: program.get("PyGILState_Ensure")?,
                unlock: program.get("PyGILState_Release")?,
                attributes: program.get("PyObject_GenericGetDict")?,
                item: program.get("PyDict_GetItemString")?,
                next: program.get("PyDict_Next")?,
                text: program.get("PyUnicode_AsUTF8")?,
                weak_reference: program.get("PyWeakref_NewRef")?,
                hold: program.get("Py_IncRef")?,
                release: program.get("Py_DecRef")?,
                clear_error: program.get("PyErr_Clear")?,
            })
        }
    }

    /// In the order of `Module.named_modules`, so that a shared module gets its first path.
    ///
    /// # Safety
    /// The thread has the interpreter's lock, and `root` is live.
    unsafe fn named_modules(&self, root: usize) -> Vec<(usize, (usize, Vec<u8>))> {
        let (mut found, mut seen) = (Vec::new(), HashSet::default());
        // SAFETY: each module is held while it waits, since an allocation may collect garbage.
        unsafe {
            let class = bytes(field(field(root, OBJECT_TYPE), TYPE_NAME) as *const c_char);
            let mut waiting = vec![(root, class.to_vec())];
            (self.hold)(root);
            while let Some((module, path)) = waiting.pop() {
                let reference =
                    if seen.insert(module) { (self.weak_reference)(module, 0) } else { 0 };
                if reference != 0 {
                    waiting.extend(self.children(module, &path).into_iter().rev());
                    found.push((module, (reference, path)));
                }
                // A child may be `None`, to which there is no weak reference.
                (self.clear_error)();
                (self.release)(module);
            }
        }
        found
    }

    /// # Safety
    /// As for `named_modules`. The caller releases each child.
    unsafe fn children(&self, module: usize, path: &[u8]) -> Vec<(usize, Vec<u8>)> {
        let (mut children, mut position, mut key, mut child) = (Vec::new(), 0, 0, 0);
        // SAFETY: the caller's promise. `next` finds nothing in what is not a dictionary.
        unsafe {
            let attributes = (self.attributes)(module, null_mut());
            if attributes != 0 {
                let all = (self.item)(attributes, c"_modules".as_ptr());
                while all != 0 && (self.next)(all, &mut position, &mut key, &mut child) != 0 {
                    (self.hold)(child);
                    children.push((child, [path, bytes((self.text)(key))].join(&b'.')));
                }
                (self.release)(attributes);
            }
        }
        children
    }
}
