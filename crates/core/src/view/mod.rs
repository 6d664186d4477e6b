//! A trace reduced to what a screen can show.

mod find;
mod kernels;
mod lanes;
mod level;
mod timeline;

pub use self::find::find_event;
pub use self::kernels::{duration_histogram, launch_shapes};
pub use self::timeline::timeline;
