//! One recording: which sources it has, and the thread that drives them until it ends.

mod entry;
mod intercept;
mod probe;
mod requests;

use std::sync::Once;
use std::thread;
use std::time::Duration;

use gpuscope_format::word;

use crate::nvidia::callbacks::{MULTIPLE_SUBSCRIBERS, Subscription};
use crate::nvidia::cupti::Cupti;
use crate::nvidia::driver::Driver;
use crate::runtime::options::{Mode, Options};
use crate::runtime::writer::WriterThread;
use crate::runtime::{log, os, queue, traced};
use crate::sources::accesses::Accesses;
use crate::sources::activity::{self, Activity, switch_work};
use crate::sources::counters::{self, Counters};
use crate::sources::graphs::{self, Graphs};
use crate::sources::host::Host;
use crate::sources::nvtx::{Ranges, nccl, ranges};
use crate::sources::operators::Operators;
use crate::sources::pacing::Pacing;
use crate::sources::pools::Pools;
use crate::sources::sensors::Sensors;
use crate::sources::windows::{self, Windows};
use crate::sources::{Lifetime, Source};
use crate::stacks;
use requests::{Request, Running};

const POLL: Duration = Duration::from_millis(20);

struct Session {
    sources: Vec<Box<dyn Source>>,
    subscription: Option<Subscription>,
    writer: Option<WriterThread>,
    _running: Running,
}

fn start(options: Options) -> Result<(), String> {
    let _running = Running::claim().ok_or("this process is being recorded already")?;
    os::quiet_panics();
    if options.mode != Mode::Injected {
        queue::clear();
        ranges::clear();
        nccl::clear();
    }
    queue::open_here();
    traced::reset(options.raw("continuous").is_some());
    let mut session = Session { sources: Vec::new(), subscription: None, writer: None, _running };
    let no_thread = |error| format!("cannot start a thread: {error}");
    let write_stacks = stacks::start();
    session.add_sources(&options).map_err(no_thread)?;
    let drains = session.sources.iter().filter_map(|source| source.drain()).chain([write_stacks]);
    session.writer = Some(WriterThread::start(&options, drains.collect()).map_err(no_thread)?);
    // Registered after CUPTI's and NVML's own handlers, so it runs before them.
    static AT_EXIT: Once = Once::new();
    // SAFETY: this library is never unloaded.
    AT_EXIT.call_once(|| unsafe {
        libc::atexit(requests::at_exit);
    });
    os::spawn("gpuscope", move || session.run(options.window.end_ns)).map(drop).map_err(no_thread)
}

impl Session {
    fn add(&mut self, source: Option<impl Source + 'static>) {
        self.sources.extend(source.map(|source| Box::new(source) as _));
    }

    /// The list of sources.
    fn add_sources(&mut self, options: &Options) -> std::io::Result<()> {
        self.add(Some(Ranges));
        self.add(Some(Pools::start()));
        let mut traced = options.mode != Mode::SensorsOnly;
        if traced {
            intercept::exits();
            self.add(Some(Operators::start(options)));
            self.add(options.get("separate_energy").map(Pacing::start));
            let accesses = Accesses::start(options);
            let needs_cupti = !accesses.as_ref().is_some_and(Accesses::excludes_cupti);
            self.add(accesses);
            if needs_cupti && let Err((code, why)) = self.add_cupti_sources(options) {
                self.end(Lifetime::Activity);
                log::warn(code, format!("kernels are not recorded: {why}"));
                if code != "no-cupti" {
                    return Ok(());
                }
                traced = false;
            }
        }
        self.add(Some(Sensors::start(options, traced)?));
        Ok(())
    }

