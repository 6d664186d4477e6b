//! `--continuous`: counts and times every step, and traces the GPU's work only in windows.
//!
//! The thread that marks a step switches CUPTI, so that a window holds whole steps' launches.

mod api_calls;
mod calls;
mod mailbox;
mod restart;
mod schedule;

use std::hash::BuildHasher;
use std::sync::Mutex;

use foldhash::fast::FixedState;
use gpuscope_format::marks::{self, Label};
use gpuscope_format::word;

use super::{Lifetime, Source, host};
use crate::nvidia::callbacks::{self, CallbackData, Listener};
use crate::nvidia::calls::{DRIVER, is_recorded};
use crate::nvidia::cupti::Cupti;
use crate::runtime::options::Options;
use crate::runtime::os::{self, PerProcess, SECOND_NS};
use crate::runtime::writer::{Drain, Round};
use crate::runtime::{destination, log, queue, traced};
pub use calls::is_capturing;
use mailbox::{Mailbox, Message};
pub use restart::forbid as forbid_restart;
use schedule::Schedule;

const MAIL_NS: i64 = SECOND_NS / 5;
/// A row of `progress` spans a hundredth of the run so far, within these bounds.
const ROW_NS: (i64, i64) = (SECOND_NS / 10, SECOND_NS);

/// Turns tracing on or off, and gives a status.
type Switch = fn(&Cupti, bool) -> std::ffi::c_int;

#[derive(Default)]
struct State {
    /// `None` once there can be no more windows.
    cupti: Option<(&'static Cupti, Switch)>,
    /// Has the session's thread restart CUPTI, and waits for that.
    restart: Option<fn()>,
    schedule: Schedule,
    /// Stands for the one kind of mark that is counted.
    followed: Option<u64>,
}

static STATE: PerProcess<Mutex<State>> = PerProcess::new();

impl State {
    fn switch(&mut self, on: bool) {
        let Some((cupti, switch)) = self.cupti.filter(|_| on == traced::is_between()) else {
            return;
        };
        if !on {
            traced::close();
            switch(cupti, false);
            return;
        }
        if restart::note_tracing() {
            // A restart has turned them off.
            callbacks::add_calls(cupti, is_recorded);
        }
        if let status @ 1.. = switch(cupti, true) {
            switch(cupti, false);
            self.cupti = None;
            let error = cupti.explain(status);
            log::warn("no-cupti", format!("kernels are not recorded: CUPTI refuses ({error})"));
        } else {
            traced::open();
        }
    }
}

/// Tells the schedule of something, and then does as it says.
fn with_state<T>(work: impl FnOnce(&mut State, i64) -> T) -> Option<T> {
    let mut state = os::lock_or_give_up(STATE.get())?;
    let result = work(&mut state, os::now_ns());
    let on = state.schedule.is_tracing();
    if on == traced::is_between() && state.cupti.is_some() {
        calls::when_none(|| state.switch(on));
    }
    Some(result)
}

fn mark(name: &[u8], is_end: bool) -> Option<()> {
    let name = str::from_utf8(name).ok()?;
    let Label { source, .. } = marks::label(name)?;
    let stem = if source >= marks::Source::Named { marks::stem(name) } else { "" };
    let kind = FixedState::default().hash_one((source, stem));
    host::follow(os::thread_id() as u32);
    restart::note_mark();
    let ask = with_state(|State { schedule, followed, restart, .. }, now_ns| {
        if source == marks::Source::Optimizer && !is_end {
            schedule.steps_resume();
        } else if followed.is_none_or(|it| it == kind) || schedule.is_silent(now_ns) {
            *followed = Some(kind);
            schedule.mark(now_ns);
            traced::set_steady(schedule.is_steady());
            return restart.filter(|_| traced::is_steady());
        }
        None
    })??;
    let stalled_ns = restart::if_due(ask)?;
    with_state(|state, _| state.schedule.leave_out(stalled_ns))
}

/// Runs `restart` on the session's thread, if `prepare` agrees and the job has not moved meanwhile.
pub fn while_job_is_still<T>(
    prepare: impl FnOnce() -> bool,
    restart: impl FnOnce() -> T,
) -> Option<T> {
    (restart::is_awaited() && prepare()).then_some(())?;
    let _no_switch = os::lock_or_give_up(STATE.get())?;
    restart::if_safe(restart).inspect(|_| calls::forget())
}

/// Runs before the range is given its start.
#[inline]
pub fn range_begins(name: &[u8]) {
    if traced::is_continuous() && queue::is_open() {
        os::guard(None, || mark(name, false));
    }
}

/// Runs after the range has been given its end.
pub fn optimizer_ends(name: &[u8]) {
    if traced::is_continuous() && queue::is_open() {
        os::guard(None, || mark(name, true));
    }
}

fn on_call(domain: u32, name: &'static str, data: &CallbackData) {
    if !traced::is_continuous() {
        return;
    }
    restart::note_call(name, data);
    if domain == DRIVER {
        calls::count_launch(name, data);
    }
    api_calls::note(name, data);
}

pub struct Windows {
    polled_ns: i64,
}

impl Windows {
    pub fn start(
        cupti: &'static Cupti,
        switch: Switch,
        restart: fn(),
        options: &Options,
    ) -> Windows {
        queue::submit(0, |out| out.metadata("mode", "continuous", None, None));
        let message = "only a few steps were traced. Counts and totals of kernels, copies, calls, \
                       ranges and allocations are of those, and not of the whole run";
        log::note(word::INFO, "windows-only", 1, message.into());
        if cupti.is_unstable() {
            let message = "no window is traced, as this CUPTI can hang a job when one closes";
            log::warn("no-windows", message.into());
        }
        calls::forget();
        restart::reset(cupti, options);
        callbacks::CALL_HANDLER.get_or_init(|| on_call);
        callbacks::add_calls(cupti, is_recorded);
        let schedule = Schedule::new(os::now_ns(), options.get("window_every"));
        let cupti = (!cupti.is_unstable()).then_some((cupti, switch));
        *os::lock(STATE.get()) = State { cupti, restart: Some(restart), schedule, followed: None };
        Windows { polled_ns: os::monotonic_ns() }
    }
}

/// The exchange with `gpuscope capture`, on the writer thread.
#[derive(Default)]
struct Exchange {
    mailbox: Option<std::io::Result<Mailbox>>,
    read_ns: i64,
    /// For the capture under way, whether `on` has been said.
    has_begun: Option<bool>,
    begun_ns: i64,
}

impl Exchange {
    fn serve(&mut self) -> Option<()> {
        if self.mailbox.is_none() {
            let failed =
                |error: &_| log::warn("no-capture", format!("capture will not work: {error}"));
            self.mailbox = Some(Mailbox::create(destination::claimed()?).inspect_err(failed));
        }
        let mailbox = self.mailbox.as_ref()?.as_ref().ok()?;
        let is_due = os::monotonic_ns() - self.read_ns >= MAIL_NS;
        self.read_ns = if is_due { os::monotonic_ns() } else { self.read_ns };
        let message = is_due.then(|| mailbox.read()).flatten();
        if message.is_none() && self.has_begun.is_none() {
            return None;
        }
        let mut state = os::lock_or_give_up(STATE.get())?;
        let (State { cupti, schedule, .. }, now_ns) = (&mut *state, os::now_ns());
        let (is_waiting, is_under_way) = schedule.capture_state();
        let (reply, has_begun) = match (message, self.has_begun) {
            _ if cupti.is_none() => ("off".into(), None),
            (Some(Message::Where), _) => {
                let pace_ns = if schedule.is_silent(now_ns) { 0 } else { schedule.pace_ns() };
                (format!("at {} {pace_ns}", schedule.step), None)
            }
            (Some(Message::Open(capture)), _) => {
                schedule.ask(now_ns, capture);
                ("soon".into(), Some(false))
            }
            (_, Some(false)) if !is_waiting && (!is_under_way || !traced::is_between()) => {
                self.begun_ns = now_ns;
                ("on".into(), Some(true))
            }
            (_, Some(true)) if !is_under_way && traced::is_written(self.begun_ns) => {
                ("done".into(), None)
            }
            _ => return None,
        };
        drop(state);
        self.has_begun = has_begun;
        mailbox.write(&reply);
        Some(())
    }
}

impl Source for Windows {
    fn lifetime(&self) -> Lifetime {
        Lifetime::Activity
    }

