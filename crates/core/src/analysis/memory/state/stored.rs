//! How the cache stores the types of other crates that a pool holds.

use gpuscope_format::StrId;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(remote = "StrId")]
pub struct Layer(pub u32);

pub mod segments {
    use gpuscope_allocator::{Segment, Segments};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(segments: &Segments, out: S) -> Result<S::Ok, S::Error> {
        let row = |s: &Segment| (s.address, s.size, s.stream, s.pool, s.expandable, s.first_size);
        segments.iter().map(row).collect::<Vec<_>>().serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Segments, D::Error> {
        let mut segments = Segments::default();
        for (address, size, stream, pool, expandable, first_size) in Vec::deserialize(input)? {
            segments.add(Segment { address, size, stream, pool, expandable, first_size });
        }
        Ok(segments)
    }
}
