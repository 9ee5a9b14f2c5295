//! Masking a private column's value. The result must be what `masked_value` in
//! `migrations/definitions/capture_privacy.sql` gives.

use openssl::sha::Sha256;
use serde::{Deserialize, Deserializer};

use crate::config::Mask;

/// A row of `mask_keys`: HMAC-SHA256 after its first block.
#[derive(Deserialize)]
pub(super) struct MaskKey {
    pub(super) id: i32,
    #[serde(deserialize_with = "hashed")]
    inner_pad: Sha256,
    #[serde(deserialize_with = "hashed")]
    outer_pad: Sha256,
}

fn hashed<'de, D: Deserializer<'de>>(pad: D) -> Result<Sha256, D::Error> {
    let mut hash = Sha256::new();
    hash.update(&hex::decode(String::deserialize(pad)?).map_err(serde::de::Error::custom)?);
    Ok(hash)
}

/// The JSON that takes the place of a value with this `text`, which is `None` for a null. Returns `None` if
/// that needs a key and there is none.
pub(super) fn masked(mask: Mask, key: Option<&MaskKey>, text: Option<&str>) -> Option<String> {
    Some(match (mask, text) {
        (Mask::Null, _) | (_, None) => "null".into(),
        (Mask::Redact, _) => r#""********""#.into(),
        (Mask::Hash, Some(text)) => {
            let (mut inner, mut outer) =
                key.map(|it| (it.inner_pad.clone(), it.outer_pad.clone()))?;
            inner.update(text.as_bytes());
            outer.update(&inner.finish());
            format!("\"{}\"", hex::encode(outer.finish()))
        }
    })
}
