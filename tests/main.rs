//! The one integration binary. `scripts/test` starts the servers that it needs.

mod support;

mod feed;
