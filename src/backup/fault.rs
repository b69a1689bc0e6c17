//! What can be wrong with a repository or a backup, and how restic's words tell which.

/// Find it with `error.downcast_ref::<Fault>()`; the error's chain has restic's own words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The only fault that means "there is none".
    #[error("there is no backup repository; check its location and mounts, or create it with `agent backup init`")]
    NoRepository,
    #[error("the backup repository's bucket does not exist; check its name, or create it with `agent backup init`")]
    NoBucket,
    #[error("the password does not open the backup repository; correct the config's password or RESTIC_PASSWORD")]
    WrongPassword,
    #[error("access to the backup repository is denied; check the backend's credentials and their permissions")]
    Denied,
    #[error(
        "the backup repository stays locked; try again later, or run `restic unlock --remove-all` in \
         `agent debug-shell` once you are sure that nothing is using it"
    )]
    Locked,
    #[error("the backup repository is unreachable; check its address, the network and the server")]
    Unreachable,
    #[error("the backup repository is read-only; mount it writable, or use credentials that may write")]
    ReadOnly,
    #[error("the backup repository is full; give it more space, or keep fewer backups and run `restic prune`")]
    Full,
    #[error("the backup is damaged; use another one, and examine the repository with `restic check --read-data`")]
    Damaged,
    #[error("the backup is in a newer format than this agent reads; use a newer agent")]
    NewerFormat,
    #[error(
        "the cluster has left this backup repository by `agent backup move`, and never uses it again; name the new one \
         under `backup` in this host's config"
    )]
    Left,
    #[error(
        "this backup repository is a mirror, which only `agent backup mirror` writes; name another one in the config"
    )]
    Mirror,
}

/// Why a repository that works may grow without end.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Growth {
    #[error("old segments cannot be deleted, so the repository grows without end: {0}")]
    DeleteFails(String),
    #[error(
        "the bucket keeps old versions of deleted segments, and no lifecycle rule expires them, so it grows without end"
    )]
    OldVersionsStay,
    #[error(
        "the bucket keeps old versions of deleted segments, and the agent may not read whether a rule expires them"
    )]
    OldVersionsMayStay,
}

impl Growth {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::DeleteFails(_) => {
                "allow the credentials to delete files; for protection use a versioned bucket instead"
            }
            Self::OldVersionsStay => {
                "add a lifecycle rule that expires noncurrent versions under the repository's stream/"
            }
            Self::OldVersionsMayStay => {
                "allow the credentials s3:GetLifecycleConfiguration, and have a rule expire noncurrent versions under the \
                 repository's stream/"
            }
        }
    }
}

/// The first row that matches decides.
const SIGNS: &[(Fault, &[&str])] = &[
    (Fault::NoBucket, &["bucket does not exist", "nosuchbucket", "containernotfound"]),
    (
        Fault::Full,
        &[
            "no space left",
            "quota exceeded",
            "insufficient storage",
            "minimum free drive",
            "storage full",
            "cap exceeded",
        ],
    ),
    (Fault::ReadOnly, &["read-only file system"]),
    (
        Fault::Denied,
        &[
            "permission denied",
            "access denied",
            "accessdenied",
            "signature we calculated",
            "access key id",
            "unauthorized",
            "forbidden",
            "authenticationfailed",
            "no credentials found",
        ],
    ),
    (
        Fault::Damaged,
        &[
            "ciphertext verification failed",
            "is damaged",
            "invalid data returned",
            "too short",
            "not found in repository",
            "not found in index",
            "wrong data returned",
        ],
    ),
    (
        Fault::Unreachable,
        &[
            "dial tcp",
            "connection refused",
            "connection reset",
            "no such host",
            "no route to host",
            "network is unreachable",
            "timeout",
            "timed out",
            "unable to start the sftp session",
        ],
    ),
];

impl Fault {
    pub(super) fn from_exit_code(code: i32) -> Option<Self> {
        match code {
            10 => Some(Self::NoRepository),
            11 => Some(Self::Locked),
            12 => Some(Self::WrongPassword),
            _ => None,
        }
    }

    /// restic exits 1 for all else, so only its words tell.
    pub(super) fn from_message(message: &str) -> Option<Self> {
        let message = message.to_lowercase();
        if message.contains("load(<data/")
            && ["no such file", "does not exist"].iter().any(|gone| message.contains(gone))
        {
            return Some(Self::Damaged);
        }
        let (fault, _) = SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| message.contains(sign)))?;
        Some(match fault {
            // restic has read the config and the key before it saves anything.
            Self::Denied if message.contains("save(<") => Self::ReadOnly,
            // Packs are put together in the staging folder.
            Self::Full if message.contains("restic-temp-pack") => return None,
            fault => *fault,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restics_words_name_the_fault() {
        for (message, fault) in [
            ("Stat(<config/>) returned error: Stat: The specified bucket does not exist", Some(Fault::NoBucket)),
            ("Stat: The Access Key Id you provided does not exist in our records.", Some(Fault::Denied)),
            ("Stat: The request signature we calculated does not match", Some(Fault::Denied)),
            ("unable to open config file: stat /r/config: permission denied", Some(Fault::Denied)),
            ("Save(<lock/1a>) returned error: client.PutObject: Access Denied.", Some(Fault::ReadOnly)),
            ("Save(<lock/1a>) failed: open /r/locks/1a-tmp-2: read-only file system", Some(Fault::ReadOnly)),
            ("Save(<data/1a>) failed: write /r/data/1a/1a-tmp-2: no space left on device", Some(Fault::Full)),
            ("write /stage/restic-temp-pack-1: no space left on device", None),
            ("dial tcp 127.0.0.1:9: connect: connection refused", Some(Fault::Unreachable)),
            ("decrypting blob <data/1a> from 2b failed: ciphertext verification failed", Some(Fault::Damaged)),
            ("repository does not exist", None),
        ] {
            assert_eq!(Fault::from_message(message), fault, "{message}");
        }
    }
}
