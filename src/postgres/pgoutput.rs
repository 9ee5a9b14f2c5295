//! Decoding the replication stream and version 1 of pgoutput. No input makes it panic.

use anyhow::{Context, Result, bail};

/// A message of the replication protocol.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame<'a> {
    /// Everything before `position` has been sent.
    Keepalive { position: u64, reply: bool },
    /// A transaction's rows have all been sent, and its commit ends at `position`.
    Commit { position: u64 },
    /// The names of a table's columns, sent before its first row and after any change.
    Relation { columns: Vec<&'a str> },
    /// A row's values, in the order of the columns.
    Insert { values: Vec<Option<&'a [u8]>> },
    /// A begin, origin or type message.
    Other,
}

/// Decodes the body of one CopyData message. Values must be binary, as the feed asks for them.
pub(crate) fn decode(bytes: &[u8]) -> Result<Frame<'_>> {
    let mut input = Input(bytes);
    match input.byte()? {
        b'k' => {
            let position = input.u64()?;
            input.take(8)?;
            Ok(Frame::Keepalive { position, reply: input.byte()? != 0 })
        }
        b'w' => {
            input.take(24)?;
            change(input)
        }
        tag => bail!("unknown replication message {tag:#04x}"),
    }
}

fn change(mut input: Input<'_>) -> Result<Frame<'_>> {
    match input.byte()? {
        b'B' | b'O' | b'Y' => Ok(Frame::Other),
        b'C' => {
            input.take(9)?;
            let position = input.u64()?;
            input.take(8)?;
            Ok(Frame::Commit { position })
        }
        b'R' => {
            input.take(4)?;
            let (_schema, _table, _identity) = (input.text()?, input.text()?, input.byte()?);
            let columns = (0..input.u16()?).map(|_| {
                let (_flags, name, _type) = (input.byte()?, input.text()?, input.take(8)?);
                Ok(name)
            });
            Ok(Frame::Relation { columns: columns.collect::<Result<_>>()? })
        }
        b'I' => {
            input.take(5)?;
            let count = input.u16()?;
            let mut values = Vec::with_capacity(count.into());
            for _ in 0..count {
                values.push(input.value()?);
            }
            Ok(Frame::Insert { values })
        }
        tag => bail!(
            "unexpected pgoutput message {tag:#04x}; the publication must be for inserts only"
        ),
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

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn text(&mut self) -> Result<&'a str> {
        let text = std::ffi::CStr::from_bytes_until_nul(self.0)?.to_str()?;
        self.take(text.len() + 1)?;
        Ok(text)
    }

    fn value(&mut self) -> Result<Option<&'a [u8]>> {
        match self.byte()? {
            b'n' => Ok(None),
            b'b' => {
                let length = u32::from_be_bytes(self.array()?);
                self.take(length as usize).map(Some)
            }
            kind => bail!("a value is of kind {kind:#04x}, not binary"),
        }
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
        fn an_insert_decodes_whole_or_not_at_all(row in vec(proptest::option::of(vec(any::<u8>(), 0..9)), 0..6)) {
            let mut bytes = [&start(b'I')[..], b"\0\0\0\x01N", &(row.len() as u16).to_be_bytes()].concat();
            for value in &row {
                bytes.extend(match value {
                    Some(value) => [&b"b"[..], &(value.len() as u32).to_be_bytes(), value].concat(),
                    None => vec![b'n'],
                });
            }
            let values = row.iter().map(Option::as_deref).collect();
            prop_assert_eq!(decode(&bytes).unwrap(), Frame::Insert { values });
            prop_assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_err()));
        }

        #[test]
        fn a_relation_decodes_whole_or_not_at_all(names in vec("[a-zé_]{1,6}", 0..5)) {
            let mut bytes = [&start(b'R')[..], b"\0\0\0\x01s\0t\0d", &(names.len() as u16).to_be_bytes()].concat();
            for name in &names {
                bytes.extend([&[1], name.as_bytes(), &[0; 9]].concat());
            }
            let columns = names.iter().map(String::as_str).collect();
            prop_assert_eq!(decode(&bytes).unwrap(), Frame::Relation { columns });
            prop_assert!((0..bytes.len()).all(|cut| decode(&bytes[..cut]).is_err()));
        }

        #[test]
        fn noise_yields_no_more_than_it_holds(tag in "[BCRIUDTk]", noise in vec(any::<u8>(), 0..64)) {
            if let Ok(Frame::Insert { values }) = decode(&[start(tag.as_bytes()[0]), noise.clone()].concat()) {
                prop_assert!(values.iter().flatten().map(|value| value.len()).sum::<usize>() <= noise.len());
            }
        }
    }
}
