//! `gpuscope-generator FOLDER STEPS RANKS [kernels-only]`
//!
//! Writes `FOLDER/rank<N>.bin` for a made-up training job, and prints the planted answers as
//! JSON, a line for each rank. The same arguments always give the same files.

mod job;
mod model;
mod sensor;

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use gpuscope_format::{Compression, Writer};

use crate::job::{Job, Plan};

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let number = |index: usize| arguments.get(index)?.parse().ok().filter(|&n: &i64| n > 0);
    let (Some(steps), Some(ranks)) = (number(1), number(2)) else {
        eprintln!("usage: gpuscope-generator FOLDER STEPS RANKS [kernels-only]");
        std::process::exit(2);
    };
    let kernels_only = arguments.get(3).is_some_and(|word| word == "kernels-only");
    let (folder, plan) = (Path::new(&arguments[0]), Plan { steps, ranks, kernels_only });
    std::fs::create_dir_all(folder)?;

    let next = AtomicI64::new(0);
    let work = || -> io::Result<()> {
        loop {
            let rank = next.fetch_add(1, Relaxed);
            if rank >= ranks {
                return Ok(());
            }
            let file = BufWriter::new(File::create(folder.join(format!("rank{rank:03}.bin")))?);
            println!("{}", Job::new(Writer::new(file, Compression::Small), plan, rank).run()?);
        }
    };
    let threads = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })
}
