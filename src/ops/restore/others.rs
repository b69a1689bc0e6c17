//! Whether another host still runs the cluster that is to be restored.

use anyhow::Result;

use crate::{
    config::Config,
    fleet::{
        Lookout, Session,
        probes::{answering, api_answers, etcd_port},
    },
    host::{FileSet, network::Port},
    node::Agent,
};

/// For the hosts that the config lists, during the download.
pub fn look_out(agent: &Agent, config: &Config) -> Result<Lookout> {
    Ok(Lookout::begin(Session::new(agent, agent.current_settings(config)?, FileSet::new())?.other_hosts()))
}

/// The first other host that runs etcd. One may have joined since the backup, so whatever answers is asked for more.
pub async fn other_member(session: &Session, lookout: Option<Lookout>) -> Option<String> {
    let (known, settings) = (session.other_hosts(), &session.settings);
    let (member, endpoint, own) = tokio::join!(
        session.glance_for_other_etcd(lookout),
        api_answers(&settings.endpoint),
        etcd_port(&settings.node.etcd_host)
    );
    if member.is_some() || !(endpoint || own == Port::Open) {
        return member;
    }
    let _ = tokio::join!(session.discover(), session.survey());
    answering(&Vec::from_iter(session.other_hosts().into_iter().filter(|host| !known.contains(host)))).await
}
