//! What PyTorch writes on a collective's kernel, and beside the events, about its process groups.

use std::collections::BTreeMap;

use gpuscope_format::StrId;
use gpuscope_format::schema::{collective_calls, communicators, kernels};

use super::event::integer;
use super::json::{Scan, Scanner};
use super::scalar::Scalar;
use crate::Sink;
use crate::import::decimal::scaled;
use crate::import::dtype_bytes;
use crate::model::{Pattern, members_text, parse_members};

/// More groups than this are not described, so that memory stays bounded.
const MAX_GROUPS: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Args<'a> {
    kind: Scalar<'a>,
    group: Scalar<'a>,
    description: Scalar<'a>,
    ranks: Scalar<'a>,
    size: Scalar<'a>,
    sequence: Scalar<'a>,
    dtype: Scalar<'a>,
    inputs: Scalar<'a>,
    outputs: Scalar<'a>,
    source: Scalar<'a>,
    destination: Scalar<'a>,
}

impl<'a> Args<'a> {
    /// Takes the value of any key, and keeps it if it is one of a collective's.
    #[inline(always)]
    pub fn scan(args: &mut Option<Box<Self>>, scanner: &mut Scanner<'a>, key: &[u8]) -> Scan<()> {
        let field: for<'b> fn(&'b mut Args<'a>) -> &'b mut Scalar<'a> = match key {
            b"Collective name" => |args| &mut args.kind,
            b"Process Group Name" => |args| &mut args.group,
            b"Process Group Description" => |args| &mut args.description,
            b"Process Group Ranks" => |args| &mut args.ranks,
            b"Group size" => |args| &mut args.size,
            b"Seq" => |args| &mut args.sequence,
            b"dtype" => |args| &mut args.dtype,
            b"In msg nelems" => |args| &mut args.inputs,
            b"Out msg nelems" => |args| &mut args.outputs,
            b"Src Rank" => |args| &mut args.source,
            b"Dst Rank" => |args| &mut args.destination,
            _ => return scanner.skip(),
        };
        *field(args.get_or_insert_default()) = scanner.scalar()?;
        Ok(())
    }
}

/// The members of each group in `distributedInfo.pg_config`, by its name.
pub type Config = BTreeMap<String, Vec<i64>>;

pub fn config(scanner: &mut Scanner, groups: &mut Config) -> Scan<()> {
    scanner.array(|scanner| {
        let (mut name, mut ranks) = (None, Vec::new());
        scanner.object(|scanner, key| match key {
            b"pg_name" => scanner.scalar().map(|text| name = Some(text.text().0.into_owned())),
            b"ranks" => scanner.array(|scanner| integer(scanner).map(|rank| ranks.extend(rank))),
            _ => scanner.skip(),
        })?;
        groups.extend(name.filter(|_| !ranks.is_empty()).map(|name| (name, ranks)));
        Ok(())
    })
}

/// The groups that each rank's kernels name.
#[derive(Default)]
pub struct Groups {
    seen: BTreeMap<(Option<i64>, StrId), (String, communicators::Row)>,
    pub config: Config,
}

impl Groups {
    pub fn push(&mut self, sink: &mut Sink, rank: Option<i64>, kernel: &kernels::Row, args: &Args) {
        let number = |value: Scalar| scaled(value.raw, 0).filter(|&number| number >= 0);
        let kind = Pattern::of(&args.kind.text().0);
        let name = [args.group, args.ranks].into_iter().find(|name| !name.is_null());
        let communicator = name.map(|name| {
            let name = name.text().0;
            let id = sink.intern(&name);
            if self.seen.len() < MAX_GROUPS && !self.seen.contains_key(&(rank, id)) {
                let description = args.description.text().0;
                let is_described = !matches!(&*description, "" | "undefined");
                let members = parse_members(&args.ranks.text().0);
                let row = communicators::Row {
                    communicator: Some(id),
                    description: is_described.then(|| sink.intern(&description)),
                    size: number(args.size),
                    members: members.map(|ranks| sink.intern(&members_text(&ranks))),
                    ..Default::default()
                };
                self.seen.insert((rank, id), (name.into_owned(), row));
            }
            id
        });
        let elements = match (kind, number(args.inputs), number(args.outputs)) {
            (Pattern::ReduceScatter, _, outputs) | (_, None | Some(0), outputs) => outputs,
            (_, inputs, _) => inputs,
        };
        let bytes = dtype_bytes(&args.dtype.text().0);
        let row = collective_calls::Row {
            time_ns: kernel.start_ns,
            kind: sink.intern(kind.name()),
            communicator,
            sequence: number(args.sequence).filter(|_| !kind.is_point_to_point()),
            size_bytes: elements.zip(bytes).and_then(|(count, bytes)| count.checked_mul(bytes)),
            peer_rank: number(if kind == Pattern::Send { args.destination } else { args.source }),
            correlation: kernel.correlation,
            ..Default::default()
        };
        sink.push(row);
    }

    pub fn finish(self, sink: &mut Sink) {
        for ((rank, _), (name, row)) in self.seen {
            // A kernel lists only the first 30 ranks.
            let listed = || Some(sink.intern(&members_text(self.config.get(&name)?)));
            let members = row.members.or_else(listed);
            sink.set_rank(rank);
            sink.push(communicators::Row { members, ..row });
        }
    }
}
