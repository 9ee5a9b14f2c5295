//! Compatibility with the released binary.
