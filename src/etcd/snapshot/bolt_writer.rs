//! Writes a bbolt file in one pass. Keys come in falling order, since a replay reads the newest change first.

use std::{
    fs::{File, OpenOptions},
    io::{self, BufReader, Seek, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, ensure};

use super::{
    Hasher,
    bolt::{BRANCH, Children, FORMAT, HEADER, LEAF, MAGIC, checksum},
};

const META: u16 = 4;
const FREELIST: u16 = 0x10;
const IS_BUCKET: u32 = 1;
/// After the two meta pages.
const FREELIST_PAGE: u64 = 2;
/// bbolt then finds the free pages when it opens the file, as it always does for etcd.
const NO_FREELIST: u64 = u64::MAX;
/// A leaf may span pages, and etcd splits it when it next writes there. Longer leaves waste less of their last page.
const LEAF_BYTES: usize = 16 << 10;
const BRANCH_CHILDREN: usize = 100;

pub struct Writer {
    file: File,
    page_size: u64,
    next_page: u64,
    freelist: u64,
    /// The name and the root page of each finished bucket.
    buckets: Vec<(Vec<u8>, u64)>,
    /// Of the bucket that is being written: its open leaf, and the first key and page of each finished one.
    leaf: Vec<(Vec<u8>, Vec<u8>)>,
    leaf_bytes: usize,
    leaves: Children,
}

impl Writer {
    pub fn create(path: &Path, page_size: u64) -> Result<Self> {
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(true).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot create {}", path.display()))?;
        let mut writer = Self::new(file, page_size)?;
        writer.next_page = FREELIST_PAGE;
        writer.freelist = writer.append(FREELIST, 0, &[])?;
        Ok(writer)
    }

    /// Writes over a snapshot's checksum, and beyond it. Of the old pages, only those stay that a new bucket names.
    pub fn extend(snapshot: &Path, page_size: u64) -> Result<Self> {
        Self::new(OpenOptions::new().write(true).open(snapshot)?, page_size)
    }

    fn new(file: File, page_size: u64) -> Result<Self> {
        ensure!(page_size.is_power_of_two() && (512..=1 << 20).contains(&page_size), "a page has {page_size} bytes");
        let (next_page, freelist) = (file.metadata()?.len() / page_size, NO_FREELIST);
        let (buckets, leaf, leaf_bytes, leaves) = Default::default();
        Ok(Self { file, page_size, next_page, freelist, buckets, leaf, leaf_bytes, leaves })
    }

    /// Its key must be below all earlier ones of this bucket.
    pub fn put(&mut self, key: &[u8], value: Vec<u8>) -> Result<()> {
        let lowest = self.leaf.last().map(|(key, _)| key).or(self.leaves.last().map(|(key, _)| key));
        ensure!(lowest.is_none_or(|lowest| key < lowest.as_slice()), "the keys of the database are out of order");
        let bytes = HEADER as usize + key.len() + value.len();
        if !self.leaf.is_empty() && HEADER as usize + self.leaf_bytes + bytes > LEAF_BYTES {
            self.end_leaf(0)?;
        }
        self.leaf_bytes += bytes;
        self.leaf.push((key.into(), value));
        Ok(())
    }

    /// All that was put since the last bucket becomes one of this name.
    pub fn end_bucket(&mut self, name: &[u8]) -> Result<()> {
        self.end_bucket_below(name, Vec::new())
    }

    /// The same, in place of the last leaf of a bucket that the file has. `branches` lead from its root to that leaf.
    pub fn end_bucket_below(&mut self, name: &[u8], branches: Vec<Children>) -> Result<()> {
        let mut level = self.end_leaves(0)?;
        for mut children in branches.into_iter().rev() {
            children.pop();
            children.append(&mut level);
            level = vec![self.branch(&children)?];
        }
        let root = self.root_above(level)?;
        self.buckets.push((name.into(), root));
        Ok(())
    }

    /// Adds the checksum that makes the file a snapshot.
    pub fn finish(mut self) -> Result<()> {
        self.write_meta()?;
        let mut hasher = Hasher::new();
        self.file.rewind()?;
        io::copy(&mut BufReader::with_capacity(256 << 10, &self.file), &mut hasher)?;
        hasher.context.update(&hasher.held);
        Ok(self.file.write_all(hasher.context.finish().as_ref())?)
    }

    /// With no checksum, and on the disk: a member's own database.
    pub fn finish_database(mut self) -> Result<()> {
        self.write_meta()?;
        Ok(self.file.sync_all()?)
    }

    fn write_meta(&mut self) -> Result<()> {
        self.buckets.sort();
        let buckets = std::mem::take(&mut self.buckets).into_iter().rev();
        self.leaf = buckets.map(|(name, root)| (name, [root, 0].map(u64::to_ne_bytes).concat())).collect();
        let leaves = self.end_leaves(IS_BUCKET)?;
        let root = self.root_above(leaves)?;
        let pages = std::mem::replace(&mut self.next_page, 0);
        for transaction in 0..2 {
            let mut meta = [MAGIC, FORMAT, self.page_size as u32, 0].map(u32::to_ne_bytes).concat();
            meta.extend([root, 0, self.freelist, pages, transaction].map(u64::to_ne_bytes).concat());
            meta.extend(checksum(&meta).to_ne_bytes());
            self.append(META, 0, &meta)?;
        }
        Ok(())
    }

    fn end_leaf(&mut self, flags: u32) -> Result<()> {
        let (mut entries, mut elements, mut data) = (std::mem::take(&mut self.leaf), Vec::new(), Vec::new());
        entries.reverse();
        for (index, (key, value)) in entries.iter().enumerate() {
            let distance = (entries.len() - index) * HEADER as usize + data.len();
            elements.extend(flags.to_ne_bytes());
            for field in [distance, key.len(), value.len()] {
                elements.extend(u32::try_from(field)?.to_ne_bytes());
            }
            data.extend_from_slice(key);
            data.extend_from_slice(value);
        }
        let page = self.append(LEAF, entries.len(), &[elements, data].concat())?;
        self.leaves.push((entries.into_iter().next().unwrap_or_default().0, page));
        self.leaf_bytes = 0;
        Ok(())
    }

    fn end_leaves(&mut self, flags: u32) -> Result<Children> {
        self.end_leaf(flags)?;
        Ok(self.leaves.drain(..).rev().collect())
    }

    fn root_above(&mut self, mut level: Children) -> Result<u64> {
        while level.len() > 1 {
            // Of equal size, since bbolt panics on a branch with one child.
            let count = level.len().div_ceil(BRANCH_CHILDREN);
            let share = |index: usize| &level[level.len() * index / count..level.len() * (index + 1) / count];
            level = (0..count).map(|index| self.branch(share(index))).collect::<Result<_>>()?;
        }
        Ok(level[0].1)
    }

    fn branch(&mut self, children: &[(Vec<u8>, u64)]) -> Result<(Vec<u8>, u64)> {
        let (mut elements, mut keys) = (Vec::new(), Vec::new());
        for (index, (key, page)) in children.iter().enumerate() {
            for field in [(children.len() - index) * HEADER as usize + keys.len(), key.len()] {
                elements.extend(u32::try_from(field)?.to_ne_bytes());
            }
            elements.extend(page.to_ne_bytes());
            keys.extend_from_slice(key);
        }
        Ok((children[0].0.clone(), self.append(BRANCH, children.len(), &[elements, keys].concat())?))
    }

    fn append(&mut self, kind: u16, count: usize, body: &[u8]) -> Result<u64> {
        let (id, pages) = (self.next_page, (HEADER + body.len() as u64).div_ceil(self.page_size));
        let (count, overflow) = (u16::try_from(count)?, u32::try_from(pages - 1)?);
        let header = [&id.to_ne_bytes()[..], &kind.to_ne_bytes(), &count.to_ne_bytes(), &overflow.to_ne_bytes()];
        let padding = vec![0; (pages * self.page_size - HEADER) as usize - body.len()];
        self.file.write_all_at(&[&header.concat(), body, &padding].concat(), id * self.page_size)?;
        self.next_page += pages;
        Ok(id)
    }
}
