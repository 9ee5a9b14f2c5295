//! Decoding the replication stream and version 1 of pgoutput. No input makes it panic.

use anyhow::{Context, Result, bail};

/// A message of the replication protocol.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// Everything before `position` has been sent.
    Keepalive {
        position: u64,
        reply: bool,
    },
    /// A transaction follows, which committed at `position`, `time` microseconds after 2000 began.
    Begin {
        position: u64,
        time: i64,
        xid: u32,
    },
    /// A transaction's rows have all been sent, and its commit ends at `position`.
    Commit {
        position: u64,
    },
    /// A table's columns, sent before its first row and after any change.
    Relation {
        relation: u32,
        columns: Vec<Column<'a>>,
    },
    /// An insert has `new`, a delete `old`, and an update `new` and perhaps `old`.
    Change {
        /// Where the change itself is in the WAL.
        position: u64,
        relation: u32,
        is_update: bool,
        old: Option<Old<'a>>,
        new: Option<Vec<Value<'a>>>,
    },
    Truncate {
        position: u64,
        relations: Vec<u32>,
    },
    /// What `pg_logical_emit_message` wrote.
    Message {
        prefix: &'a [u8],
        content: &'a [u8],
    },
    /// An origin or type message.
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Column<'a> {
    /// In the connection's encoding.
    pub(crate) name: &'a [u8],
    pub(crate) type_oid: u32,
    pub(crate) type_modifier: i32,
    /// Whether it is part of the replica identity.
    pub(crate) is_identifying: bool,
}

/// A row before its change. Unless it is `whole`, the values outside its key are null.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Old<'a> {
    pub(crate) whole: bool,
    pub(crate) values: Vec<Value<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value<'a> {
    Null,
    /// A large value that the update left alone, and that is not in the WAL.
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

/// Decodes the body of one CopyData message.
pub(crate) fn decode(bytes: &[u8]) -> Result<Frame<'_>> {
    let mut input = Input(bytes);
    match input.byte()? {
        b'k' => {
            let position = input.u64()?;
            input.take(8)?;
            Ok(Frame::Keepalive { position, reply: input.byte()? != 0 })
        }
        b'w' => {
            let position = input.u64()?;
            input.take(16)?;
            logical(position, input)
        }
        tag => bail!("unknown replication message {tag:#04x}"),
    }
}

fn logical(position: u64, mut input: Input<'_>) -> Result<Frame<'_>> {
    match input.byte()? {
        b'O' | b'Y' => Ok(Frame::Other),
        b'B' => Ok(Frame::Begin {
            position: input.u64()?,
            time: input.u64()? as i64,
            xid: input.u32()?,
        }),
        b'C' => {
            input.take(9)?;
            let position = input.u64()?;
            input.take(8)?;
            Ok(Frame::Commit { position })
        }
        b'R' => {
            let relation = input.u32()?;
            let (_schema, _table, _identity) = (input.name()?, input.name()?, input.byte()?);
            let columns = (0..input.u16()?).map(|_| {
                Ok(Column {
                    is_identifying: input.byte()? & 1 != 0,
                    name: input.name()?,
                    type_oid: input.u32()?,
                    type_modifier: input.u32()? as i32,
                })
            });
            Ok(Frame::Relation { relation, columns: columns.collect::<Result<_>>()? })
        }
        tag @ (b'I' | b'U' | b'D') => {
            let relation = input.u32()?;
            let (old, new) = match (tag, input.byte()?, input.tuple()?) {
                (b'I' | b'U', b'N', new) => (None, Some(new)),
                (b'U' | b'D', kind @ (b'K' | b'O'), values) => {
                    let new = (tag == b'U').then(|| input.byte().and_then(|_| input.tuple()));
                    (Some(Old { whole: kind == b'O', values }), new.transpose()?)
                }
                (_, kind, _) => bail!("unexpected kind of row {kind:#04x}"),
            };
            Ok(Frame::Change { position, relation, is_update: tag == b'U', old, new })
        }
        b'T' => {
            let (count, _options) = (input.u32()?, input.byte()?);
            Ok(Frame::Truncate {
                position,
                relations: (0..count).map(|_| input.u32()).collect::<Result<_>>()?,
            })
        }
        b'M' => {
            input.take(9)?;
            Ok(Frame::Message { prefix: input.name()?, content: input.counted()? })
        }
        tag => bail!("unknown pgoutput message {tag:#04x}"),
    }
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).context("a replication message is cut short")
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    fn byte(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn name(&mut self) -> Result<&'a [u8]> {
        let name = std::ffi::CStr::from_bytes_until_nul(self.0)?.to_bytes();
        self.take(name.len() + 1)?;
        Ok(name)
    }

    fn counted(&mut self) -> Result<&'a [u8]> {
        let length = self.u32()?;
        self.take(length as usize)
    }

    fn tuple(&mut self) -> Result<Vec<Value<'a>>> {
        let count = self.u16()?;
        let mut values = Vec::with_capacity(self.0.len().min(count.into()));
        for _ in 0..count {
            values.push(match self.byte()? {
                b'n' => Value::Null,
                b'u' => Value::Unchanged,
                b't' => Value::Text(self.counted()?),
                b'b' => Value::Binary(self.counted()?),
                kind => bail!("unknown kind of value {kind:#04x}"),
            });
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn start(tag: u8) -> Vec<u8> {
        [&b"w"[..], &[0; 24], &[tag]].concat()
    }

    proptest! {
        #[test]
        fn an_update_decodes_whole_or_not_at_all(row in vec((0..4usize, vec(any::<u8>(), 0..9)), 0..6)) {
            let mut tuple = (row.len() as u16).to_be_bytes().to_vec();
            for (kind, value) in &row {
                tuple.push(b"nutb"[*kind]);
                if *kind > 1 {
                    tuple.extend([&(value.len() as u32).to_be_bytes()[..], value].concat());
                }
            }
            let bytes = [&start(b'U')[..], b"\0\0\0\x01O", &tuple, b"N", &tuple].concat();
            let values: Vec<_> = row.iter().map(|(kind, value)| {
                [Value::Null, Value::Unchanged, Value::Text(value), Value::Binary(value)][*kind]
            }).collect();
            let old = Some(Old { whole: true, values: values.clone() });
            prop_assert_eq!(decode(&bytes).unwrap(), Frame::Change { position: 0, relation: 1, is_update: true, old, new: Some(values) });
            prop_assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_err()));
        }

        #[test]
        fn a_relation_decodes_whole_or_not_at_all(names in vec("[a-zé_]{1,6}", 0..5)) {
            let mut bytes = [&start(b'R')[..], b"\0\0\0\x01s\0t\0d", &(names.len() as u16).to_be_bytes()].concat();
            for name in &names {
                bytes.extend([&[1], name.as_bytes(), &[0; 9]].concat());
            }
            let columns = names.iter().map(|name| {
                Column { name: name.as_bytes(), type_oid: 0, type_modifier: 0, is_identifying: true }
            }).collect();
            prop_assert_eq!(decode(&bytes).unwrap(), Frame::Relation { relation: 1, columns });
            prop_assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_err()));
        }

        #[test]
        fn noise_yields_no_more_than_it_holds(tag in "[BCRIUDTM]", noise in vec(0..3u8, 0..64)) {
            if let Ok(Frame::Truncate { relations, .. }) = decode(&[start(tag.as_bytes()[0]), noise.clone()].concat()) {
                prop_assert!(4 * relations.len() <= noise.len());
            }
        }
    }
}
