//! Every cell is an `i64`, so that one codec and one batch type serve all tables.

/// The cell that means "unknown", in a column of any kind.
pub const NULL: i64 = i64::MIN;

/// An interned string.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct StrId(pub u32);

/// How the cells of a column are to be understood.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Kind {
    Int,
    Float,
    Bool,
    Str,
}

/// A value that fits a cell.
pub trait Cell: Copy {
    const KIND: Kind;
    const REQUIRED: bool = true;
    fn to_cell(self) -> i64;
    fn from_cell(cell: i64) -> Self;
}

impl Cell for i64 {
    const KIND: Kind = Kind::Int;
    #[inline]
    fn to_cell(self) -> i64 {
        self
    }
    #[inline]
    fn from_cell(cell: i64) -> Self {
        cell
    }
}

impl Cell for f64 {
    const KIND: Kind = Kind::Float;
    #[inline]
    fn to_cell(self) -> i64 {
        // The bits of -0.0 are those of NULL, and adding zero turns it into 0.0.
        (self + 0.0).to_bits() as i64
    }
    #[inline]
    fn from_cell(cell: i64) -> Self {
        f64::from_bits(cell as u64)
    }
}

impl Cell for bool {
    const KIND: Kind = Kind::Bool;
    #[inline]
    fn to_cell(self) -> i64 {
        self.into()
    }
    #[inline]
    fn from_cell(cell: i64) -> Self {
        cell != 0
    }
}

impl Cell for StrId {
    const KIND: Kind = Kind::Str;
    #[inline]
    fn to_cell(self) -> i64 {
        self.0.into()
    }
    #[inline]
    fn from_cell(cell: i64) -> Self {
        StrId(cell as u32)
    }
}

impl<T: Cell> Cell for Option<T> {
    const KIND: Kind = T::KIND;
    const REQUIRED: bool = false;
    #[inline]
    fn to_cell(self) -> i64 {
        self.map_or(NULL, T::to_cell)
    }
    #[inline]
    fn from_cell(cell: i64) -> Self {
        (cell != NULL).then(|| T::from_cell(cell))
    }
}