    fn drain(&self) -> Option<Drain> {
        let (mut exchange, start_ns) = (Exchange::default(), os::now_ns());
        Some(Box::new(move |out, round| {
            let row = os::lock_or_give_up(STATE.get()).and_then(|mut state| {
                let now_ns = os::now_ns();
                let period_ns = ((now_ns - start_ns) / 100).clamp(ROW_NS.0, ROW_NS.1);
                state.schedule.take_row(now_ns, if round == Round::Last { 0 } else { period_ns })
            });
            row.into_iter().for_each(|row| out.progress(row));
            exchange.serve();
        }))
    }

    fn listener(&self) -> Option<Listener> {
        Some(Listener {
            wants: |_, name| calls::begins_or_ends_capture(name) || restart::is_watched(name),
            called: |_, name, data| {
                if calls::begins_or_ends_capture(name) {
                    calls::count_capture(name, data);
                }
            },
        })
    }

    fn poll(&mut self) {
        *os::lock(calls::POLLER.get()) = Some(std::thread::current());
        let polled_ns = std::mem::replace(&mut self.polled_ns, os::monotonic_ns());
        let was_stopped = self.polled_ns - polled_ns > SECOND_NS;
        with_state(|state, now_ns| state.schedule.poll(now_ns, was_stopped));
    }

    fn callbacks_taken(&self) {
        calls::forget();
        restart::forbid();
    }
}

impl Drop for Windows {
    /// Steps go on being counted.
    fn drop(&mut self) {
        restart::forbid();
        if let Some(mut state) = os::lock_or_give_up(STATE.get()) {
            state.switch(false);
            state.cupti = None;
        }
    }
}
