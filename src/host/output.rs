//! A file that the command line names. Its path is this process's, not the host's.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{File, Host};
use crate::base::Usage;

/// Atomically, so that no reader sees half of it.
pub fn write(path: &Path, file: &File) -> Result<()> {
    // The rename would replace a device such as /dev/null.
    ensure!(!path.exists() || path.is_file(), Usage(format!("{} is not a regular file; name one", path.display())));
    Host::open(Path::new("/"))?.write_from(std::path::absolute(path)?, file.content.as_slice(), file.mode)
}
