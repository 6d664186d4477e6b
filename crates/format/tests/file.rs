//! Files written, damaged and read again.

use std::collections::HashMap;

use gpuscope_format::schema::{self, kernels};
use gpuscope_format::*;

fn random_batch(rng: &mut fastrand::Rng, table: &'static Table, names: &[StrId]) -> Batch {
    let rows = [1, 2, 70, 900][rng.usize(..4)];
    let mut batch = Batch { rows, ..Batch::new(table, Some(rng.i64(0..3))) };
    for (info, cells) in table.columns.iter().zip(&mut batch.columns) {
        let (nulls, shift) = (if info.required { 0 } else { rng.u8(..=2) }, rng.u32(..64));
        let mut cell = || match info.kind {
            _ if rng.u8(..2) < nulls => NULL,
            Kind::Str => names[rng.usize(..names.len())].to_cell(),
            Kind::Bool => rng.bool().to_cell(),
            Kind::Int | Kind::Float => rng.i64(NULL + 1..) >> shift,
        };
        cells.extend((0..rows).map(|_| cell()));
    }
    if let Some((start, end)) = table.time_columns() {
        for row in 0..rows {
            batch.columns[start][row] /= 8;
            batch.columns[end][row] = batch.columns[start][row] + rng.i64(0..1 << 40);
        }
    }
    batch
}

/// The batches of every chunk that is intact, and the strings.
fn read(bytes: &[u8]) -> Result<(Vec<Batch>, HashMap<StrId, String>), OpenError> {
    let source = bytes.to_vec();
    let (mut batches, mut strings) = (Vec::new(), HashMap::new());
    for chunk in Index::read(&source)?.chunks {
        match (chunk.header.content, chunk.body(&source)) {
            (Content::Rows(table), Ok(body)) => {
                batches.push(decode_rows(table, &chunk.header, &body, Projection::ALL).unwrap());
            }
            (Content::Strings, Ok(body)) => {
                let add = |id, text: &str| drop(strings.insert(id, text.to_owned()));
                decode_strings(&chunk.header, &body, add).unwrap();
            }
            _ => {}
        }
    }
    Ok((batches, strings))
}

fn random_file(seed: u64, compression: Compression) -> (Vec<u8>, Vec<Batch>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut writer = Writer::new(Vec::new(), compression);
    let names = ["alloc", "", "añ\0b", "sgemm"].map(|name| writer.intern(name));
    let batches: Vec<_> = schema::ALL.iter().map(|t| random_batch(&mut rng, t, &names)).collect();
    for batch in &batches {
        writer.push_batch(batch.clone());
        writer.flush().unwrap();
    }
    (writer.finish().unwrap(), batches)
}

#[test]
fn every_table_comes_back_as_written() {
    for seed in 0..12 {
        let (bytes, written) =
            random_file(seed, [Compression::Fast, Compression::Small][seed as usize % 2]);
        let (batches, strings) = read(&bytes).unwrap();
        assert_eq!(batches, written);
        assert_eq!(strings[&StrId(word::RESERVED + 1)], "añ\0b");
    }
}

#[test]
fn a_cut_file_keeps_every_whole_chunk() {
    let (bytes, written) = random_file(1, Compression::Small);
    let chunks = Index::read(&bytes).unwrap().chunks;
    for length in chunks.iter().flat_map(|c| [c.end() - 1, c.end(), c.end() + 9]).skip(1) {
        let whole = |c: &&Chunk| c.end() <= length && c.header.content != Content::Strings;
        let cut = bytes[..length as usize].to_vec();
        assert_eq!(read(&cut).unwrap().0, written[..chunks.iter().filter(whole).count()]);
        assert!(!Index::read(&cut).unwrap().finished);
    }
}

#[test]
fn damage_costs_one_chunk_and_no_name() {
    let (bytes, written) = random_file(2, Compression::Small);
    let mut rng = fastrand::Rng::with_seed(0);
    for chunk in Index::read(&bytes).unwrap().chunks {
        for kind in 0..9 {
            let at = match kind / 3 {
                0 => chunk.offset + rng.u64(1..44),
                _ => rng.u64(chunk.offset + 48..chunk.end() - 4),
            } as usize;
            let mut damaged = bytes.clone();
            match kind % 3 {
                0 => damaged[at] ^= 0x10,
                1 => drop(damaged.drain(at..at + 3)),
                _ => drop(damaged.splice(at..at, [0xee; 77])),
            }
            let (batches, strings) = read(&damaged).unwrap();
            let spared = |batch: &&Batch| Content::Rows(batch.table) != chunk.header.content;
            assert!(batches.iter().eq(written.iter().filter(spared)), "{chunk:?}, kind {kind}");
            assert_eq!(strings.len(), 3);
        }
    }
}

#[test]
fn files_that_cannot_be_read_are_told_apart() {
    let (bytes, written) = random_file(3, Compression::Fast);
    assert!(matches!(read(b""), Err(OpenError::Empty)));
    assert!(matches!(read(b"PAR1 and so on"), Err(OpenError::Foreign)));
    assert!(matches!(read(&bytes[..5]), Err(OpenError::Cut(5))));
    assert!(matches!(read(&bytes[..40]), Err(OpenError::Cut(40))));
    let mut newer = bytes;
    newer[8] = 9;
    assert_eq!(read(&newer).unwrap().0, written);
    newer[12..].fill(7);
    assert!(matches!(read(&newer), Err(OpenError::Newer { found: 9, supported: VERSION })));
}

#[test]
fn impossible_times_are_counted_and_left_out() {
    let mut writer = Writer::new(Vec::new(), Compression::Fast).sorted();
    for (start_ns, end_ns) in [(7, 9), (5, 4), (NULL, 3), (1, i64::MAX), (2, 2)] {
        writer.push(kernels::Row { start_ns, end_ns, ..Default::default() });
    }
    let (batches, _) = read(&writer.finish().unwrap()).unwrap();
    assert_eq!(batches[0].column(kernels::col::start_ns), [2, 7]);
    assert_eq!(batches[1].column(schema::diagnostics::col::count), [3]);
}

#[test]
fn a_write_error_is_kept_for_flush() {
    let mut room = [0; 20];
    let mut writer = Writer::new(&mut room[..], Compression::Fast);
    writer.push(kernels::Row::default());
    assert_eq!(writer.flush().unwrap_err().kind(), std::io::ErrorKind::WriteZero);
}

#[test]
fn table_ids_are_consecutive_and_words_distinct() {
    assert!(
        schema::ALL.iter().zip(1..).all(|(table, id)| table.id == id && table.columns.len() <= 64)
    );
    let distinct: std::collections::HashSet<_> = word::ALL.iter().collect();
    assert_eq!(distinct.len(), word::ALL.len());
    assert!(word::ALL.len() <= word::RESERVED as usize);
}
