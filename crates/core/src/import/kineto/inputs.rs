//! An operator's inputs, from Kineto's JSON to the text of the `ranges` table.

use foldhash::HashMap;
use gpuscope_format::StrId;
use gpuscope_format::schema::ranges;

use crate::Sink;

/// This many bytes of JSON are remembered with their text.
const REMEMBERED_BYTES: usize = 16 << 20;

/// `Input Dims`, `Input type` and `Concrete Inputs`, as the file has them.
pub type Inputs<'a> = [&'a [u8]; 3];

/// A job repeats few inputs, so each is converted once.
#[derive(Default)]
pub struct InputTexts {
    known: [HashMap<Box<[u8]>, Option<StrId>>; 3],
    bytes: usize,
}

impl InputTexts {
    pub fn fill(&mut self, row: &mut ranges::Row, inputs: &Inputs, sink: &mut Sink) {
        if self.bytes > REMEMBERED_BYTES {
            *self = InputTexts::default();
        }
        let columns = [&mut row.shapes, &mut row.dtypes, &mut row.arguments];
        for (at, column) in columns.into_iter().enumerate() {
            let json = inputs[at];
            *column = self.known[at].get(json).copied().unwrap_or_else(|| {
                let text = [shapes, dtypes, arguments][at](&String::from_utf8_lossy(json));
                let says_something = text != "[]" && text.contains(|c| c != ',' && c != '|');
                let id = says_something.then(|| sink.intern(&text));
                self.bytes += json.len() + 64;
                self.known[at].insert(json.into(), id);
                id
            });
        }
    }
}

fn shapes(json: &str) -> String {
    json.replace(|c: char| c.is_whitespace() || c == '"', "")
}

fn strings(json: &str) -> impl Iterator<Item = &str> {
    json.split('"').skip(1).step_by(2)
}

fn dtypes(json: &str) -> String {
    let dtype = |cpp: &str| match cpp {
        "float" => "float32".to_owned(),
        "double" => "float64".to_owned(),
        "c10::Half" => "float16".to_owned(),
        "long" | "long int" | "__int64" => "int64".to_owned(),
        "int" => "int32".to_owned(),
        "short" | "short int" => "int16".to_owned(),
        "signed char" => "int8".to_owned(),
        "unsigned char" => "uint8".to_owned(),
        "bool" => "bool".to_owned(),
        "c10::complex<float>" => "complex64".to_owned(),
        "c10::complex<double>" => "complex128".to_owned(),
        // As in `c10::BFloat16` and `c10::Float8_e4m3fn`. The rest are scalars and lists.
        _ => cpp.strip_prefix("c10::").unwrap_or_default().replace(',', "").to_lowercase(),
    };
    strings(json).map(dtype).collect::<Vec<_>>().join(",")
}

fn arguments(json: &str) -> String {
    strings(json).map(|value| value.replace([' ', '|'], "")).collect::<Vec<_>>().join("|")
}
