//! What a rehearsal tells of a real restore.

use crate::{
    base::clock,
    node::rehearsal::{Measured, Rehearsal, RestoreTime},
};

/// For kubeadm's preflight checks, and for the kubelet to start the two pods. It does not depend on the data.
const ESTIMATED_SECONDS: f64 = 3.0;

fn tenths(seconds: f64) -> f64 {
    (seconds * 10.0).round() / 10.0
}

pub fn restore_time(mut measured: Measured) -> RestoreTime {
    let Measured { download, prepare, pull_images, unpack, start_etcd, start_api_server } = &mut measured;
    // A restore pulls the images while it unpacks the snapshot.
    let sum = tenths(*download + *prepare + pull_images.max(*unpack) + *start_etcd + *start_api_server);
    for seconds in [download, prepare, pull_images, unpack, start_etcd, start_api_server] {
        *seconds = tenths(*seconds);
    }
    let total_seconds = tenths(sum + ESTIMATED_SECONDS);
    RestoreTime { total_seconds, measured_seconds: sum, estimated_seconds: ESTIMATED_SECONDS, measured }
}

pub fn text(rehearsal: &Rehearsal) -> String {
    let Rehearsal { cluster, revision, time, read, restore_time, .. } = rehearsal;
    let RestoreTime { total_seconds, measured_seconds, estimated_seconds, measured } = restore_time;
    let Measured { download, prepare, pull_images, unpack, start_etcd, start_api_server } = measured;
    let unread = match read.unread_kinds.as_slice() {
        [] => String::new(),
        kinds => format!(" It could not read {}.", kinds.join(", ")),
    };
    format!(
        "The rehearsal has restored {cluster} as it was {} ago, at revision {revision}. The API server has read {} objects, \
         with all Secrets ({}).{unread}\n\
         A real restore on this host would have a ready API server after about {total_seconds:.0} s.\n  \
         Measured, {measured_seconds:.1} s: download {download:.1}, keys and manifests {prepare:.1}, images {pull_images:.1} \
         while unpacking {unpack:.1}, etcd {start_etcd:.1}, API server {start_api_server:.1}.\n  \
         Estimated, {estimated_seconds:.1} s: kubeadm's checks and the kubelet, which a rehearsal does not run.\n  \
         Not included: the controllers, the closing backup, joining the other hosts, and starting the workloads.\n\
         `agent debug-shell` opens the rehearsal, and `agent reset` removes it.",
        clock::age(*time),
        read.objects,
        read.secrets,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_two_parts_that_run_side_by_side_only_the_longer_counts() {
        let measured = Measured {
            download: 10.04,
            prepare: 1.0,
            pull_images: 30.0,
            unpack: 4.0,
            start_etcd: 2.0,
            start_api_server: 5.0,
        };
        let time = restore_time(measured);
        assert_eq!((time.measured.download, time.measured_seconds), (10.0, 48.0));
        assert_eq!(time.total_seconds, time.measured_seconds + time.estimated_seconds);
        assert_eq!(restore_time(Measured { pull_images: 0.0, ..measured }).measured_seconds, 22.0);
    }
}
