//! What a tensor is for, judged by the phase of training that made it and by what it outlives.

use serde::{Deserialize, Serialize};

/// Where a stack has frames of several phases, the later one here wins: a forward pass that is
/// recomputed belongs to the backward pass, and so does one inside an optimizer's closure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Phase {
    Setup,
    Optimizer,
    OptimizerSetup,
    Forward,
    Backward,
}

impl Phase {
    pub fn of_frame(path: &str, function: &str) -> Option<Phase> {
        let in_modules = path.contains("torch/nn/");
        let in_autograd =
            path.contains("torch/autograd/") || path.contains("torch/utils/checkpoint");
        let in_optimizer = path.contains("torch/optim/") || path.ends_with("/optimizer.py");
        Some(match function {
            "backward" | "<backward>" | "_engine_run_backward" => Phase::Backward,
            "grad" | "recompute_fn" | "unpack_hook" if in_autograd => Phase::Backward,
            _ if function.starts_with("torch::autograd::Engine::") => Phase::Backward,
            "forward" => Phase::Forward,
            "_call_impl" if in_modules => Phase::Forward,
            "_init_group" | "load_state_dict" if in_optimizer => Phase::OptimizerSetup,
            _ if in_optimizer => Phase::Optimizer,
            "_apply" | "__init__" | "reset_parameters" if in_modules => Phase::Setup,
            "from_pretrained" => Phase::Setup,
            _ => return None,
        })
    }

    pub fn of_range(name: &str) -> Option<Phase> {
        let is = |word: &str| name.eq_ignore_ascii_case(word);
        if name.starts_with("Optimizer.step") || is("optimizer") || is("optimizer.step") {
            Some(Phase::Optimizer)
        } else if name.starts_with("autograd::engine::") || is("backward") {
            Some(Phase::Backward)
        } else if name.starts_with("nn.Module:") || name.ends_with(".forward") || is("forward") {
            Some(Phase::Forward)
        } else {
            None
        }
    }
}

/// When a phase was last seen up to an instant, and first seen after it.
#[derive(Clone, Copy, Debug, Default)]
struct PhaseTimes {
    before: Option<i64>,
    after: Option<i64>,
}

/// The phases around one instant. That is enough to judge every block that is live then.
#[derive(Clone, Debug)]
pub(crate) struct Phases {
    time_ns: i64,
    forward: PhaseTimes,
    backward: PhaseTimes,
    optimizer: PhaseTimes,
    /// The last allocation of the backward pass that is under way at the instant, or comes next.
    backward_end_ns: i64,
}

impl Phases {
    pub fn around(time_ns: i64) -> Phases {
        let (forward, backward, optimizer) = Default::default();
        Phases { time_ns, forward, backward, optimizer, backward_end_ns: i64::MIN }
    }

    pub fn saw(&mut self, phase: Phase, time_ns: i64) {
        let pass_over = self.forward.after.or(self.optimizer.after).is_some_and(|t| t < time_ns);
        let times = match phase {
            Phase::Setup => return,
            Phase::Forward => &mut self.forward,
            Phase::Optimizer | Phase::OptimizerSetup => &mut self.optimizer,
            Phase::Backward => &mut self.backward,
        };
        if time_ns <= self.time_ns {
            times.before = times.before.max(Some(time_ns));
        } else {
            times.after = Some(times.after.map_or(time_ns, |first| first.min(time_ns)));
        }
        if phase == Phase::Backward && !pass_over {
            self.backward_end_ns = self.backward_end_ns.max(time_ns);
        }
    }

    /// The kind of a block that `phase` made, and that is live at the instant. `like_parameter`
    /// says whether a parameter has its size, if the parameters are known.
    pub fn kind(
        &self,
        phase: Option<Phase>,
        start_ns: i64,
        end_ns: Option<i64>,
        like_parameter: Option<bool>,
    ) -> Option<&'static str> {
        let end = end_ns.unwrap_or(i64::MAX);
        let outlives = |seen: PhaseTimes| {
            seen.before.is_some_and(|t| t > start_ns) || seen.after.is_some_and(|t| t <= end)
        };
        // What a backward pass finds in place and frees on its way was saved for it.
        let saved = outlives(self.backward) && end <= self.backward_end_ns;
        let phase = phase.or(saved.then_some(Phase::Forward))?;
        let lasting = match phase {
            Phase::Setup | Phase::OptimizerSetup => true,
            Phase::Optimizer => end_ns.is_none() || outlives(self.forward),
            Phase::Forward => outlives(self.backward) || self.backward.after.is_none(),
            Phase::Backward if outlives(self.optimizer) || outlives(self.forward) => true,
            // An optimizer that allocates nothing and has no range leaves no sign of its step.
            // But a pass that failed, or that the trace cuts short, leaves its temporaries too.
            Phase::Backward if self.optimizer.after.is_none() && end > self.backward_end_ns => {
                like_parameter.or(self.forward.after.map(|_| true))?
            }
            Phase::Backward => false,
        };
        Some(match phase {
            _ if !lasting => "temporaries",
            Phase::Setup => "parameters",
            Phase::Optimizer | Phase::OptimizerSetup => "optimizer_state",
            Phase::Forward => "activations",
            Phase::Backward => "gradients",
        })
    }
}
