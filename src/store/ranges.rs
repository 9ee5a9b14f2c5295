//! An `int8multirange` of `seq` values, such as a cursor's gaps.

use bytes::Buf;
use postgres_protocol::types::{Range, RangeBound, int8_from_sql, range_from_sql};
use tokio_postgres::types::{FromSql, Type};

use crate::cursor::Seq;

/// Half-open ranges, in order.
pub(super) struct Ranges(pub(super) Vec<(Seq, Seq)>);

impl FromSql<'_> for Ranges {
    fn from_sql(
        _: &Type,
        mut bytes: &[u8],
    ) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
        let mut ranges = Vec::new();
        for _ in 0..bytes.try_get_u32()? {
            let length = bytes.try_get_u32()? as usize;
            let range = bytes.split_off(..length).ok_or("a range is cut short")?;
            let Range::Nonempty(
                RangeBound::Inclusive(Some(first)),
                RangeBound::Exclusive(Some(past)),
            ) = range_from_sql(range)?
            else {
                return Err("a range has no bound".into());
            };
            ranges.push((int8_from_sql(first)?, int8_from_sql(past)?));
        }
        Ok(Self(ranges))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::INT8MULTI_RANGE
    }
}