    /// An error has a diagnostic's code, and the reason.
    fn add_cupti_sources(&mut self, options: &Options) -> Result<(), (&'static str, String)> {
        Driver::load().map_err(|why| ("no-driver", why))?;
        let cupti = Cupti::load(&options.packages()).map_err(|why| ("no-cupti", why))?;
        let busy = ("stepped-aside", "another profiler has CUPTI, which serves only one.".into());
        if cupti.is_tracing() {
            return Err(busy);
        }
        self.subscription = match Subscription::new(cupti) {
            // Inside a running program the subscriber may be a profiler that has long finished.
            Err(MULTIPLE_SUBSCRIBERS) if options.mode == Mode::Injected => return Err(busy),
            subscription => subscription.ok(),
        };
        let activity = Activity::start(cupti, options).map_err(|why| ("no-cupti", why))?;
        let restart = || _ = requests::ask(Request::Restart);
        // It comes first, so that its last window is closed before the last flush.
        self.add(
            traced::is_continuous().then(|| Windows::start(cupti, switch_work, restart, options)),
        );
        self.add(Some(activity));
        if options.raw("host").is_none() && options.raw("accesses").is_none() {
            let failed = |error| log::warn("no-host", format!("stacks are not sampled: {error}"));
            self.add(Host::start(options.window).map_err(failed).ok());
        }
        match options.raw("counters") {
            Some(_) if self.subscription.is_some() => self.add(Counters::start(cupti, options)),
            Some(_) => counters::give_up("another profiler has CUPTI's callbacks.".into()),
            None => {}
        }
        self.add(Some(Graphs));
        let listeners: Vec<_> = self.sources.iter().filter_map(|it| it.listener()).collect();
        match &self.subscription {
            Some(subscription) => subscription.listen(&listeners, graphs::add_node),
            None => {
                self.sources.iter_mut().for_each(|source| source.replace_callbacks());
                self.sources.iter().for_each(|source| source.callbacks_taken());
            }
        }
        intercept::other_profilers(cupti.library);
        Ok(())
    }

    fn run(mut self, end_ns: i64) {
        while !self.writer.as_ref().is_none_or(WriterThread::has_failed) {
            let asked = [Request::Exit, Request::Stop].into_iter().find(|end| end.is_made());
            if let Some(end) = asked.or((os::now_ns() > end_ns).then_some(Request::StepAside)) {
                return self.leave_gpu(end);
            }
            self.serve();
            self.sources.iter_mut().for_each(|source| source.poll());
            thread::park_timeout(POLL);
        }
    }

    fn serve(&mut self) {
        if Request::Unsubscribe.is_made() {
            if self.subscription.is_some() {
                self.sources.iter_mut().for_each(|source| source.replace_callbacks());
                self.give_up_callbacks();
                let message = "the job subscribed to CUPTI's callbacks, so later driver \
                               allocations have no stack";
                log::note(word::INFO, "subscriber-taken", 1, message.into());
            }
            Request::Unsubscribe.answer();
        }
        if Request::StepAside.is_made() {
            if self.sources.iter().any(|source| source.lifetime() == Lifetime::Activity) {
                let message = "the job started a profiler of its own, and CUPTI serves only one. \
                               The trace keeps the kernels so far, and has none from here on.";
                log::warn("stepped-aside", message.into());
                self.give_up_callbacks();
                self.leave_gpu(Request::StepAside);
            }
            Request::StepAside.answer();
        }
        if Request::Checkpoint.is_made() {
            self.sources.iter().for_each(|source| source.settle(Request::Checkpoint.timeout()));
            self.writer.iter().for_each(WriterThread::catch_up);
            Request::Checkpoint.answer();
        }
        if Request::Restart.is_made() {
            if let Some(Err(why)) = self.restart_cupti() {
                log::warn("no-cupti", format!("later kernels are not recorded: {why}"));
                self.end(Lifetime::Activity);
            }
            Request::Restart.answer();
        }
    }

    /// `None` if that is not safe after all.
    fn restart_cupti(&mut self) -> Option<Result<(), String>> {
        let cupti = Cupti::get().filter(|_| self.subscription.is_some())?;
        let prepare = || activity::take_all(cupti);
        windows::while_job_is_still(prepare, || {
            self.subscription = None;
            // SAFETY: the records are decoded, and no thread of the job's is inside CUDA.
            unsafe { activity::detach(cupti) };
            let subscription = Subscription::new(cupti).map_err(|status| cupti.explain(status))?;
            activity::attach(cupti, Mode::Injected)?;
            self.subscription.insert(subscription).enable_listeners();
            Ok(())
        })
    }

    fn give_up_callbacks(&mut self) {
        if self.subscription.is_some() {
            self.end(Lifetime::Callbacks);
            self.sources.iter().for_each(|source| source.callbacks_taken());
        }
    }

    fn leave_gpu(&mut self, reason: Request) {
        self.sources.iter().for_each(|source| source.settle(reason.timeout()));
        self.end(Lifetime::Activity);
        self.writer.iter().for_each(WriterThread::catch_up);
        self.end(Lifetime::LastRecord);
    }

    /// Ends the callbacks, and stops the sources that live no longer than `lifetime`.
    fn end(&mut self, lifetime: Lifetime) {
        self.sources.retain(|source| source.lifetime() > Lifetime::Callbacks);
        self.subscription = None;
        self.sources.retain(|source| source.lifetime() > lifetime);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.end(Lifetime::LastRecord);
        queue::close();
        if let Some(writer) = self.writer.take() {
            writer.finish();
        }
        stacks::clear();
    }
}
