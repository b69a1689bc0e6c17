//! Protobuf to JSON and back, for the fields of a table.

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use serde_json::{Map, Value};

/// Its number, its name in JSON, and what it holds.
pub struct Field(pub u32, pub &'static str, pub Shape);

pub enum Shape {
    Text,
    Texts,
    Number,
    Time,
    TextMap,
    BytesMap,
    Object(&'static [Field]),
    Objects(&'static [Field]),
    /// A message whose fields JSON puts into its parent.
    Inline(&'static [Field]),
}

#[derive(prost::Message)]
struct MapEntry {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes, tag = "2")]
    value: Vec<u8>,
}

#[derive(prost::Message)]
struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
}

/// The next field's number, and its content as a number or as bytes.
fn next<'a>(rest: &mut &'a [u8]) -> Option<(u32, u64, &'a [u8])> {
    let (tag, wire_type) = decode_key(rest).ok()?;
    let (number, length) = match wire_type {
        WireType::Varint => (decode_varint(rest).ok()?, 0),
        WireType::LengthDelimited => (0, usize::try_from(decode_varint(rest).ok()?).ok()?),
        WireType::SixtyFourBit => (0, 8),
        WireType::ThirtyTwoBit => (0, 4),
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((tag, number, rest.split_off(..length)?))
}

/// `None` if the message is damaged.
pub fn decode(mut message: &[u8], fields: &[Field], into: &mut Map<String, Value>) -> Option<()> {
    while !message.is_empty() {
        let (tag, number, bytes) = next(&mut message)?;
        if let Some(field) = fields.iter().find(|field| field.0 == tag) {
            field.decode(number, bytes, into)?;
        }
    }
    Some(())
}

fn text(bytes: &[u8]) -> Value {
    String::from_utf8_lossy(bytes).into()
}

impl Field {
    fn decode(&self, number: u64, bytes: &[u8], into: &mut Map<String, Value>) -> Option<()> {
        let name = self.1;
        match self.2 {
            Shape::Text => drop(into.insert(name.into(), text(bytes))),
            Shape::Texts => self.list(into)?.push(text(bytes)),
            Shape::Number => drop(into.insert(name.into(), number.cast_signed().into())),
            Shape::Time => {
                let Time { seconds } = prost::Message::decode(bytes).ok()?;
                into.insert(name.into(), Timestamp::from_second(seconds).unwrap_or_default().to_string().into());
            }
            Shape::TextMap => {
                let MapEntry { key, value } = prost::Message::decode(bytes).ok()?;
                self.object(into)?.insert(key, text(&value));
            }
            Shape::BytesMap => {
                let MapEntry { key, value } = prost::Message::decode(bytes).ok()?;
                self.object(into)?.insert(key, BASE64_STANDARD.encode(value).into());
            }
            Shape::Object(fields) => decode(bytes, fields, self.object(into)?)?,
            Shape::Objects(fields) => {
                let mut object = Map::new();
                decode(bytes, fields, &mut object)?;
                self.list(into)?.push(object.into());
            }
            Shape::Inline(fields) => decode(bytes, fields, into)?,
        }
        Some(())
    }

    fn list<'m>(&self, parent: &'m mut Map<String, Value>) -> Option<&'m mut Vec<Value>> {
        parent.entry(self.1).or_insert(Value::Array(Vec::new())).as_array_mut()
    }

    fn object<'m>(&self, parent: &'m mut Map<String, Value>) -> Option<&'m mut Map<String, Value>> {
        parent.entry(self.1).or_insert(Map::new().into()).as_object_mut()
    }
}

/// Only texts, maps of texts, and the objects that hold them.
pub fn encode(object: &Value, fields: &[Field]) -> Vec<u8> {
    let mut message = Vec::new();
    for Field(tag, name, shape) in fields {
        let contents = match (shape, &object[name]) {
            (Shape::Text, Value::String(text)) => vec![text.clone().into_bytes()],
            (Shape::TextMap, Value::Object(entries)) => entries.iter().map(encode_entry).collect(),
            (Shape::Object(fields), inner @ Value::Object(_)) => vec![encode(inner, fields)],
            _ => Vec::new(),
        };
        for content in contents {
            encode_key(*tag, WireType::LengthDelimited, &mut message);
            encode_varint(content.len() as u64, &mut message);
            message.extend(content);
        }
    }
    message
}

fn encode_entry((key, value): (&String, &Value)) -> Vec<u8> {
    prost::Message::encode_to_vec(&MapEntry { key: key.clone(), value: value.as_str().unwrap_or_default().into() })
}
