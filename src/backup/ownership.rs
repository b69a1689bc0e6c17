//! The owners and modes that a host's files had, so that a hardened host is restored as one.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    config::paths,
    host::{FileSet, Host, Permissions},
};

const USERS: &str = "/etc/passwd";
const GROUPS: &str = "/etc/group";

type Names = BTreeMap<u32, String>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    paths: BTreeMap<PathBuf, Permissions>,
    users: Names,
    groups: Names,
}

impl Ownership {
    /// Of the backup's files, and of those that a restore makes anew.
    pub fn read(host: &Host, files: &FileSet, etcd_data_dir: &Path) -> Result<Self> {
        let folders = [paths::PKI, "/etc/kubernetes/pki/etcd", paths::MANIFESTS].map(Path::new);
        let of_kubelet = [paths::KUBELET_CONFIG, paths::KUBELET_FLAGS, paths::KUBELET_SERVING_CERT].map(Path::new);
        let mut paths = BTreeMap::new();
        for path in files.keys().map(PathBuf::as_path).chain(folders).chain(of_kubelet).chain([etcd_data_dir]) {
            // A backup's pod may not be allowed to look into every folder.
            paths.extend(host.permissions(path).ok().flatten().map(|found| (path.to_owned(), found)));
        }
        let (mut users, mut groups) = (host.names(USERS)?, host.names(GROUPS)?);
        users.retain(|id, _| paths.values().any(|it| it.uid == *id));
        groups.retain(|id, _| paths.values().any(|it| it.gid == *id));
        Ok(Self { paths, users, groups })
    }

    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// With the IDs that the same names have on this host.
    pub fn for_host(&self, host: &Host) -> Result<BTreeMap<PathBuf, Permissions>> {
        let (users, groups) = (host.names(USERS)?, host.names(GROUPS)?);
        let here = |old: &Permissions| Permissions {
            mode: old.mode | 0o400,
            uid: translate(old.uid, &self.users, &users),
            gid: translate(old.gid, &self.groups, &groups),
        };
        Ok(self.paths.iter().map(|(path, old)| (path.clone(), here(old))).collect())
    }
}

/// An ID that is somebody else's here gives way to root.
fn translate(id: u32, there: &Names, here: &Names) -> u32 {
    match here.iter().find(|(_, name)| there.get(&id) == Some(name)) {
        Some((id, _)) => *id,
        None if here.contains_key(&id) => 0,
        None => id,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_owner_is_found_by_name_and_no_stranger_gets_a_file() {
        let there = Names::from([(900, "etcd".into()), (901, "kube".into()), (902, "gone".into())]);
        let here = Names::from([(950, "etcd".into()), (901, "web".into()), (903, "mail".into())]);
        assert_eq!([900, 901, 902, 903, 904].map(|id| translate(id, &there, &here)), [950, 0, 902, 0, 904]);
    }
}
