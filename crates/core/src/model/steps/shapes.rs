//! Counts tokens, and tells prefill from decode, by the shapes of attention.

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
    let counted = steps.iter().any(|step| step.tokens.is_some());
    if steps.is_empty() || counted || !has_shapes(trace) || trains() {
        return Ok(());
    }
    let labelled = steps.iter().any(|step| step.phase != Phase::Unlabelled);
    let (names, mut found) = (ATTENTION.map(|name| strings.find(name)), steps.to_vec());
    let scan = trace.scan(ranges::TABLE, &[col::start_ns, col::name, col::shapes]).rank(rank);
    // A few steps can give the tokens of their phase, but not the phases of the others.
    for batch in if labelled { scan } else { scan.unsampled() }.batches() {
        for row in batch?.records::<ranges::Row>().filter(|row| names.contains(&Some(row.name))) {
            let at = found.partition_point(|step| step.end_ns <= row.start_ns);
            if let Some(step) = found.get_mut(at).filter(|step| step.holds(row.start_ns))
                && let Some((batch, queries)) =
                    row.shapes.and_then(|shapes| batch_and_queries(strings.get(shapes)))
            {
                let phase = if queries == 1 { Phase::Decode } else { Phase::Prefill };
                if step.phase == phase || (!labelled && step.phase == Phase::Unlabelled) {
                    (step.phase, step.tokens) = (phase, batch.checked_mul(queries));
                } else if !labelled {
                    (step.phase, step.tokens) = (Phase::Mixed, None);
                }
            }
        }
    }
    // A model that never takes one query alone generates no tokens.
    if found.iter().any(|step| step.phase == Phase::Decode) {
        steps.copy_from_slice(&found);
    }
    Ok(())
}
