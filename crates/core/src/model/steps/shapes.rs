//! Tells prefill from decode by the shapes of attention, in steps that have no label.

use gpuscope_format::schema::ranges::{self, col};

use super::{Phase, Step};
use crate::model::has_shapes;
use crate::{Result, Trace};

/// The first input of each is `[batch, heads, queries, _]`.
const ATTENTION: [&str; 2] = ["aten::scaled_dot_product_attention", "aten::softmax"];

fn batch_and_queries(shapes: &str) -> Option<(u32, u32)> {
    let first = shapes.strip_prefix("[[")?.split(']').next()?;
    match first.split(',').map(|size| size.parse().ok()).collect::<Option<Vec<u32>>>()?[..] {
        [batch, _, queries, _] => Some((batch, queries)),
        _ => None,
    }
}

pub(super) fn label(trace: &Trace, rank: i64, steps: &mut [Step]) -> Result<()> {
    let strings = trace.strings();
    let trains = || strings.iter().any(|text| text.starts_with("autograd::engine::"));
    let labelled = steps.iter().any(|step| step.phase != Phase::Unlabelled);
    if steps.is_empty() || labelled || !has_shapes(trace) || trains() {
        return Ok(());
    }
    let (names, mut found) = (ATTENTION.map(|name| strings.find(name)), steps.to_vec());
    let scan = trace.scan(ranges::TABLE, &[col::start_ns, col::name, col::shapes]);
    for batch in scan.unsampled().rank(rank).batches() {
        for row in batch?.records::<ranges::Row>().filter(|row| names.contains(&Some(row.name))) {
            let at = found.partition_point(|step| step.end_ns <= row.start_ns);
            if let Some(step) = found.get_mut(at).filter(|step| step.holds(row.start_ns))
                && let Some((batch, queries)) =
                    row.shapes.and_then(|shapes| batch_and_queries(strings.get(shapes)))
            {
                let phase = if queries == 1 { Phase::Decode } else { Phase::Prefill };
                (step.phase, step.tokens) = match [Phase::Unlabelled, phase].contains(&step.phase) {
                    true => (phase, batch.checked_mul(queries)),
                    false => (Phase::Mixed, None),
                };
            }
        }
    }
    // A model that never takes one query alone generates no tokens.
    if found.iter().any(|step| step.phase == Phase::Decode) {
        steps.copy_from_slice(&found);
    }
    Ok(())
}
