//! Scans against sorting and filtering the same rows.

use gpuscope_core::{Control, Error, Selection, Sink, Trace, Window};
use gpuscope_format::schema::kernels::{self, Row};

/// Many small chunks that overlap in time, with ties. `stream` numbers the rows.
fn jumbled(rng: &mut fastrand::Rng) -> (Trace, Vec<Row>) {
    let mut sink = Sink::new("test");
    let reach = 1 << rng.u32(..9);
    let mut rows = Vec::new();
    for index in 0..rng.i64(1..400) {
        let start_ns = index / 2 + rng.i64(0..reach);
        let (end_ns, stream) = (start_ns + rng.i64(0..5), Some(index));
        let (device, graph) = (Some(index % 2), (index % 37 == 0).then_some(index));
        rows.push(Row { start_ns, end_ns, stream, device, graph, ..Row::default() });
        sink.push(rows[index as usize]);
        if rng.u8(..20) == 0 {
            sink.flush().unwrap();
        }
    }
    (Trace::new(vec![sink.finish().unwrap()]).unwrap(), rows)
}

#[test]
fn ordered_is_a_stable_sort_of_the_selection() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let (trace, mut rows) = jumbled(&mut rng);
        let (start, end) = (rng.i64(-50..100), rng.i64(100..500));
        let window = Window::new(Some(start), Some(end));
        let trace = trace.select(Selection { window, devices: Some(vec![1]), ranks: None });
        rows.retain(|row| row.device == Some(1) && row.start_ns < end);
        rows.retain(|row| row.end_ns > start || row.start_ns == start);
        rows.sort_by_key(|row| row.start_ns);

        let scan =
            trace.scan(kernels::TABLE, &[kernels::col::stream, kernels::col::graph]).sparse();
        assert_eq!(scan.count().unwrap(), rows.len() as u64);
        let mut found = Vec::new();
        for batch in scan.ordered(0) {
            found.extend(batch.unwrap().records::<Row>().map(|row| (row.stream, row.graph)));
        }
        assert!(found.into_iter().eq(rows.iter().map(|row| (row.stream, row.graph))));
    }
}

#[test]
fn a_cancelled_scan_stops() {
    let control = Control::default();
    let trace = jumbled(&mut fastrand::Rng::with_seed(2)).0.with_control(&control);
    control.cancel();
    let scan = trace.scan_all(kernels::TABLE);
    assert!(matches!(scan.count(), Err(Error::Interrupted)));
    assert!(matches!(scan.ordered(0).next(), Some(Err(Error::Interrupted))));
}

#[test]
fn added_parts_leave_earlier_ranks_alone() {
    let part = |rank, start_ns| {
        let mut sink = Sink::new("test");
        sink.default_rank = rank;
        sink.push(Row { start_ns, end_ns: 100, ..Row::default() });
        sink.finish().unwrap()
    };
    let trace = Trace::new(vec![part(None, 1), part(None, 2)]).unwrap();
    let trace = trace.with(vec![part(Some(0), 3), part(Some(7), 4)]).unwrap();
    let found: Vec<_> =
        trace.records::<Row>().unwrap().iter().map(|r| (r.0, r.1.start_ns)).collect();
    assert_eq!(found, [(0, 1), (1, 2), (2, 3), (7, 4)]);
}
