//! Builds the collector, which the wheel carries beside the extension.
//!
//! One library cannot be both: a C program that loaded it would lack Python's symbols.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const LIBRARY: &str = "libgpuscope_collector.so";

fn main() {
    println!("cargo::rerun-if-env-changed=PYO3_BUILD_EXTENSION_MODULE");
    println!("cargo::rerun-if-env-changed=GPUSCOPE_SKIP_COLLECTOR");
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    // Only a build for Python needs it, not a lint or a test. CUDA itself needs Linux.
    if env::var_os("PYO3_BUILD_EXTENSION_MODULE").is_none()
        || env::var_os("GPUSCOPE_SKIP_COLLECTOR").is_some()
        || variable("CARGO_CFG_TARGET_OS") != "linux"
    {
        return;
    }
    for input in ["../collector", "../format", "../allocator", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    // The outer cargo holds the lock on the usual target folder. This one lies within that,
    // above OUT_DIR, whose name changes with settings that do not concern the collector.
    let folder = out.ancestors().nth(3).unwrap_or(&out).join("collector");
    let profile = if variable("PROFILE") == "release" { "release" } else { "quick" };
    let status = Command::new(variable("CARGO"))
        .args(["build", "--profile", profile, "--manifest-path", "../collector/Cargo.toml"])
        .args(["--target", &target, "--target-dir"])
        .arg(&folder)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be started");
    assert!(status.success(), "the collector did not build");
    let built = folder.join(target).join(profile).join(LIBRARY);
    std::fs::copy(built, out.join(LIBRARY)).expect("the collector was built");
}
