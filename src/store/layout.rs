//! Which table a relay reads.

use std::sync::Arc;

use anyhow::Result;
use pgcourier_sinks::Message;

use super::centrifugo::{self, Centrifugo};
use super::row;
use crate::postgres::Client;

#[derive(Clone)]
pub(crate) enum Layout {
    /// Our own stream.
    Courier,
    /// One of Centrifugo's. Its shards commit in the order of `seq`, so no hole is ever filled.
    Centrifugo(Arc<Centrifugo>),
}

impl Layout {
    /// That of Centrifugo's `table`, if one is named.
    pub(crate) async fn find(client: &Client, table: Option<&str>) -> Result<Self> {
        Ok(match table {
            Some(table) => Self::Centrifugo(Arc::new(Centrifugo::find(client, table).await?)),
            None => Self::Courier,
        })
    }

    pub(crate) fn centrifugo(&self) -> Option<&Centrifugo> {
        match self {
            Self::Courier => None,
            Self::Centrifugo(table) => Some(table),
        }
    }

    /// The columns that [`decode`](Self::decode) reads, in its order.
    pub(crate) fn columns(&self) -> &'static [&'static str] {
        self.centrifugo().map_or(&row::COLUMNS, |_| &centrifugo::COLUMNS)
    }

    /// The message, and how many bytes it counts for in a memory budget.
    pub(crate) fn decode<'a>(
        &self,
        value: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Result<(Message, usize)> {
        match self {
            Self::Courier => row::decode(value),
            Self::Centrifugo(table) => table.decode(value),
        }
    }
}
