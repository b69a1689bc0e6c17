//! Files in a folder or on S3.

mod folder;
mod s3;
mod shared;
mod stamp;

pub use folder::Folder;
pub use s3::{Bucket, OldVersions, is_left_to_restic};
pub use stamp::{Listed, Stamp};
