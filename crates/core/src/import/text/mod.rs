//! What the importers of text tables share.

pub mod lines;
pub mod number;
pub mod table;

use crate::diagnostics::Diagnostic;

pub const BAD_ROW: Diagnostic =
    Diagnostic::warning("bad-row", "rows that are damaged or incomplete were skipped");
pub const GUESSED_NUMBER: Diagnostic = Diagnostic::warning(
    "ambiguous-number",
    "nothing in the file tells a decimal mark from a thousands separator in numbers like 1.234, so \
     their units decided; write the file with LC_ALL=C to be sure",
);
