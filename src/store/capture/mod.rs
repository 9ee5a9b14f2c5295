//! The relay's statements for captured tables.

pub(crate) mod built;
pub(crate) mod bulk;
pub(crate) mod checks;
pub(crate) mod slot;
pub(crate) mod types;
