//! Supervising spawned tasks.
