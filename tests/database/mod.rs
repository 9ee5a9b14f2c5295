//! Living in someone's production database: the relay keeps up with its work, costs little, and
//! survives ordinary chores.

mod chores;
mod costs;
mod limits;
pub mod load;
mod partitions;
mod subscribers;
mod timers;
