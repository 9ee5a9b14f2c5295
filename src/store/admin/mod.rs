//! The statements behind the commands and routes that operators use.

pub(crate) mod dead_letters;
pub(crate) mod doctor;
pub(crate) mod history;
pub(crate) mod publish;
