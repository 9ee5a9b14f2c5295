//! Logical replication, which tokio-postgres does not support.

mod connection;
mod receive;

pub(crate) use connection::{
    MissingObject, Replication, SILENCE, Undecodable, obstacle_to_replication,
};
pub(crate) use receive::{Consumer, receive};
