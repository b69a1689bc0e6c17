//! What `restore` and `etcd recover` have in common: this host becomes a new cluster of one, on data from a snapshot.

use anyhow::{Result, ensure};

use super::{
    backup::take_backup,
    cluster::{record_host, republish, unless_blocked},
    data::{place_data, set_data_aside, unpack_snapshot},
    install::Install,
    nodes::mark_node,
    pods::{park, remove_manifests},
    timeline::{begin_timeline, remember_left},
    watch::{START, Watch, explain},
};
use crate::{
    backup::{Reason, timeline::Timeline},
    base::{events, refuse, retry, wait_for},
    cluster::Api,
    config::image_tag,
    driver::{Plan, Recovery, Step, Work},
    etcd::{data, records::HostRecord, request::Request, snapshot},
    fleet::{Disruption, Rollout, Session, probes::etcd_port, refusals},
    host::{Staging, network::Port, services::KUBELET},
    kubeadm::static_pod::{CONTROLLER_MANAGER, ETCD, SCHEDULER},
    node::{Local, running, target::Target},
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
    OwnData { replay: Step, highest_revision: i64 },
    /// An interrupted run has put the data in place.
    Placed,
}

/// `is_other_config` says that kubeadm's records in the data are of another config.
pub fn lone_member_plan(
    operation: &'static str,
    local: &Local,
    mut install: Install,
    origin: Origin,
    timeline: Option<Timeline>,
    is_other_config: bool,
) -> Plan {
    let (in_use, is_placed) = (!local.is_blank(), matches!(origin, Origin::Placed));
    let mut plan = match origin {
        Origin::Backup { highest_revision } => {
            install.prepare(Plan::new(operation), in_use, Some(unpack_snapshot(highest_revision)))
        }
        Origin::OwnData { replay, highest_revision } => install
            .prepare(Plan::new(operation), in_use, None)
            .then([confirm_alone()])
            .then([park(Disruption::Accepted)])
            .then([replay])
            .then([unpack_snapshot(highest_revision)]),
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
    plan.then(timeline.as_ref().and_then(remember_left))
        .then([install.start()])
        .then([seize_lock()].into_iter().chain(install.meanwhile()).chain([remove_manifests()]))
        .then([forget_lost_hosts(is_other_config)].into_iter().chain(timeline.map(begin_timeline)))
        // The backup must hold the records that fit its files.
        .then(is_other_config.then(|| republish(true)))
        .then(
            [mark_node()]
                .into_iter()
                .chain((!is_other_config).then(|| republish(false)))
                .chain([record_host(), install.confirm_stable(), take_backup(Reason::AfterRestore)])
                .chain(install.await_virtual_ip()),
        )
}

/// Downloading, pulling and unpacking can take long enough for another host to come back.
fn confirm_alone() -> Step {
    Step::new("confirm-alone", "check again that no other host runs etcd", Recovery::Check, async |work| {
        work.session.other_etcd().await.map_or(Ok(()), |at| Err(refusals::member_answers(&at).into()))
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
        if session.held_cluster().await?.members.len() == 1 {
            clear_alarms(session).await?;
        }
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

/// A snapshot carries the alarms of the members that it was taken from, and the history that filled their quota.
async fn clear_alarms(session: &Session) -> Result<()> {
    let (mut cluster, quota) = (session.held_cluster().await?, running::etcd_quota(session.host())?);
    let store = session.etcd()?.store(&cluster);
    if cluster.is_out_of_space() || cluster.largest_database() > quota / 10 * 9 {
        store.compact(cluster.revision()).await?;
        store.call(Request::Defragment).await?;
        cluster = session.held_cluster().await?;
        ensure!(
            cluster.largest_database() < quota,
            "the data needs {} MiB and etcd's quota is {} MiB; raise quota-backend-bytes under etcd.extraArgs, and run \
             the command again",
            cluster.largest_database() >> 20,
            quota >> 20
        );
    }
    for alarm in cluster.alarms() {
        if alarm.is_corruption {
            events::warn("this data was taken while etcd's alarm CORRUPT was raised; check what it holds");
        }
        store.call(Request::Disarm(alarm)).await?;
    }
    Ok(())
}

/// After a restore the other control-plane hosts are no members, and this one may be a new machine under an old name.
fn forget_lost_hosts(is_other_config: bool) -> Step {
    Step::new(
        "forget-lost-hosts",
        "delete the records of hosts that are gone",
        Recovery::Keep,
        async move |Work { session, .. }| {
            let (api, cluster) = (session.api().await?, session.held_cluster().await?);
            if cluster.members.len() > 1 {
                // An earlier try got past this, or no host could have joined.
                return Ok(());
            }
            let store = session.etcd()?.store(&cluster);
            let nodes = retry("the API server to list them", async || api.control_plane_nodes().await).await?;
            for listed in session.settings.control_planes().filter(|it| it.name != session.settings.node.name) {
                let has_record = store.get::<HostRecord>(&listed.etcd_name).await?.is_some();
                if has_record || nodes.iter().any(|node| node.name == listed.name) {
                    store.note_former_member(&listed.etcd_name).await?;
                }
            }
            store.forget_hosts().await?;
            Rollout::reset(session, is_other_config).await?;
            let left = "the Nodes of the lost hosts are still there; delete them with kubectl";
            retry("the API server to drop them", async || unless_blocked(drop_nodes(session, &api).await, left)).await
        },
    )
}

async fn drop_nodes(session: &Session, api: &Api) -> Result<()> {
    let (own, hostname) = (&session.settings.node, session.host().hostname()?);
    for node in api.nodes().await? {
        let is_replaced = node.name == own.name && own.provider_id.is_some() && node.provider_id != own.provider_id;
        if is_replaced {
            // A kubelet registers only when it starts. Paused, it starts again also if the agent dies here.
            let services = session.host().services()?;
            let _pause = services.pause_kubelet().await?;
            api.delete_node(&node.name).await?;
            services.start(KUBELET).await?;
        } else if node.control_plane && node.name != own.name {
            session.keep_marks_of(api, &node.name).await?;
            api.delete_node(&node.name).await?;
        }
    }
    for component in [CONTROLLER_MANAGER, SCHEDULER] {
        if let Some(leader) = api.leader(component).await?.filter(|leader| !leader.is_on(&hostname)) {
            api.depose(component, &leader).await?;
        }
    }
    Ok(())
}
