//! The steps that take this host's member from learner to voter, or out again.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tokio::time::Instant;

use crate::{
    base::{Hopeless, wait_for},
    config::{ETCD_PEER_PORT, paths},
    driver::{Recovery, Step, Work},
    etcd::{Cluster, Member, data, request::Request},
    fleet::{Disruption, Session},
    host::network,
    kubeadm::static_pod::ETCD,
    steps::{self, MEMBER_CHANGE, START, Watch},
};

/// A large database takes long to copy, but a learner that nobody can reach shows within seconds.
const CATCH_UP: Duration = Duration::from_secs(1800);
const REACHED: Duration = Duration::from_secs(20);

fn own_entry<'c>(session: &Session, cluster: &'c Cluster) -> Option<&'c Member> {
    cluster.members.iter().find(|member| member.peer_urls.contains(&session.settings.etcd_peer_url()))
}

pub fn add_learner() -> Step {
    Step::new(
        "add-learner",
        "add this host as a learner",
        Recovery::Undo(abandon_join().into()),
        async move |Work { session, .. }| {
            wait_for("etcd to accept a learner", MEMBER_CHANGE, async || {
                let cluster = session.quorate_cluster().await?;
                match own_entry(session, &cluster) {
                    Some(_) => Ok(()),
                    None => {
                        session.confirm_lock().await?;
                        let request = Request::AddLearner { peer_url: session.settings.etcd_peer_url() };
                        session.etcd()?.store(&cluster).call(request).await.map(drop)
                    }
                }
            })
            .await
        },
    )
}

/// A learner can catch up through connections that it opened itself. As a voter it must also be reachable, or the
/// cluster loses quorum at the next election.
async fn await_visit(watch: &mut Watch<'_>) -> Result<()> {
    wait_for(ETCD, START, async || watch.running().await).await?;
    wait_for("the other members to reach this host", REACHED, async || {
        watch.running().await?;
        ensure!(
            network::has_visitor(ETCD_PEER_PORT)?,
            "none has connected to its peer port {ETCD_PEER_PORT}; check the firewall"
        );
        Ok(())
    })
    .await
}

pub fn promote() -> Step {
    Step::new(
        "promote",
        "let it catch up, and make it a voter",
        Recovery::NoReturn,
        async move |Work { session, .. }| {
            let runtime = session.runtime().await?;
            let mut watch = Watch::new(&runtime, ETCD);
            let promoting = async {
                await_visit(&mut watch).await?;
                let mut last_good = Instant::now();
                wait_for("this host's member to catch up", CATCH_UP, async || {
                    watch.running().await?;
                    ensure!(last_good.elapsed() < MEMBER_CHANGE, Hopeless("this host cannot reach the cluster".into()));
                    let cluster = session.quorate_cluster().await?;
                    last_good = Instant::now();
                    let own = own_entry(session, &cluster).ok_or_else(|| Hopeless("the learner was removed".into()))?;
                    if own.learner {
                        // etcd would promote one that has the log but does not serve yet, and then be short of a voter.
                        ensure!(own.status.is_some(), "it does not answer yet");
                        session.confirm_lock().await?;
                        session.etcd()?.store(&cluster).call(Request::Promote(own.id)).await?;
                    }
                    Ok(())
                })
                .await
            };
            let result = promoting.await;
            steps::explain(session, Some(ETCD), result).await
        },
    )
}

/// The member goes first and only while it is a learner: a voter's etcd must keep running, or quorum is at stake.
fn abandon_join() -> Step {
    Step::new("abandon-join", "remove the learner again", Recovery::Keep, async move |Work { session, .. }| {
        wait_for("etcd to remove the learner", MEMBER_CHANGE, async || {
            let cluster = session.quorate_cluster().await?;
            match own_entry(session, &cluster) {
                Some(own) if own.learner => {
                    session.etcd()?.store(&cluster).call(Request::RemoveMember(own.id)).await.map(drop)
                }
                Some(_) => {
                    bail!(Hopeless("this host is already a voting member; run `agent join` again to finish".into()))
                }
                None => Ok(()),
            }
        })
        .await?;
        let host = session.host();
        steps::park_pods(session, steps::own_pods(host), Disruption::Accepted).await?;
        host.remove(paths::PARKED)?;
        data::set_aside(host, (&session.settings.etcd).into()).map(drop)
    })
}
