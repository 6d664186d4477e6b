//! The model of a job. Each concept is defined here once, and analyses take it from here.

mod calls;
mod category;
mod collectives;
mod coverage;
mod launches;
mod operators;
mod ranges;
mod steps;
mod work;

pub use self::calls::{Call, Role, SKEW_NS, Wait};
pub use self::category::Category;
pub use self::collectives::{
    Collective, CollectiveScan, GpuCollectives, Pattern, Peer, members_text, parse_members,
};
pub use self::coverage::{began_ns, coverage, is_continuous, windows};
pub use self::launches::{Launch, Subscriber, for_each, scan};
pub use self::operators::{
    Described, Describer, Operator, Operators, Pass, has_shapes, sample, sort_by_launch,
};
pub use self::ranges::Names;
pub use self::steps::{Phase, Step, median, step_counts, steps, unpaced_until};
pub use self::work::{Union, Work, WorkStream, size_class};
