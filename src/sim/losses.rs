//! What a repository loses by no choice of the agent.

use super::{ledger::stream_of, world::World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    /// Until somebody runs `restic init` again.
    Repository,
    /// It opens, and is empty.
    Contents,
    Backups,
    NewestBackup,
    Segments,
    /// Those of the stream that was written last.
    NewestStream,
    /// One, counted from the newest.
    Segment(usize),
    NewestSegments(usize),
}

impl World {
    /// The newest first.
    fn segment_paths(&self) -> Vec<String> {
        let mut files = Vec::from_iter(self.present_segments());
        files.sort_by_key(|(_, file)| file.time);
        files.into_iter().rev().map(|(path, _)| path.clone()).collect()
    }

    pub fn lose(&mut self, loss: Loss) {
        let paths = self.segment_paths();
        match loss {
            Loss::Repository => {
                self.backups = None;
                self.segments.clear();
            }
            Loss::Contents => [Loss::Backups, Loss::Segments].into_iter().for_each(|part| self.lose(part)),
            Loss::Backups => self.backups.iter_mut().for_each(Vec::clear),
            Loss::NewestBackup => drop(self.backups.as_mut().and_then(Vec::pop)),
            Loss::Segments => self.segments.clear(),
            Loss::NewestStream => {
                self.segments.retain(|path, _| paths.first().is_none_or(|newest| stream_of(newest) != stream_of(path)))
            }
            Loss::Segment(age) => self.segments.retain(|path, _| paths.get(age) != Some(path)),
            Loss::NewestSegments(count) => {
                self.segments.retain(|path, _| !paths.iter().take(count).any(|it| it == path))
            }
        }
    }
}
