//! YAML in and out. No other module names the YAML library.

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(serde_saphyr::from_slice(bytes)?)
}

/// Every document of a stream.
pub fn parse_all<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>> {
    Ok(serde_saphyr::from_slice_multiple(bytes)?)
}

pub fn to_string(value: &impl Serialize) -> Result<String> {
    Ok(serde_saphyr::to_string(value)?)
}
