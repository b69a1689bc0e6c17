//! What only the operator can put right.

use std::path::PathBuf;

use jiff::Timestamp;

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0} is missing; copy it from another control-plane host or from a backup")]
    Missing(PathBuf),
    #[error("{path} cannot be used: {reason}; put back a good copy from another control-plane host or from a backup")]
    Unusable { path: PathBuf, reason: String },
    #[error("{key} is not the key of {cert}; put back the pair that belongs together")]
    KeyMismatch { cert: PathBuf, key: PathBuf },
    #[error(
        "the CA {path} expired at {at}; correct this host's clock if it is wrong, or else run `agent certs extend-ca`"
    )]
    Expired { path: PathBuf, at: Timestamp },
    #[error("the CA {path} is not valid before {from}, and this host's clock says {now:.0}; correct the clock")]
    NotYetValid { path: PathBuf, from: Timestamp, now: Timestamp },
    /// One line for each file.
    #[error(
        "these need signing by a CA whose key is not on this host; put them in place and run the command again:\n  {}",
        .0.join("\n  ")
    )]
    NeedsSigning(Vec<String>),
    #[error("{0} is not on this host, so it cannot sign; have the certificate issued where the CA's key is kept")]
    NoKey(PathBuf),
}

impl Problem {
    pub(super) fn unusable(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::Unusable { path: path.into(), reason: reason.to_string() }
    }
}
