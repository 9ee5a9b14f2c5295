//! The statements behind `pgcourier doctor`.
