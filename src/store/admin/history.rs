//! The statements that read a channel's history and state for the HTTP routes.
