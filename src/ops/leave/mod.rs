//! Taking a host out: `stop`, `leave`, `reset`, and `etcd remove` for one that cannot do it itself.

mod erase;
mod password;
mod plan;
mod rehearsal;

use anyhow::Result;

use self::plan::Facts;
use crate::{
    base::Usage,
    config::{Config, Role},
    driver::{Proposal, Report, Work, drive},
    etcd::{Cluster, Member, data, records::HostRecord},
    fleet::{Quorum, Session},
    node::{Agent, Applied, Command, Lifecycle, repairs::Repairs},
    pki,
};

pub use plan::Accepting;

async fn observe(session: &Session, operation: &str, accepting: Accepting) -> Result<Facts> {
    let mut quorum = None;
    // The quorum of a fenced cluster needs no guard, and its other hosts are about to stop too.
    if session.settings.node.role == Role::ControlPlane && session.has_credentials() && !session.is_fenced()? {
        session.discover().await;
        quorum = Some(session.lock_if_held(operation).await?);
    }
    if operation != "stop" {
        data::require_movable(session.host(), (&session.settings.etcd).into())?;
    }
    let local = session.local()?;
    let own = quorum.as_ref().and_then(Quorum::cluster).and_then(|cluster| match local.owner() {
        Some(owner) => cluster.member(owner.member),
        // Without data, a member of that name that answers is another host.
        None => session.own_member(cluster).filter(|member| member.status.is_none()),
    });
    let is_own_member_down = session.is_own_member_down().await;
    if let Some(Quorum::Held(cluster)) = quorum.as_ref().filter(|_| !is_own_member_down && !accepting.lost_quorum) {
        session.require_no_maintenance_elsewhere(cluster).await?;
    }
    Ok(Facts { own: own.cloned(), local, quorum, is_own_member_down, node: session.settings.node.name.clone() })
}

/// The parked manifests say all that `up` needs, so it keeps the journal of whatever is unfinished.
pub async fn stop(agent: &Agent, accepting: Accepting) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::on_control_plane(agent, "stop")?;
        let plan = plan::stop(&observe(&session, "stop", accepting).await?, accepting)?;
        if !agent.options.dry_run {
            Repairs::abandon_replacement(&agent.host)?;
        }
        let change = Proposal::unjournalled(plan, Work::new(session)?);
        Ok(change.saying("The control plane is stopped until `agent up`.", "The control plane is stopped already."))
    })
    .await
}

pub async fn leave(agent: &Agent, accepting: Accepting) -> Result<Report> {
    drive(agent, Command::Leave, async |_| {
        let session = Session::on_control_plane(agent, "leave")?;
        let plan = plan::leave("leave", &observe(&session, "leave", accepting).await?, accepting)?;
        let done = format!("{} has left the cluster; its data is set aside.", session.settings.node.name);
        Ok(Proposal::journalled(plan, Work::new(session)?).saying(done, "This host is not a member."))
    })
    .await
}

pub async fn reset(agent: &Agent, accepting: Accepting, keeps_password: bool) -> Result<Report> {
    drive(agent, Command::Reset, async |_| {
        if Lifecycle::read(&agent.host)? == Lifecycle::Rehearsal {
            return rehearsal::propose_removal(agent);
        }
        let settings = match Applied::if_any(agent)? {
            Some(applied) => applied.settings(agent)?,
            // A worker that joined by ticket has no config, and needs none for this.
            None => agent.current_settings(&Config::minimal("kubernetes", "localhost")?)?,
        };
        let session = Session::new(agent, settings, pki::read(&agent.host)?)?;
        let mut plan = plan::reset(&observe(&session, "reset", accepting).await?, accepting)?;
        let mut question = String::from("This deletes the host's etcd data and keys, with all that was set aside.");
        let secrets = if keeps_password { Vec::new() } else { password::own_files(&session)? };
        if !secrets.is_empty() {
            question += &format!(" It also deletes {}: no backup opens without a copy.", password::names(&secrets));
            plan = plan.before_last(password::erase(secrets));
        }
        let change = Proposal::journalled(plan, Work::new(session)?).asking(Some(question), None);
        Ok(change.saying("This host is blank.", ""))
    })
    .await
}

pub async fn remove(agent: &Agent, name: &str) -> Result<Report> {
    drive(agent, Command::Unjournalled, async |_| {
        let session = Session::on_control_plane(agent, "etcd remove")?;
        let cluster = session.held_cluster().await?;
        session.commit_to(&cluster);
        session.lock(&cluster, "etcd remove").await?;
        let cluster = session.held_cluster().await?;
        let is_meant = |member: &&Member| member.label() == name || format!("{:x}", member.id) == name;
        let labels = Vec::from_iter(cluster.members.iter().map(Member::label)).join(", ");
        let member = cluster
            .members
            .iter()
            .find(is_meant)
            .ok_or_else(|| Usage(format!("there is no member `{name}`; there are {labels}")))?;
        if member.is_serving() && session.permits(&cluster).await?.iter().all(|it| it.member != member.name) {
            session.require_no_maintenance_elsewhere(&cluster).await?;
        }
        let record: Option<HostRecord> = session.etcd()?.store(&cluster).get(&member.name).await?;
        let plan = plan::remove(&cluster, member, record.map(|record| record.node))?;
        Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(format!("{name} is no longer a member."), ""))
    })
    .await
}

pub async fn members(agent: &Agent) -> Result<Cluster> {
    let session = Session::on_control_plane(agent, "etcd members")?;
    session.discover().await;
    session.cluster().await
}
