//! The shell on a host that holds a rehearsal: kubectl and etcdctl reach only the rehearsal, and restic only reads.

use std::{env, ffi::OsString, path::Path};

use anyhow::Result;

use super::{Variables, or_warn};
use crate::{
    host::{File, Host, Staging},
    rehearsal::Access,
};

pub fn point_at(variables: &mut Variables, access: Result<Access>) {
    variables.retain(|name, _| !name.as_encoded_bytes().starts_with(b"ETCDCTL_"));
    // Else kubectl would use root's own kubeconfig, which may be production's.
    variables.insert("KUBECONFIG".into(), "/dev/null".into());
    let Some(access) = or_warn("kubectl and etcdctl are not set up", access) else { return };
    variables.extend([
        ("KUBECONFIG".into(), access.kubeconfig.into()),
        ("ETCDCTL_CACERT".into(), access.certificate.clone().into()),
        ("ETCDCTL_CERT".into(), access.certificate.into()),
        ("ETCDCTL_KEY".into(), access.key.into()),
        ("ETCDCTL_ENDPOINTS".into(), access.etcd_url.into()),
    ]);
}

/// Only a script in front of restic learns where the repository is, so the real program cannot write to it by accident.
/// `folder` is `staging` as the shell sees it.
pub fn guard_restic(variables: &mut Variables, staging: &Staging, folder: &Path) -> Result<()> {
    Host::open(staging.path())?.write("/restic", &File { content: include_bytes!("restic.sh").into(), mode: 0o700 })?;
    let mut take = |name: &str| variables.remove(&OsString::from(name)).unwrap_or_default();
    let (repository, path) = (take("RESTIC_REPOSITORY"), take("PATH"));
    take("RESTIC_REPOSITORY_FILE");
    variables.extend([
        ("PATH".into(), env::join_paths([folder.to_owned()].into_iter().chain(env::split_paths(&path)))?),
        ("REHEARSAL_PATH".into(), path),
        ("REHEARSAL_REPOSITORY".into(), repository),
    ]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restic_gets_the_repository_only_for_a_command_that_reads_and_then_takes_no_lock() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let stand_in = File { content: "#!/bin/sh\necho \"$RESTIC_REPOSITORY\" \"$@\"".into(), mode: 0o700 };
        host.write("/bin/restic", &stand_in).unwrap();
        let (staging, bin) = (host.stage().unwrap(), root.path().join("bin"));
        let mut variables =
            Variables::from([("PATH".into(), bin.into()), ("RESTIC_REPOSITORY".into(), "/repo".into())]);
        guard_restic(&mut variables, &staging, staging.path()).unwrap();
        for (line, expected) in [
            ("restic --json snapshots", "/repo --no-lock --json snapshots\n"),
            ("restic dump latest forget", "/repo --no-lock dump latest forget\n"),
            ("restic backup snapshots", ""),
            ("restic --quiet forget latest", ""),
            ("restic unlock", ""),
            ("restic key add", ""),
            ("$REHEARSAL_PATH/restic prune", " prune\n"),
        ] {
            let output = std::process::Command::new("/bin/sh").args(["-c", line]).env_clear().envs(&variables).output();
            assert_eq!(String::from_utf8(output.unwrap().stdout).unwrap(), expected, "{line}");
        }
    }
}
