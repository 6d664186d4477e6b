fn main() {
    // Threads, exit handlers and other libraries' tables point into this library, so a
    // `dlclose` by NVTX or the driver must not unmap it.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
