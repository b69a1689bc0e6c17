//! Where a path in etcd's container is on the host, by the config's volumes and strategic patches.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{PatchKind, PatchTarget, file::File};

/// kubeadm's name for the volume of the data folder.
const DATA_VOLUME: &str = "etcd-data";

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// `None` for a path that no folder of the host is mounted over.
pub fn on_host(file: &File, path: &Path) -> Option<PathBuf> {
    let data = file.etcd.data_dir.0.as_path();
    let (mut volumes, mut mounts) =
        (BTreeMap::from([(DATA_VOLUME, data)]), BTreeMap::from([(data, (DATA_VOLUME, ""))]));
    for volume in &file.etcd.extra_volumes {
        volumes.insert(&volume.name.0, &volume.host_path.0);
        mounts.insert(volume.mounted_at(), (&volume.name.0, ""));
    }
    for patch in file.patches.iter().filter(|it| it.target == PatchTarget::Etcd && it.kind == PatchKind::Strategic) {
        let spec = &patch.patch["spec"];
        volumes.extend(
            items(&spec["volumes"])
                .filter_map(|it| Some((it["name"].as_str()?, Path::new(it["hostPath"]["path"].as_str()?)))),
        );
        let own = items(&spec["containers"]).filter(|container| container["name"] == "etcd");
        mounts.extend(own.flat_map(|container| items(&container["volumeMounts"])).filter_map(|it| {
            Some((Path::new(it["mountPath"].as_str()?), (it["name"].as_str()?, it["subPath"].as_str().unwrap_or(""))))
        }));
    }
    let (point, (name, sub_path)) = mounts.into_iter().rfind(|(point, _)| path.starts_with(point))?;
    Some(volumes.get(name)?.join(sub_path).join(path.strip_prefix(point).ok()?).components().collect())
}

#[cfg(test)]
mod tests {
    use crate::config::Settings;

    #[test]
    fn the_data_and_the_log_are_found_through_volumes_and_patches() {
        let patch = "patches: [{target: etcd, patch: {spec: {volumes: [{name: etcd-data, hostPath: {path: /b}}]}}}]";
        for (config, data, log) in [
            ("", "/var/lib/etcd", None),
            ("etcd: {extraVolumes: [{name: etcd-data, hostPath: /a, mountPath: /var/lib/etcd}]}", "/a", None),
            (&format!("{patch}\netcd: {{extraArgs: {{wal-dir: /var/lib/etcd/log}}}}"), "/b", Some("/b/log")),
            (
                "etcd: {extraArgs: {wal-dir: /log/wal}, extraVolumes: [{name: log, hostPath: /fast, mountPath: /log}]}",
                "/var/lib/etcd",
                Some("/fast/wal"),
            ),
            ("etcd: {extraArgs: {wal-dir: /not-mounted}}", "/var/lib/etcd", None),
        ] {
            let etcd = Settings::for_tests(&format!("clusterName: a\nendpoint: a\n{config}"), "cp1").etcd;
            assert_eq!((etcd.data_dir.to_str(), etcd.wal_dir), (Some(data), log.map(Into::into)), "{config}");
        }
    }
}
