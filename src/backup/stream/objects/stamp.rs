//! What a listing tells of a folder's files.

use std::collections::BTreeMap;

use object_store::ListResult;

/// It changes when the file is altered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stamp {
    /// `modified` is in nanoseconds, though most servers tell only the second.
    File {
        size: u64,
        modified: i64,
    },
    /// The ID of the restic snapshot that holds it.
    Snapshot(String),
    Folder,
}

/// The files and folders in a folder, by name.
pub type Listed = BTreeMap<String, Stamp>;

pub fn of_objects(listed: ListResult) -> Listed {
    let files = listed.objects.into_iter().map(|object| {
        let modified = object.last_modified.timestamp_nanos_opt().unwrap_or_default();
        (object.location, Stamp::File { size: object.size, modified })
    });
    let folders = listed.common_prefixes.into_iter().map(|key| (key, Stamp::Folder));
    files.chain(folders).filter_map(|(key, stamp)| Some((key.filename()?.into(), stamp))).collect()
}
