//! Where a relay reads its messages.
