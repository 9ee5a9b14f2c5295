//! The statements behind the commands and routes that operators use.

pub(crate) mod dead_letters;
