//! What every target does with its input: load it as a user would, and read all that came out.

use std::sync::Once;

use gpuscope_core::import::{self, Input, Options};
use gpuscope_core::{Control, Trace};
use gpuscope_format::{Kind, NULL, StrId, schema};

/// Keeps parallel work on the fuzzer's own thread, which makes coverage repeatable.
pub fn use_one_thread() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread();
        pool.build_global().unwrap();
    });
}

pub fn load(bytes: &[u8]) {
    load_all(&[bytes], &Options::default());
}

/// An error is a fine outcome. A panic, a hang or a large allocation is not.
pub fn load_all(files: &[&[u8]], options: &Options) {
    use_one_thread();
    let inputs =
        files.iter().map(|bytes| Input::Bytes { bytes: bytes.to_vec(), name: "input".into() });
    if let Ok(trace) = import::load(inputs.collect(), options, &Control::default()) {
        read_all(&trace);
    }
}

/// The number of rows in each table, once every one of them has proved sound.
pub fn read_all(trace: &Trace) -> Vec<usize> {
    let count = |table: &&'static gpuscope_format::Table| {
        let check = |rows: &mut usize, batch: &gpuscope_format::Batch| {
            *rows += batch.rows;
            if let Some((start, end)) = table.time_columns() {
                assert!(batch.column(start).iter().zip(batch.column(end)).all(|(a, b)| a <= b));
            }
            for (_, cells) in
                table.columns.iter().zip(&batch.columns).filter(|c| c.0.kind == Kind::Str)
            {
                for &cell in cells.iter().filter(|&&cell| cell != NULL) {
                    trace.strings().get(StrId(cell as u32));
                }
            }
        };
        trace.scan_all(table).fold(|| 0, check, |rows, more| *rows += more).unwrap()
    };
    schema::ALL.iter().map(count).collect()
}
