//! The arguments that name the repository which a cluster leaves.

use std::path::{self, PathBuf};

use anyhow::Result;
use clap::Args;

use crate::steps::MoveRequest;

#[derive(Args)]
pub struct OldRepository {
    /// The old repository [default: the one that this host's config named before]
    #[arg(long, value_name = "REPOSITORY")]
    from: Option<String>,
    /// Its password, as a file of the host [default: as in that config]
    #[arg(long, value_name = "FILE")]
    from_password_file: Option<PathBuf>,
    /// Its backend's credentials, as a file of the host [default: as in that config]
    #[arg(long, value_name = "FILE")]
    from_environment_file: Option<PathBuf>,
    /// Copy nothing from the old repository
    #[arg(long)]
    without_history: bool,
}

pub fn absolute(path: &Option<PathBuf>) -> Result<Option<PathBuf>> {
    Ok(path.as_ref().map(path::absolute).transpose()?)
}

impl OldRepository {
    pub fn request(&self, is_stolen: bool) -> Result<MoveRequest> {
        Ok(MoveRequest {
            from: self.from.clone(),
            password_file: absolute(&self.from_password_file)?,
            environment_file: absolute(&self.from_environment_file)?,
            is_stolen,
            without_history: self.without_history,
        })
    }
}
