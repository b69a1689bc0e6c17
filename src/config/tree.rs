//! A YAML document with its lines, and its scalars as they were typed: the type that is wanted decides what they mean.

use std::{collections::HashMap, sync::Arc};

use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, Error, IntoDeserializer, Visitor},
    forward_to_deserialize_any,
};

use super::error::Fault;

#[derive(Clone, Default)]
pub(super) struct Tree {
    /// In a map, the line of the key.
    pub line: usize,
    pub kind: Kind,
}

#[derive(Clone, Default)]
pub(super) enum Kind {
    #[default]
    Empty,
    Scalar {
        text: Arc<str>,
        quoted: bool,
    },
    List(Arc<[Tree]>),
    Map(Arc<[Entry]>),
}

pub(super) type Entry = (Arc<str>, Tree);

impl Fault {
    /// Takes the line of as much of the path as the file has.
    pub fn locate(mut self, tree: &Tree) -> Self {
        self.line = self.line.or_else(|| tree.line_of(&self.path));
        self
    }
}

impl Tree {
    pub fn is_empty(&self) -> bool {
        matches!(self.kind, Kind::Empty)
    }

    pub fn get(&self, key: &str) -> Option<&Tree> {
        match &self.kind {
            Kind::Map(entries) => entries.iter().find(|(name, _)| &**name == key).map(|(_, tree)| tree),
            Kind::List(items) => items.get(key.strip_prefix('[')?.strip_suffix(']')?.parse::<usize>().ok()?),
            _ => None,
        }
    }

    pub fn entries(&self) -> Result<&[Entry], Fault> {
        match &self.kind {
            Kind::Map(entries) => Ok(entries),
            Kind::Empty => Ok(&[]),
            _ => Err(self.mismatch("`key: value` pairs")),
        }
    }

    /// The entries that have one of these keys, and the others.
    pub fn split(&self, keys: &[&str]) -> Result<(Tree, Tree), Fault> {
        let (with, without): (Vec<_>, Vec<_>) =
            self.entries()?.iter().cloned().partition(|(key, _)| keys.contains(&&**key));
        let map = |entries: Vec<Entry>| Tree { line: self.line, kind: Kind::Map(entries.into()) };
        Ok((map(with), map(without)))
    }

    pub fn line_of(&self, path: &[String]) -> Option<usize> {
        let (key, rest) = path.split_first()?;
        let child = self.get(key)?;
        child.line_of(rest).or(Some(child.line))
    }

    /// Maps merge by key, and so on down. The lists at the dotted paths in `adding` grow; all else is replaced.
    pub fn overlaid(&self, upper: &Tree, adding: &[&str]) -> Tree {
        let kind = match (&self.kind, &upper.kind) {
            (_, Kind::Empty) => return self.clone(),
            (Kind::List(lower), Kind::List(upper)) if adding.contains(&"") => {
                Kind::List(lower.iter().chain(upper.iter()).cloned().collect())
            }
            (Kind::Map(lower), Kind::Map(upper)) => {
                let index: HashMap<_, _> = lower.iter().enumerate().map(|(at, (key, _))| (key, at)).collect();
                let mut merged = lower.to_vec();
                for (key, value) in upper.iter() {
                    let steps = adding.iter().map(|path| path.split_once('.').unwrap_or((path, "")));
                    let below: Vec<_> = steps.filter(|(first, _)| *first == &**key).map(|(_, rest)| rest).collect();
                    match index.get(key) {
                        Some(&at) => merged[at].1 = lower[at].1.overlaid(value, &below),
                        None => merged.push((key.clone(), value.clone())),
                    }
                }
                Kind::Map(merged.into())
            }
            _ => upper.kind.clone(),
        };
        Tree { line: upper.line, kind }
    }

    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        T::deserialize(self).map_err(|fault| fault.locate(self))
    }

    fn text(&self, expected: &str) -> Result<&str, Fault> {
        match &self.kind {
            Kind::Scalar { text, .. } => Ok(text),
            _ => Err(self.mismatch(expected)),
        }
    }

    /// Does not repeat the text, which may be a secret in the wrong place.
    fn mismatch(&self, expected: &str) -> Fault {
        let found = match self.kind {
            Kind::Empty => "nothing",
            Kind::Scalar { .. } => "a single value",
            Kind::List(_) => "a list",
            Kind::Map(_) => "`key: value` pairs",
        };
        Fault::custom(format!("expected {expected}, found {found}"))
    }
}

