//! Reads bbolt's file format, as far as etcd uses it: buckets of keys, and no bucket inside another.

use std::{collections::BTreeSet, fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, bail, ensure};

pub const MAGIC: u32 = 0xED0C_DAED;
pub const FORMAT: u32 = 2;
/// The size of a page's header, of each element after it, and of a bucket's header.
pub const HEADER: u64 = 16;
pub const BRANCH: u16 = 1;
pub const LEAF: u16 = 2;
/// Bounds that only a damaged file passes.
const MAX_DEPTH: usize = 32;
const MAX_READ: u64 = 1 << 16;
const MAX_LEAF: u64 = 1 << 28;

pub struct Database {
    file: File,
    pub page_size: u64,
    /// Like every page here, by its offset in the file.
    root: u64,
}

struct Meta {
    page_size: u64,
    root: u64,
    transaction: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    Forwards,
    Backwards,
}

/// Where a key's value lies.
struct Found {
    key: Vec<u8>,
    offset: u64,
    size: u64,
}

/// A branch's children in rising order: the first key of each, and its page's ID.
pub type Children = Vec<(Vec<u8>, u64)>;

/// Of a meta page: FNV-1a.
pub fn checksum(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        let mut database = Self { file: File::open(path)?, page_size: 0, root: 0 };
        // Transactions write the two meta pages in turn, and a crash may have torn one.
        let first = database.meta(0).ok();
        let second = database.meta(first.as_ref().map_or(4096, |meta| meta.page_size)).ok();
        let meta = first.into_iter().chain(second).max_by_key(|meta| meta.transaction);
        let meta = meta.context("it has no valid bbolt header")?;
        database.page_size = meta.page_size;
        database.root = database.page(meta.root)?;
        Ok(database)
    }

    pub fn get(&self, bucket: &[u8], key: &[u8]) -> Result<Option<Vec<u8>>> {
        let found = self.floor(self.bucket(bucket)?, Some(key))?.filter(|found| found.key == key);
        found.map(|found| self.bytes(found.offset, found.size)).transpose()
    }

    pub fn last_key(&self, bucket: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(self.floor(self.bucket(bucket)?, None)?.map(|found| found.key))
    }

    /// Their names, the greatest first.
    pub fn buckets(&self) -> Result<Vec<Vec<u8>>> {
        let mut names = Vec::new();
        self.walk(self.root, Order::Backwards, |name, _| {
            names.push(name.to_vec());
            Ok(true)
        })?;
        Ok(names)
    }

    /// Gives `visit` each key with its value, the greatest first, for as long as it returns true.
    pub fn read_backwards(&self, bucket: &[u8], visit: impl FnMut(&[u8], &[u8]) -> Result<bool>) -> Result<()> {
        self.walk(self.bucket(bucket)?, Order::Backwards, visit)
    }

    /// The same, the least first.
    pub fn read_forwards(&self, bucket: &[u8], visit: impl FnMut(&[u8], &[u8]) -> Result<bool>) -> Result<()> {
        self.walk(self.bucket(bucket)?, Order::Forwards, visit)
    }

    /// As `read_backwards`, for the leaf that has the greatest keys.
    pub fn read_last_leaf(&self, bucket: &[u8], visit: impl FnMut(&[u8], &[u8]) -> Result<bool>) -> Result<()> {
        let leaf = match self.last_branches(bucket)?.last().and_then(|children| children.last()) {
            Some((_, id)) => self.page(*id)?,
            None => self.bucket(bucket)?,
        };
        self.walk(leaf, Order::Backwards, visit)
    }

    /// The branches on the way from the bucket's root to that leaf.
    pub fn last_branches(&self, bucket: &[u8]) -> Result<Vec<Children>> {
        let (mut page, mut branches) = (self.bucket(bucket)?, Vec::new());
        while u16::from_ne_bytes(self.array(page + 8)?) == BRANCH {
            ensure!(branches.len() < MAX_DEPTH, "its pages form a loop");
            let children = self.children(page)?;
            page = self.page(children.last().context("a branch is empty")?.1)?;
            branches.push(children);
        }
        Ok(branches)
    }

    fn children(&self, branch: u64) -> Result<Children> {
        let child = |index: u16| {
            let element = branch + u64::from(index) * HEADER;
            Ok((self.bytes(element + self.u32(element)?, self.u32(element + 4)?)?, self.u64(element + 8)?))
        };
        (1..=u16::from_ne_bytes(self.array(branch + 10)?)).map(child).collect()
    }

    fn walk(&self, root: u64, order: Order, mut visit: impl FnMut(&[u8], &[u8]) -> Result<bool>) -> Result<()> {
        let (mut pages, mut visited, length) = (vec![root], BTreeSet::new(), self.file.metadata()?.len());
        while let Some(page) = pages.pop() {
            let damaged = || format!("the page at byte {page} is damaged");
            let header: [u8; 4] = self.array(page + 8)?;
            let [kind, count] = [0, 2].map(|at| u16::from_ne_bytes([header[at], header[at + 1]]));
            ensure!((kind == BRANCH || kind == LEAF) && visited.insert(page), damaged());
            let mut elements = vec![0; usize::from(count) * HEADER as usize];
            self.file.read_exact_at(&mut elements, page + HEADER)?;
            // Each with its number, and the one that comes first at the end.
            let mut elements = Vec::from_iter(elements.as_chunks::<16>().0.iter().zip(1..));
            if order == Order::Forwards {
                elements.reverse();
            }
            if kind == BRANCH {
                for (element, _) in elements {
                    pages.push(self.page(u64::from_ne_bytes(std::array::from_fn(|byte| element[8 + byte])))?);
                }
                continue;
            }
            // Where each key starts, where its value starts, and where that ends, from the start of the page.
            let places = Vec::from_iter(elements.into_iter().map(|(element, index): (_, u64)| {
                let field = |at: usize| u64::from(u32::from_ne_bytes(std::array::from_fn(|byte| element[at + byte])));
                let key = index * HEADER + field(4);
                [key, key + field(8), key + field(8) + field(12)]
            }));
            let size = places.iter().map(|[_, _, end]| *end).max().unwrap_or(0);
            ensure!(size <= MAX_LEAF && page + size <= length, damaged());
            let mut leaf = vec![0; size as usize];
            self.file.read_exact_at(&mut leaf, page)?;
            for [key, value, end] in places.into_iter().rev().map(|place| place.map(|at| at as usize)) {
                if !visit(&leaf[key..value], &leaf[value..end])? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    fn meta(&self, page: u64) -> Result<Meta> {
        let at = page + HEADER;
        ensure!(self.u32(at)? == u64::from(MAGIC) && self.u32(at + 4)? == u64::from(FORMAT));
        ensure!(checksum(&self.bytes(at, 56)?) == self.u64(at + 56)?);
        Ok(Meta { page_size: self.u32(at + 8)?, root: self.u64(at + 16)?, transaction: self.u64(at + 48)? })
    }

    fn bucket(&self, name: &[u8]) -> Result<u64> {
        let found = self.floor(self.root, Some(name))?.filter(|found| found.key == name);
        let found = found.with_context(|| format!("it has no `{}` bucket", name.escape_ascii()))?;
        match self.u64(found.offset)? {
            // A small bucket's only page follows its header.
            0 => Ok(found.offset + HEADER),
            root => self.page(root),
        }
    }

    /// The greatest key below a page that is not above `limit`.
    fn floor(&self, mut page: u64, limit: Option<&[u8]>) -> Result<Option<Found>> {
        'descend: for _ in 0..MAX_DEPTH {
            let kind = u16::from_ne_bytes(self.array(page + 8)?);
            let count = u16::from_ne_bytes(self.array(page + 10)?);
            ensure!(kind == BRANCH || kind == LEAF, "the page at byte {page} is damaged");
            for element in (1..=u64::from(count)).rev().map(|index| page + index * HEADER) {
                // A leaf's elements start with flags; then both kinds have the key's distance and size.
                let fields = if kind == LEAF { element + 4 } else { element };
                let (start, size) = (element + self.u32(fields)?, self.u32(fields + 4)?);
                let key = self.bytes(start, size)?;
                if limit.is_some_and(|limit| key.as_slice() > limit) {
                    continue;
                }
                if kind == LEAF {
                    return Ok(Some(Found { key, offset: start + size, size: self.u32(fields + 8)? }));
                }
                page = self.page(self.u64(fields + 8)?)?;
                continue 'descend;
            }
            return Ok(None);
        }
        bail!("its pages form a loop")
    }

    fn page(&self, id: u64) -> Result<u64> {
        let length = self.file.metadata()?.len();
        id.checked_mul(self.page_size).filter(|offset| *offset < length).context("a page lies past its end")
    }

    fn bytes(&self, offset: u64, size: u64) -> Result<Vec<u8>> {
        ensure!(size <= MAX_READ, "the entry at byte {offset} is damaged");
        let mut bytes = vec![0; size as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn array<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.file.read_exact_at(&mut bytes, offset)?;
        Ok(bytes)
    }

    fn u32(&self, offset: u64) -> Result<u64> {
        Ok(u32::from_ne_bytes(self.array(offset)?).into())
    }

    fn u64(&self, offset: u64) -> Result<u64> {
        Ok(u64::from_ne_bytes(self.array(offset)?))
    }
}
