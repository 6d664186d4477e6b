//! Which calls to the runtime and the driver are recorded.
//!
//! PyTorch makes about 19 calls for each kernel, nearly all trivial, so they are enabled one by
//! one. They are chosen by the names that the loaded CUPTI gives, so no id is built in.

use super::cupti::Functions;
use crate::runtime::dynamic::text;

pub const DRIVER: u32 = 1;
pub const RUNTIME: u32 = 2;
/// Well above the number of functions in either interface.
const ID_LIMIT: u32 = 2048;

/// The name of every function, by domain and id. An id that is not in use has an empty name.
pub struct Calls([Vec<String>; 2]);

impl Calls {
    pub fn new(api: &Functions) -> Calls {
        let name = |domain, id| {
            let mut name = std::ptr::null();
            // SAFETY: on success CUPTI sets the pointer to a static string.
            unsafe { (api.cuptiGetCallbackName(domain, id, &mut name) == 0).then(|| text(name)) }
        };
        Calls([DRIVER, RUNTIME].map(|domain| {
            (0..ID_LIMIT)
                .map(|id| plain(&name(domain, id).unwrap_or_default()).to_owned())
                .collect()
        }))
    }

    pub fn name(&self, domain: u32, id: u32) -> Option<&str> {
        self.0.get(domain.checked_sub(1)? as usize)?.get(id as usize).map(String::as_str)
    }

    pub fn of_driver(&self) -> &[String] {
        &self.0[0]
    }

    pub fn ids(&self, domain: u32, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = u32> {
        (0..ID_LIMIT).filter(move |&id| self.name(domain, id).is_some_and(&wanted))
    }
}

/// The name as it is written in a program: no version, and no mark of the per-thread stream.
fn plain(name: &str) -> &str {
    let name = name.trim_start_matches('_');
    name.split_once('_').map_or(name, |(plain, _)| plain)
}

/// Launches, copies, waits, and the calls that allocate or free.
pub fn is_recorded(name: &str) -> bool {
    const STARTS: [&str; 14] = [
        "Memcpy",
        "Memset",
        "Malloc",
        "Free",
        "HostAlloc",
        "HostRegister",
        "HostUnregister",
        "MemAlloc",
        "MemFree",
        "MemHostAlloc",
        "MemCreate",
        "MemRelease",
        "MemMap",
        "MemUnmap",
    ];
    name.strip_prefix("cuda").or(name.strip_prefix("cu")).is_some_and(|verb| {
        STARTS.iter().any(|start| verb.starts_with(start))
            || verb.contains("Launch")
            || ["Synchronize", "WaitEvent"].iter().any(|end| verb.ends_with(end))
    })
}

pub fn launches_kernel(name: &str) -> bool {
    name.starts_with("cuLaunch") && name.contains("Kernel")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_decoration() {
        for raw in
            ["cudaLaunchKernel_v7000", "cudaLaunchKernel_ptsz_v7000", "__cudaLaunchKernel_v13000"]
        {
            assert_eq!(plain(raw), "cudaLaunchKernel");
        }
        assert_eq!(plain("cuMemcpyHtoD_v2_ptds"), "cuMemcpyHtoD");
    }
}
