//! A bundle: consecutive segments in one file, each sealed as it was. A mirror has no key, and so cannot merge them.
//!
//! `CPABNDL`, the format's version in one byte, and then the segments with their names as length-delimited protobuf.

use std::io::Write;

use anyhow::{Result, ensure};
use prost::Message;

use super::segment::{self, Invalid, Name, Segment};
use crate::etcd::streams::Stream;

const MAGIC: &[u8; 7] = b"CPABNDL";
const FORMAT: u8 = 1;

#[derive(Message)]
struct Stored {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes, tag = "2")]
    file: Vec<u8>,
}

pub type Part = (Name, Vec<u8>);

/// The part that begins with this revision is at fault, and all before it are good.
#[derive(Debug, thiserror::Error)]
#[error("its part from revision {first} is not usable: {cause}")]
pub struct BadPart {
    pub first: i64,
    cause: String,
}

/// By its first bytes.
pub fn is_segment_or_bundle(start: &[u8]) -> bool {
    start.starts_with(MAGIC) || start.starts_with(segment::MAGIC)
}

/// `None` unless each part follows the one before it.
fn name_of(mut parts: impl Iterator<Item = Name>) -> Option<Name> {
    let first = parts.next()?;
    parts.try_fold(first, |whole, next| {
        (whole.last + 1 == next.first).then_some(Name { last: next.last, to: next.to, ..whole })
    })
}

/// Writes a bundle part by part.
pub struct Packer<W> {
    file: W,
    name: Option<Name>,
}

impl<W: Write> Packer<W> {
    pub fn new(mut file: W) -> Result<Self> {
        file.write_all(&[&MAGIC[..], &[FORMAT]].concat())?;
        Ok(Self { file, name: None })
    }

    pub fn add(&mut self, (name, file): Part) -> Result<()> {
        self.name = Some(name_of(self.name.into_iter().chain([name])).ok_or(Invalid::Malformed)?);
        Ok(self.file.write_all(&Stored { name: name.to_string(), file }.encode_length_delimited_to_vec())?)
    }

    pub fn finish(self) -> Result<(Name, W)> {
        Ok((self.name.ok_or(Invalid::Malformed)?, self.file))
    }
}

/// A plain segment is its own only part.
pub fn unpack(name: &Name, file: Vec<u8>) -> Result<Vec<Part>> {
    let Some(rest) = file.strip_prefix(MAGIC) else { return Ok(vec![(*name, file)]) };
    let (format, mut rest) = rest.split_first().ok_or(Invalid::Truncated)?;
    ensure!(*format <= FORMAT, Invalid::Newer(*format));
    let mut parts = Vec::<Part>::new();
    while !rest.is_empty() {
        let stored = Stored::decode_length_delimited(&mut rest).or(Err(Invalid::Truncated))?;
        parts.push((stored.name.parse().or(Err(Invalid::Malformed))?, stored.file));
    }
    ensure!(name_of(parts.iter().map(|(name, _)| *name)) == Some(*name), Invalid::Malformed);
    Ok(parts)
}

/// Opens a segment, or a bundle as far as the revision `last`.
pub fn open(stream: &Stream, name: &Name, file: Vec<u8>, last: i64) -> Result<Segment> {
    let mut parts = unpack(name, file)?.into_iter();
    let (name, file) = parts.next().ok_or(Invalid::Malformed)?;
    let mut whole = segment::open(stream, &name, file)?;
    for (name, file) in parts.take_while(|(name, _)| name.first <= last) {
        let bad = |cause: String| BadPart { first: name.first, cause };
        let part = segment::open(stream, &name, file).map_err(|error| bad(error.to_string()))?;
        let follows = whole.revisions.last().is_some_and(|before| before.chain == part.chain_before);
        ensure!(follows, bad("it is of another history of this cluster".into()));
        whole.revisions.extend(part.revisions);
    }
    Ok(whole)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::etcd::watch::Revision;

    fn stream() -> Stream {
        Stream { id: "ab".into(), key: "5a".repeat(32), after: 0, is_batched: false }
    }

    fn pack(parts: Vec<Part>) -> Result<Part> {
        let mut packer = Packer::new(Vec::new())?;
        parts.into_iter().try_for_each(|part| packer.add(part))?;
        packer.finish()
    }

    /// The chain after revision N is N, sixteen times.
    fn part(number: u8, chain_before: u8) -> Part {
        let name = Name { first: number.into(), last: number.into(), from: 1, to: 2 };
        let revision = Revision { number: number.into(), chain: vec![number; 16], ..Revision::default() };
        (
            name,
            segment::seal(&stream(), &name, &[chain_before; 16], &revision.encode_length_delimited_to_vec()).unwrap(),
        )
    }

    #[test]
    fn a_false_part_costs_no_revision_before_it() {
        let (name, file) = pack(vec![part(1, 0), part(2, 1), part(3, 9)]).unwrap();
        assert_eq!(open(&stream(), &name, file.clone(), 2).unwrap().revisions.len(), 2);
        assert_eq!(open(&stream(), &name, file, 3).err().unwrap().downcast::<BadPart>().unwrap().first, 3);
        assert!(pack(vec![part(1, 0), part(3, 2)]).is_err());
    }

    #[test]
    fn no_change_of_a_bundle_passes() {
        let (name, file) = pack(vec![part(1, 0), part(2, 1)]).unwrap();
        assert_eq!(open(&stream(), &name, file.clone(), 2).unwrap().revisions.len(), 2);
        for at in 0..file.len() {
            let mut altered = file.clone();
            altered[at] ^= 2;
            assert!([altered, file[..at].into()].into_iter().all(|it| open(&stream(), &name, it, 2).is_err()), "{at}");
        }
    }
}
