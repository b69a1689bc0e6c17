//! YAML in and out. No other module names the YAML library.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use serde::{Serialize, de::DeserializeOwned};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Tag};

use super::{
    error::Fault,
    tree::{Entry, Kind, Tree},
};

const MAX_DEPTH: usize = 48;
/// What aliases may add to a document, in bytes of text and `NODE_WEIGHT` a value.
const MAX_ALIASED: usize = 4 << 20;
const NODE_WEIGHT: usize = 16;

pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    Ok(serde_saphyr::from_slice(bytes)?)
}

/// Every document of a stream.
pub fn parse_all<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>> {
    Ok(serde_saphyr::from_slice_multiple(bytes)?)
}

/// Every document of a file that was written for kubectl: `0644` is octal, and a bundle of CRDs may be huge.
pub fn parse_foreign<T: DeserializeOwned>(bytes: &[u8]) -> Result<Vec<T>> {
    let options = serde_saphyr::options! { legacy_octal_numbers: true, budget: None };
    Ok(serde_saphyr::from_bytes_multiple_with_options(bytes, options)?)
}

/// A long value stays on its line, as in kubeadm's files: scripts read those with `grep` and `awk`.
pub fn to_string(value: &impl Serialize) -> Result<String> {
    Ok(serde_saphyr::to_string_with_options(value, serde_saphyr::ser_options! { folded_wrap_chars: usize::MAX })?)
}

/// The one document of a text, with aliases and merge keys resolved.
pub(super) fn tree(text: &str) -> Result<Tree, Fault> {
    let mut builder = Builder::default();
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (event, span) = event.map_err(|error| {
            match text.lines().take(error.marker().line()).position(|line| line.contains('\u{a0}')) {
                // Text copied from a web page has them, and the parser's own message would not help to see them.
                Some(index) => {
                    Fault::on_line(index + 1, "not valid YAML; this line has a non-breaking space, so retype it")
                }
                None => Fault::on_line(error.marker().line(), format!("not valid YAML: {}", error.info())),
            }
        })?;
        builder.take(event, span.start.line())?;
    }
    Ok(builder.document)
}

/// A tree and its size once its aliases are followed.
#[derive(Clone)]
struct Measured {
    tree: Tree,
    weight: usize,
    depth: usize,
}

/// A list or a map whose end has not come yet.
struct Open {
    line: usize,
    anchor: usize,
    children: Vec<Measured>,
}

#[derive(Default)]
struct Builder {
    open: Vec<Open>,
    anchors: HashMap<usize, Measured>,
    aliased: usize,
    document: Tree,
}

impl Builder {
    fn take(&mut self, event: Event, line: usize) -> Result<(), Fault> {
        let is_core = |tag: &&Tag| ["str", "map", "seq"].iter().any(|name| tag.is_yaml_core_schema_tag(name));
        if event.tag().is_some_and(|tag| !is_core(&tag)) {
            return Err(Fault::on_line(line, "YAML tags are not supported; quote a value that starts with `!`"));
        }
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let quoted = style != ScalarStyle::Plain || tag.is_some();
                let is_null = !quoted && matches!(&*text, "" | "~" | "null" | "Null" | "NULL");
                let kind = if is_null { Kind::Empty } else { Kind::Scalar { text: (&*text).into(), quoted } };
                self.add(Measured { tree: Tree { line, kind }, weight: NODE_WEIGHT + text.len(), depth: 0 }, anchor)
            }
            Event::SequenceStart(_, anchor, _) | Event::MappingStart(_, anchor, _) => {
                self.open.push(Open { line, anchor, children: Vec::new() });
                Ok(())
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let Some(Open { line, anchor, children }) = self.open.pop() else { return Ok(()) };
                let weight = NODE_WEIGHT + children.iter().map(|child| child.weight).sum::<usize>();
                let depth = 1 + children.iter().map(|child| child.depth).max().unwrap_or(0);
                let children: Vec<_> = children.into_iter().map(|child| child.tree).collect();
                let kind = if event == Event::MappingEnd { map(&children)? } else { Kind::List(children.into()) };
                self.add(Measured { tree: Tree { line, kind }, weight, depth }, anchor)
            }
            Event::Alias(anchor) => {
                let target = self.anchors.get(&anchor).cloned();
                let target = target.ok_or_else(|| Fault::on_line(line, "an alias is used inside its own anchor"))?;
                self.aliased += target.weight;
                if self.aliased > MAX_ALIASED {
                    return Err(Fault::on_line(line, "aliases expand to more than 4 MiB; use fewer of them"));
                }
                self.add(target, 0)
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, node: Measured, anchor: usize) -> Result<(), Fault> {
        if node.depth + self.open.len() > MAX_DEPTH {
            return Err(Fault::on_line(node.tree.line, format!("nested more than {MAX_DEPTH} levels deep")));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => parent.children.push(node),
            None if node.tree.is_empty() => {}
            None if self.document.is_empty() => self.document = node.tree,
            None => {
                return Err(Fault::on_line(node.tree.line, "a second document starts here; remove the `---` above"));
            }
        }
        Ok(())
    }
}

/// A map of keys and values in turn. Its own keys win over those that `<<` brings.
fn map(children: &[Tree]) -> Result<Kind, Fault> {
    let (mut entries, mut seen, mut inherited) = (Vec::<Entry>::new(), HashSet::new(), Vec::new());
    for [key, value] in children.as_chunks().0 {
        match (&key.kind, &value.kind) {
            (Kind::Scalar { text, quoted: false }, Kind::List(maps)) if &**text == "<<" => {
                inherited.extend(maps.iter())
            }
            (Kind::Scalar { text, quoted: false }, _) if &**text == "<<" => inherited.push(value),
            (Kind::Scalar { text, .. }, kind) if seen.insert(text) => {
                entries.push((text.clone(), Tree { line: key.line, kind: kind.clone() }));
            }
            (Kind::Scalar { text, .. }, _) => {
                return Err(Fault::on_line(key.line, format!("`{text}` is given twice; keep one")));
            }
            _ => {
                return Err(Fault::on_line(key.line, "expected a name as the key; quote a value that starts with `{`"));
            }
        }
    }
    for source in inherited {
        let more = source.entries().map_err(|_| Fault::on_line(source.line, "`<<` takes maps only"))?;
        entries.extend(more.iter().filter(|(key, _)| seen.insert(key)).cloned());
    }
    Ok(Kind::Map(entries.into()))
}
