//! A track for each object: its life, the gaps in which it was not needed, and each use.

use std::io::Write;

use super::json::Quoted;
use super::{Process, Timeline};
use crate::Result;
use crate::analysis::waste::{Track, for_each_track};

impl<W: Write> Timeline<'_, W> {
    pub(super) fn objects(&mut self) -> Result<()> {
        for_each_track(self.trace, self.rank, |track| self.track(&track))
    }

    fn track(&mut self, track: &Track) {
        let pid = self.pid(Process::Objects(track.device));
        self.last_id += 1;
        let (tid, size, address) = (self.last_id, track.size_bytes, track.address as u64);
        let layer = self.text(track.layer);
        let site = track.call_site.as_deref().unwrap_or(layer);
        let folders =
            site.split(" (").next().and_then(|path| path.rfind('/')).map_or(0, |at| at + 1);
        let name = format!("{} {address:#x}", &site[folders..]);
        self.events.label("thread", pid, tid, &name);

        let (layer, call_site) = (Quoted(layer), Quoted(track.call_site.as_deref().unwrap_or("")));
        let args = format!(
            r#""bytes":{size},"address":"{address:#x}","layer":{layer},"call site":{call_site}"#
        );
        let life = (track.start_ns, track.end_ns);
        self.events.slice((pid, tid), ("object", &format!("{size} bytes")), life, args);
        for &(start_ns, end_ns, rule) in &track.gaps {
            self.events.slice((pid, tid), ("waste", rule), (start_ns, end_ns), "");
        }
        for &(time_ns, name) in &track.uses {
            let (name, ts) = (Quoted(self.text(name)), self.events.time(time_ns));
            self.events.event(format_args!(
                r#""ph":"i","s":"t","cat":"access","name":{name},"pid":{pid},"tid":{tid},"ts":{ts}"#
            ));
        }
    }
}
