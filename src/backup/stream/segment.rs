//! A segment: consecutive revisions in one file that never changes.
//!
//! `CPASTRM`, the format's version in one byte, a random salt of 32, and then the body under AES-256-GCM. The key is the
//! HMAC of the salt under the stream's key, so the nonce can be zero. The first 40 bytes, the stream's ID and the file's
//! name are authenticated too. The body is zstd of the chain's value before the first revision, and then the revisions
//! as length-delimited protobuf.

use std::{fmt, io::Read, str::FromStr};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hmac,
};
use prost::Message;

use crate::{
    etcd::{snapshot::keys::fingerprint, streams::Stream, watch::Revision},
    pki,
};

pub(super) const MAGIC: &[u8; 7] = b"CPASTRM";
const FORMAT: u8 = 1;
const HEADER: usize = 40;
/// Of a body, before compression. Only a single revision makes a segment longer than a few MiB.
pub const MAX_BYTES: usize = 256 << 20;

pub type Chain = [u8; 16];

/// A segment's file name: its revisions, and their times in milliseconds. A listing needs no more than that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub first: i64,
    pub last: i64,
    pub from: i64,
    pub to: i64,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:019}-{:019}-{}-{}", self.first, self.last, self.from, self.to)
    }
}

impl FromStr for Name {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let numbers: Vec<i64> = text.split('-').map(str::parse).collect::<Result<_, _>>().map_err(drop)?;
        let [first, last, from, to] = numbers[..] else { return Err(()) };
        let (name, are_times) =
            (Self { first, last, from, to }, jiff::Timestamp::from_millisecond(from.max(to)).is_ok());
        (0 < first && first <= last && last < i64::MAX && are_times && name.to_string() == text)
            .then_some(name)
            .ok_or(())
    }
}

/// Why a file is not the segment that its name says.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Invalid {
    #[error("it is cut short")]
    Truncated,
    #[error("it is no segment")]
    Foreign,
    #[error("it has format {0}, and this agent knows {FORMAT}; use a newer agent")]
    Newer(u8),
    #[error("it was altered, cut short or renamed, or belongs to another stream")]
    NotAuthentic,
    #[error("it does not hold the revisions that its name says")]
    Malformed,
}

pub struct Segment {
    pub chain_before: Chain,
    pub revisions: Vec<Revision>,
}

/// The chain's value after a revision. Times are left out, so two hosts that store the same revision agree.
pub fn link(before: &Chain, revision: &Revision) -> Chain {
    let mut bytes = [&before[..], &revision.number.to_be_bytes()].concat();
    revision.changes.iter().for_each(|change| change.encode_length_delimited(&mut bytes).expect("a Vec grows"));
    fingerprint(&bytes)
}

fn cipher(stream: &Stream, header: &[u8], name: &Name) -> Result<(LessSafeKey, Nonce, Aad<Vec<u8>>)> {
    let secret = hex::decode(&stream.key).ok().filter(|key| key.len() == 32).context("the stream's key is damaged")?;
    let key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &secret), &header[MAGIC.len() + 1..]);
    let associated = [header, format!("{}/{name}", stream.id).as_bytes()].concat();
    let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.as_ref())?);
    Ok((key, Nonce::assume_unique_for_key([0; 12]), Aad::from(associated)))
}

/// `revisions` are encoded already.
pub fn seal(stream: &Stream, name: &Name, chain_before: &Chain, revisions: &[u8]) -> Result<Vec<u8>> {
    let header = [&MAGIC[..], &[FORMAT], &pki::random(32)].concat();
    let mut body = zstd::bulk::compress(&[chain_before, revisions].concat(), 1)?;
    let (key, nonce, associated) = cipher(stream, &header, name)?;
    key.seal_in_place_append_tag(nonce, associated, &mut body)?;
    Ok([header, body].concat())
}

pub fn open(stream: &Stream, name: &Name, mut file: Vec<u8>) -> Result<Segment> {
    ensure!(file.iter().zip(MAGIC).all(|(byte, expected)| byte == expected), Invalid::Foreign);
    let (header, body) = file.split_at_mut_checked(HEADER).ok_or(Invalid::Truncated)?;
    ensure!(header[MAGIC.len()] <= FORMAT, Invalid::Newer(header[MAGIC.len()]));
    let (key, nonce, associated) = cipher(stream, header, name)?;
    let compressed = key.open_in_place(nonce, associated, body).map_err(|_| Invalid::NotAuthentic)?;
    let mut body = Vec::new();
    let read = zstd::Decoder::with_buffer(&*compressed)?.take(MAX_BYTES as u64 + 64).read_to_end(&mut body);
    Ok(read.ok().and_then(|_| parse(name, &body)).ok_or(Invalid::Malformed)?)
}

