//! What `restore` and `etcd recover` have in common: this host becomes a new cluster of one, on data from a snapshot.

use anyhow::Result;

use super::{
    backup::take_backup,
    cluster::{mark_node, progress, publish, record_host},
    data::{place_data, set_data_aside, unpack_snapshot},
    install::Install,
    pods::{park, remove_manifests},
    watch::{START, Watch, explain},
};
use crate::{
    backup::Reason,
    base::{refuse, retry, wait_for},
    config::{Version, image_tag},
    driver::{Plan, Recovery, Step, Work},
    etcd::{data, snapshot},
    fleet::{
        Disruption, Session,
        probes::{answering, etcd_port},
        refusals,
    },
    host::{Staging, network::Port, services::KUBELET},
    kubeadm::static_pod::ETCD,
    node::{Local, target::Target},
    pki,
};

/// The files of a host that serves old data alone, with the etcd that the data had: a new one would be one more risk.
pub async fn lone_member(session: &Session, staging: &Staging, etcd_image: Option<&str>) -> Result<Target> {
    let mut settings = session.settings.clone();
    // kubeadm chooses etcd's flags by the tag.
    settings.etcd.image_tag = etcd_image.and_then(image_tag).map(String::from).or(settings.etcd.image_tag);
    let mut target =
        Target::prepare(&session.agent, staging, &settings, &session.credentials, pki::Scope::Unfit).await?;
    if let Some(image) = etcd_image {
        target.edit(ETCD, |pod| pod.set_image(image))?;
    }
    target.first_start(&format!("{}={}", settings.node.etcd_name, settings.etcd_peer_url()), "existing", None)?;
    Ok(target)
}

/// Going on with damaged data would fail in the same way each time.
pub async fn check_placed_data(session: &Session) -> Result<()> {
    let settings = &session.settings;
    // The database of a running etcd changes while it is read, and a silent one may be running.
    if etcd_port(&settings.node.etcd_host).await == Port::Closed
        && let Err(damage) = snapshot::revision(session.host().locate(data::database(&settings.etcd.data_dir))?)
    {
        refuse!(
            "the etcd data that the interrupted run has put in place is damaged ({damage:#}); \
             `agent restore --replace` sets it aside and restores a backup"
        );
    }
    Ok(())
}

/// Where the snapshot in staging comes from.
pub enum Origin {
    /// It is there already.
    Backup { highest_revision: i64 },
    /// This step writes it, once the control plane has stopped.
    OwnData(Step),
    /// An interrupted run has put the data in place.
    Placed,
}

pub fn lone_member_plan(
    operation: &'static str,
    local: &Local,
    mut install: Install,
    origin: Origin,
    version: Version,
) -> Plan {
    let (in_use, is_placed) = (!local.is_blank(), matches!(origin, Origin::Placed));
    let mut plan = match origin {
        Origin::Backup { highest_revision } => {
            install.prepare(Plan::new(operation), in_use, Some(unpack_snapshot(highest_revision)))
        }
        Origin::OwnData(replay) => install
            .prepare(Plan::new(operation), in_use, None)
            .then([confirm_alone()])
            .then([park(Disruption::Accepted)])
            .then([replay])
            .then([unpack_snapshot(0)]),
        Origin::Placed => install.prepare(Plan::new(operation), in_use, None),
    };
    if !is_placed {
        plan = plan.then([confirm_alone()]);
        if in_use {
            plan = plan.then([park(Disruption::Accepted)]).then([set_data_aside()]);
            install = install.after_parking();
        }
        plan = plan.then([place_data()]);
    }
    plan.then([install.start()])
        .then([seize_lock()].into_iter().chain(install.meanwhile()).chain([remove_manifests()]))
        .then([forget_lost_hosts()])
        .then([mark_node(), publish(), record_host(), progress(version, true), take_backup(Reason::AfterRestore)])
}

/// Downloading, pulling and unpacking can take long enough for another host to come back.
fn confirm_alone() -> Step {
    Step::new("confirm-alone", "check again that no other host runs etcd", Recovery::Check, async |work| {
        answering(&work.session.other_hosts()).await.map_or(Ok(()), |at| Err(refusals::member_answers(&at).into()))
    })
}

/// Takes the lock of the cluster that this host has just started, whoever held it in the snapshot.
fn seize_lock() -> Step {
    Step::new("lock", "take the cluster lock", Recovery::Keep, async move |Work { session, .. }| {
        session.commit_to_own();
        let runtime = session.runtime().await?;
        let mut watch = Watch::new(&runtime, ETCD);
        let serving = async || {
            watch.running().await?;
            session.quorate_cluster().await.map(drop)
        };
        let result = wait_for(ETCD, START, serving).await;
        explain(session, Some(ETCD), result).await?;
        let cluster = session.held_cluster().await?;
        // Once another host has joined, a holder may be alive.
        let alone = cluster.members.len() == 1;
        session
            .lock_unless(&cluster, &format!("restore on {}", session.settings.node.name), |holder| {
                alone || holder.starts_with("restore")
            })
            .await
    })
}

/// After a restore the other control-plane hosts are no members, and this one may be a new machine under an old name.
fn forget_lost_hosts() -> Step {
    Step::new(
        "forget-lost-hosts",
        "delete the records of hosts that are gone",
        Recovery::Keep,
        async move |Work { session, .. }| {
            let (api, own) = (session.api().await?, &session.settings.node);
            let cluster = session.held_cluster().await?;
            if cluster.members.len() > 1 {
                // An earlier try got past this, or no host could have joined.
                return Ok(());
            }
            session.etcd()?.store(&cluster).forget_hosts().await?;
            retry("the API server to drop them", async || {
                api.free_leader_leases(&format!("{}_", session.host().hostname()?)).await?;
                for node in api.nodes().await? {
                    let replaced =
                        node.name == own.name && own.provider_id.is_some() && node.provider_id != own.provider_id;
                    if replaced {
                        // A kubelet registers only when it starts. Paused, it starts again also if the agent dies here.
                        let services = session.host().services()?;
                        let _pause = services.pause_kubelet().await?;
                        api.delete_node(&node.name).await?;
                        services.start(KUBELET).await?;
                    } else if node.control_plane && node.name != own.name {
                        api.delete_node(&node.name).await?;
                    }
                }
                Ok(())
            })
            .await
        },
    )
}
