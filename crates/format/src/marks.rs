//! The names of the ranges that mark a step.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Phase {
    #[default]
    Unlabelled,
    Train,
    Prefill,
    Decode,
    Mixed,
}

impl Phase {
    pub const ALL: [Phase; 5] =
        [Phase::Unlabelled, Phase::Train, Phase::Prefill, Phase::Decode, Phase::Mixed];

    pub fn name(self) -> Option<String> {
        (self != Phase::Unlabelled).then(|| format!("{self:?}").to_lowercase())
    }
}

/// The sorts of mark, the most trusted first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Source {
    Vllm,
    Sglang,
    Named,
    Optimizer,
}

#[derive(Clone, Copy)]
pub struct Label {
    pub source: Source,
    pub phase: Phase,
    pub tokens: Option<u32>,
}

fn number_after(text: &str, prefix: &str) -> Option<u32> {
    let rest = text.split_once(prefix)?.1;
    rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())].parse().ok()
}

/// A name without the number that tells its instances apart.
pub fn stem(name: &str) -> &str {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || " #_-:=[]()".contains(c))
}

pub fn label(name: &str) -> Option<Label> {
    let label = |source, phase, tokens| Some(Label { source, phase, tokens });
    if name.starts_with("Optimizer.step#") {
        return label(Source::Optimizer, Phase::Train, None);
    }
    // As in `execute_32_context_0(...)_generation_32(...)`, which counts requests of each phase.
    if name.starts_with("execute_") {
        let phase = match (number_after(name, "_context_")?, number_after(name, "_generation_")?) {
            (0, _) => Phase::Decode,
            (_, 0) => Phase::Prefill,
            _ => Phase::Mixed,
        };
        return label(Source::Vllm, phase, number_after(name, "execute_"));
    }
    // As in `step[DECODE bs=32]`.
    if let Some(mode) = name.strip_prefix("step[").filter(|mode| mode.contains("bs=")) {
        let tokens = number_after(mode, "toks=");
        return match mode.split(' ').next()? {
            "DECODE" => label(Source::Sglang, Phase::Decode, number_after(mode, "bs=")),
            "EXTEND" | "PREFILL" => label(Source::Sglang, Phase::Prefill, tokens),
            "MIXED" => label(Source::Sglang, Phase::Mixed, tokens),
            _ => label(Source::Sglang, Phase::Unlabelled, None),
        };
    }
    // nsys writes NVTX's default domain as a leading colon.
    let stem = Some(stem(name).trim_start_matches(':')).filter(|stem| stem.len() < 24)?;
    let stem = stem.to_ascii_lowercase().replace(['_', ' '], "");
    let kind = ["step", "iter", "iteration"].iter().find_map(|end| stem.strip_suffix(end))?;
    match kind {
        "" | "profiler" | "time" | "global" => label(Source::Named, Phase::Unlabelled, None),
        "train" | "training" => label(Source::Named, Phase::Train, None),
        "decode" => label(Source::Named, Phase::Decode, None),
        _ => None,
    }
}
