//! Views against the plainest computation of the same figures.

use std::collections::BTreeMap;

use gpuscope_core::view;
use gpuscope_core::{Frame, Selection, Sink, Trace, Window};
use gpuscope_format::StrId;
use gpuscope_format::schema::{kernels, ranges};

const NAMES: [&str; 3] = ["Gemm", "softmax", "gemm_small"];

fn sink() -> Sink {
    Sink::new("test")
}

/// Kernels on three streams, in many chunks: some of no length, some long, some overlapping.
fn kernels(rng: &mut fastrand::Rng, count: i64) -> (Trace, Vec<kernels::Row>) {
    let mut sink = sink();
    let names = NAMES.map(|name| sink.intern(name));
    let mut time_ns = rng.i64(-1_000_000..1_000_000);
    for _ in 0..count {
        time_ns += rng.i64(0..40);
        let longest = if rng.u8(..100) == 0 { 20_000 } else { 30 };
        sink.push(kernels::Row {
            start_ns: time_ns,
            end_ns: time_ns + rng.i64(0..longest),
            name: names[rng.usize(..3)],
            stream: Some(rng.i64(0..3)),
            grid_x: Some(rng.i64(1..4)),
            ..Default::default()
        });
        if rng.u16(..1000) == 0 {
            sink.flush().unwrap();
        }
    }
    let trace = Trace::new(vec![sink.finish().unwrap()]).unwrap();
    let rows = trace.records().unwrap().into_iter().map(|(_, row)| row).collect();
    (trace, rows)
}

fn rows<const N: usize>(frame: &Frame, names: [&str; N]) -> Vec<[i64; N]> {
    let columns = names.map(|name| frame.column::<i64>(name));
    (0..frame.rows).map(|row| std::array::from_fn(|column| columns[column][row])).collect()
}

#[test]
fn every_bucket_is_exact_at_every_zoom() {
    let mut rng = fastrand::Rng::with_seed(1);
    for count in [1, 300, 20_000, 100_000] {
        let (trace, events) = kernels(&mut rng, count);
        let (first_ns, last_ns) = trace.span().unwrap();
        for _ in 0..10 {
            let length = ((last_ns - first_ns) >> rng.u32(..10)) + 1;
            let start = rng.i64(first_ns - 5..=last_ns - length + 5);
            let (buckets, window) =
                (rng.i64(1..12), Window::new(Some(start), Some(start + length)));
            let frame = view::timeline(&trace, buckets, window, None).unwrap();
            let names = ["stream", "start_ns", "end_ns", "busy_ns", "count"];
            let (found, shown) =
                (rows(&frame, names), rows(&frame, ["event_start_ns", "event_end_ns"]));

            let mut covered = 0;
            for (&[stream, from, to, busy_ns, count], &[start_ns, end_ns]) in
                found.iter().zip(&shown)
            {
                let inside = |start: i64, end: i64| end.min(to) - start.max(from);
                let bucket = Window::new(Some(from), Some(to));
                let here = events.iter().filter(|event| {
                    event.stream == Some(stream) && bucket.overlaps(event.start_ns, event.end_ns)
                });
                let times: Vec<_> = here.map(|e| inside(e.start_ns, e.end_ns)).collect();
                assert_eq!((count, busy_ns), (times.len() as i64, times.iter().sum()));
                assert_eq!(Some(&inside(start_ns, end_ns)), times.iter().max());
                assert!((to - from) * buckets <= length * 3 / 2 + buckets * 2);
                covered += events
                    .iter()
                    .filter(|e| e.stream == Some(stream) && (from..to).contains(&e.start_ns))
                    .filter(|e| window.overlaps(e.start_ns, e.start_ns))
                    .count();
            }
            let begun = events.iter().filter(|e| window.overlaps(e.start_ns, e.start_ns));
            assert_eq!(covered, begun.count());
        }
    }
}

#[test]
fn ranges_keep_their_depth_in_any_window() {
    let mut sink = sink();
    // An inner range is recorded first when it ends first, though both start together.
    for (start_ns, end_ns) in [(0, 10), (20, 30), (0, 50), (60, 70), (0, 100), (100, 120)] {
        sink.push(ranges::Row { start_ns, end_ns, ..Default::default() });
        sink.flush().unwrap();
    }
    let trace = Trace::new(vec![sink.finish().unwrap()]).unwrap();
    let depths = |from, to| {
        let frame = view::timeline(&trace, 1000, Window::new(from, to), Some("ranges")).unwrap();
        let mut found = rows(&frame, ["depth", "event_start_ns", "event_end_ns"]);
        found.dedup();
        found
    };
    let all = [[0, 0, 100], [0, 100, 120], [1, 0, 50], [1, 60, 70], [2, 0, 10], [2, 20, 30]];
    assert_eq!(depths(None, None), all);
    assert_eq!(depths(Some(25), Some(26)), [all[0], all[2], all[5]]);
}

#[test]
fn a_search_finds_the_nearest_match_in_the_selection() {
    let mut rng = fastrand::Rng::with_seed(2);
    let (whole, events) = kernels(&mut rng, 3000);
    let (first_ns, last_ns) = whole.span().unwrap();
    for _ in 0..200 {
        let start_ns = rng.i64(first_ns - 10..last_ns);
        let window = Window { start_ns, end_ns: rng.i64(start_ns + 1..last_ns + 10) };
        let trace = whole.select(Selection { window, ..Selection::ALL });
        let matches = events.iter().filter(|event| {
            window.overlaps(event.start_ns, event.end_ns)
                && trace.strings().get(event.name) != "softmax"
        });
        let starts = matches.map(|event| event.start_ns);
        let time_ns = rng.i64(first_ns - 100..last_ns + 100);
        let find = |text, backward| {
            view::find_event(&trace, text, time_ns, backward, false)
                .unwrap()
                .column("start_ns")
                .pop()
        };
        assert_eq!(find("GEMM", false), starts.clone().filter(|&t| t >= time_ns).min());
        assert_eq!(find("GEMM", true), starts.filter(|&t| t < time_ns).max());
        assert_eq!(find("conv", false), None);
    }
}

#[test]
fn bins_and_shapes_account_for_every_run() {
    let (trace, events) = kernels(&mut fastrand::Rng::with_seed(3), 5000);
    let id = |name: StrId| i64::from(name.0);
    let bins = view::duration_histogram(&trace).unwrap();
    let bins = rows(&bins, ["name", "low_ns", "high_ns", "count"]);
    for &[name, low_ns, high_ns, count] in &bins {
        let holds = |e: &&kernels::Row| (low_ns..=high_ns).contains(&(e.end_ns - e.start_ns));
        assert_eq!(
            events.iter().filter(|e| id(e.name) == name).filter(holds).count() as i64,
            count
        );
        assert!((high_ns - low_ns) * 32 <= low_ns);
    }
    assert_eq!(bins.iter().map(|bin| bin[3]).sum::<i64>(), 5000);

    let mut expected = BTreeMap::<_, [i64; 2]>::new();
    for event in &events {
        let [count, total_ns] =
            expected.entry([id(event.name), event.grid_x.unwrap()]).or_default();
        (*count, *total_ns) = (*count + 1, *total_ns + event.end_ns - event.start_ns);
    }
    let shapes = view::launch_shapes(&trace).unwrap();
    let found = rows(&shapes, ["name", "grid_x"]).into_iter();
    assert_eq!(
        found.zip(rows(&shapes, ["count", "total_ns"])).collect::<BTreeMap<_, _>>(),
        expected
    );
}