fn parse(name: &Name, body: &[u8]) -> Option<Segment> {
    let (chain_before, mut rest) = body.split_first_chunk()?;
    let mut revisions = Vec::new();
    for number in name.first..=name.last {
        let is_whole = |it: &Revision| it.number == number && it.chain.len() == size_of::<Chain>();
        revisions.push(Revision::decode_length_delimited(&mut rest).ok().filter(is_whole)?);
    }
    rest.is_empty().then_some(Segment { chain_before: *chain_before, revisions })
}

impl Segment {
    /// For one of its revisions.
    pub fn chain_before(&self, number: i64) -> Chain {
        let earlier = self.revisions.iter().find(|revision| revision.number == number - 1);
        earlier.and_then(|revision| revision.chain.as_slice().try_into().ok()).unwrap_or(self.chain_before)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{etcd::snapshot::keys::KeyValue, fuzz};

    const NAME: Name = Name { first: 7, last: 9, from: 1000, to: 2000 };

    fn stream() -> Stream {
        Stream { id: "0123456789abcdef".into(), key: "5a".repeat(32), after: 6, is_batched: false }
    }

    fn revisions() -> Vec<Revision> {
        let change = KeyValue { key: "/key".into(), value: "plain text".into(), version: 1, ..KeyValue::default() };
        let revision =
            |number| Revision { number, changes: vec![change.clone()], chain: vec![2; 16], ..Revision::default() };
        (7..=9).map(revision).collect()
    }

    fn body() -> Vec<u8> {
        revisions().iter().flat_map(Message::encode_length_delimited_to_vec).collect()
    }

    fn fault(stream: &Stream, name: &Name, file: &[u8]) -> Option<Invalid> {
        open(stream, name, file.into()).err().map(|error| error.downcast().unwrap())
    }

    #[test]
    fn version_1_opens() {
        let file = hex::decode(include_str!("../fixtures/segment-v1.hex").trim()).unwrap();
        let segment = open(&stream(), &NAME, file).unwrap();
        assert_eq!((segment.chain_before(7), segment.chain_before(8)), ([1; 16], [2; 16]));
        assert_eq!(segment.revisions, revisions());
        assert_eq!(hex::encode(link(&[1; 16], &revisions()[0])), "9535a9d93d56d5b759e03f891d28a51f");
    }

    #[test]
    fn each_kind_of_bad_file_is_named() {
        let file = seal(&stream(), &NAME, &[1; 16], &body()).unwrap();
        assert_eq!(fault(&stream(), &NAME, &file), None);
        assert!(!String::from_utf8_lossy(&file).contains("plain text"));
        let (other_id, other_key) =
            (Stream { id: "x".into(), ..stream() }, Stream { key: "00".repeat(32), ..stream() });
        for (stream, name, file, expected) in [
            (stream(), NAME, vec![], Invalid::Truncated),
            (stream(), NAME, file[..20].into(), Invalid::Truncated),
            (stream(), NAME, file[..file.len() - 1].into(), Invalid::NotAuthentic),
            (stream(), NAME, b"<html>".into(), Invalid::Foreign),
            (stream(), NAME, [&file[..7], &[2], &file[8..]].concat(), Invalid::Newer(2)),
            (stream(), Name { to: 2001, ..NAME }, file.clone(), Invalid::NotAuthentic),
            (other_id, NAME, file.clone(), Invalid::NotAuthentic),
            (other_key, NAME, file.clone(), Invalid::NotAuthentic),
            (stream(), NAME, seal(&stream(), &NAME, &[1; 16], &[]).unwrap(), Invalid::Malformed),
        ] {
            assert_eq!(fault(&stream, &name, &file), Some(expected));
        }
    }

    #[test]
    fn no_change_of_a_file_passes_and_no_body_panics_the_parser() {
        let (file, body) = (seal(&stream(), &NAME, &[1; 16], &body()).unwrap(), body());
        for at in 0..file.len() {
            let mut altered = file.clone();
            altered[at] ^= 1;
            assert!(fault(&stream(), &NAME, &altered).is_some() && fault(&stream(), &NAME, &file[..at]).is_some());
        }
        let edit = (0..body.len(), 0..4usize, prop::collection::vec(any::<u8>(), 0..12));
        fuzz::run(prop::collection::vec(edit, 1..4), |edits| {
            let mut body = body.clone();
            for (at, length, bytes) in edits {
                body.splice(at.min(body.len())..(at + length).min(body.len()), bytes);
            }
            if let Ok(segment) = open(&stream(), &NAME, seal(&stream(), &NAME, &[1; 16], &body).unwrap()) {
                assert_eq!(Vec::from_iter(segment.revisions.iter().map(|it| it.number)), [7, 8, 9]);
            }
        });
        fuzz::text(&NAME.to_string(), |text| {
            let text = String::from_utf8_lossy(text);
            assert!(text.parse::<Name>().ok().is_none_or(|name| name.to_string() == text && name.first <= name.last));
        });
    }
}