pub(super) fn boolean(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// An unquoted scalar in a Kubernetes object means what it does to kubectl, unless that would lose digits.
fn visit_unquoted<'de, V: Visitor<'de>>(text: &str, visitor: V) -> Result<V::Value, Fault> {
    if let Some(value) = boolean(text) {
        return visitor.visit_bool(value);
    }
    let octal =
        text.strip_prefix("0o").or(text.strip_prefix('0')).and_then(|digits| u32::from_str_radix(digits, 8).ok());
    if let Some(number) = octal {
        return visitor.visit_u32(number);
    }
    match text.parse::<serde_json::Number>() {
        Ok(number) if number.to_string() == text => {
            de::Deserializer::deserialize_any(number, visitor).map_err(Fault::custom)
        }
        Ok(number) => {
            Err(Fault::custom(format!("`{text}` is ambiguous; write {number} for a number or \"{text}\" for text")))
        }
        Err(_) => visitor.visit_str(text),
    }
}

impl<'de> de::Deserializer<'de> for &Tree {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match &self.kind {
            Kind::Empty => visitor.visit_unit(),
            Kind::Scalar { text, quoted: true } => visitor.visit_str(text),
            Kind::Scalar { text, quoted: false } => visit_unquoted(text, visitor),
            Kind::List(_) => self.deserialize_seq(visitor),
            Kind::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.text("true or false")?;
        visitor
            .visit_bool(boolean(text).ok_or_else(|| Fault::custom(format!("expected true or false, found `{text}`")))?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.text("a whole number")?;
        visitor.visit_u32(text.parse().map_err(|_| Fault::custom(format!("expected a whole number, found `{text}`")))?)
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_u16(super::values::parse_port(self.text("a port")?).map_err(Fault::custom)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_str(self.text("a single value")?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        if self.is_empty() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_newtype_struct(self)
    }

    /// A single value stands for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let items = match &self.kind {
            Kind::List(items) => &**items,
            Kind::Scalar { .. } => std::slice::from_ref(self),
            _ => return Err(self.mismatch("a value or a list")),
        };
        visitor.visit_seq(Items { items: items.iter().enumerate(), indexed: matches!(self.kind, Kind::List(_)) })
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_map(Entries { rest: self.entries()?.iter(), current: None })
    }

    /// A known key with nothing after it, as when its lines are commented out, counts as left out.
    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, keys: &[&str], visitor: V) -> Result<V::Value, Fault> {
        let rest = self.entries()?.iter().filter(|(key, value)| !(value.is_empty() && keys.contains(&&**key)));
        visitor.visit_map(Entries { rest, current: None })
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, values: &[&str], visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_enum(self.text(&format!("one of {}", values.join(", ")))?.into_deserializer())
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u64 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }
}

struct Items<I> {
    items: I,
    indexed: bool,
}

impl<'de, 'a, I: Iterator<Item = (usize, &'a Tree)>> de::SeqAccess<'de> for Items<I> {
    type Error = Fault;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        let Some((index, item)) = self.items.next() else { return Ok(None) };
        let placed = |fault: Fault| if self.indexed { fault.under(&[&format!("[{index}]")]) } else { fault };
        seed.deserialize(item).map(Some).map_err(placed)
    }
}

struct Entries<'a, I> {
    rest: I,
    current: Option<&'a Entry>,
}

impl<'de, 'a, I: Iterator<Item = &'a Entry>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Fault;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Fault> {
        self.current = self.rest.next();
        let Some((key, _)) = self.current else { return Ok(None) };
        seed.deserialize((**key).into_deserializer()).map(Some).map_err(|fault: Fault| fault.under(&[key]))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Fault> {
        let (key, value) = self.current.ok_or_else(|| Fault::custom("a value without a key"))?;
        seed.deserialize(value).map_err(|fault| fault.under(&[key]))
    }
}
