//! A board's idle power, from its sensors alone.

use super::meter::Meter;
use super::series::Series;

/// The lowest power is taken over at least this long.
const WINDOW_S: f64 = 0.3;
const IDLE_UTILIZATION_PCT: f64 = 5.0;

/// The power of the quietest window, or `None` if the board does not seem to have been idle.
pub(super) fn idle_power(meter: &Meter, utilization: &Series) -> Option<f64> {
    let count = ((WINDOW_S / meter.interval) as usize).clamp(1, meter.power.0.len());
    let mean = |points: &[(f64, f64)]| points.iter().map(|p| p.1).sum::<f64>() / count as f64;
    let means = || meter.power.0.chunks_exact(count).map(mean);
    let (lowest, highest) = (means().reduce(f64::min)?, means().reduce(f64::max)?);
    let rested = match utilization.values().reduce(f64::min) {
        Some(least) => least <= IDLE_UTILIZATION_PCT,
        None => lowest < 0.6 * highest,
    };
    rested.then_some(lowest)
}
