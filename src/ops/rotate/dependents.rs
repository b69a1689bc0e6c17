//! `rotate status`: what still depends on the keys that are to be dropped.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::{issuer, objects};
use crate::{
    base::clock,
    cluster::{Api, trust::Holder},
    config::Role,
    etcd::Cluster,
    fleet::{
        Session,
        rotation::{OPERATION, Progress, id_of},
    },
    health::{Depth, OldCredentials},
    node::Agent,
    pki::{self, Key, Lineage, NodeTrust, Phase},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Host,
    File,
    Kubelet,
    PodToken,
    PluginToken,
    LegacyToken,
    Issuer,
    Object,
    /// It has run since before the new CA was published, and most clients read their CA only once.
    Pod,
    BootstrapToken,
    Kubeconfig,
}

#[derive(Debug, Serialize)]
pub struct Dependent {
    pub kind: Kind,
    pub name: String,
    /// Whether the rotation waits for it.
    pub blocks: bool,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Until every host has dropped one side's keys.
    pub under_way: bool,
    pub keys: Vec<Key>,
    pub phase: Option<Phase>,
    pub started: Option<Timestamp>,
    pub dependents: Vec<Dependent>,
    pub summary: String,
}

impl Kind {
    /// What they are, and what to do about them.
    fn explain(self) -> (&'static str, &'static str) {
        match self {
            Self::Host => (
                "control-plane hosts that have not followed",
                "run `agent rotate` there, or `agent etcd remove NAME` if one is gone",
            ),
            Self::File => ("certificates that the agent does not issue", "replace or delete them"),
            Self::Kubelet => {
                ("kubelets that have not followed", "run `agent rotate` there, or delete the Node of one that is gone")
            }
            Self::PodToken => {
                ("pods on those nodes, which may have old tokens", "they get new ones when their kubelet follows")
            }
            Self::LegacyToken => (
                "Secrets with a long-lived token",
                "`kubectl patch secret NAME -p '{\"data\":{\"token\":null}}'` issues a new one; then replace its copies",
            ),
            Self::Object => {
                ("objects under another encryption key", "`agent rotate finish` and `abort` write them again")
            }
            Self::Pod => (
                "pods that may trust only the old CA",
                "restart them before it expires, and at once if its key has leaked",
            ),
            Self::PluginToken => (
                "network plugins with a token of the unused key",
                "restart the plugin's pod on that node, or wait until it renews the file. Without that token, no pod starts there",
            ),
            Self::Issuer => (
                "outside verifiers of this issuer",
                "publish `kubectl get --raw /openid/v1/jwks` there. If the rotation has paused, then run `agent rotate`, with --now if nobody outside verifies tokens",
            ),
            Self::BootstrapToken => {
                ("bootstrap tokens from before", "`agent rotate finish` deletes them; make new tickets")
            }
            Self::Kubeconfig => ("people's kubeconfigs of the unused CA", "issue new ones with `agent kubeconfig`"),
        }
    }
}

/// By kind, with at most that many names of each.
pub fn listing<'d>(dependents: impl IntoIterator<Item = &'d Dependent>, most: usize) -> String {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    dependents.into_iter().for_each(|it| by_kind.entry((!it.blocks, it.kind)).or_default().push(&it.name));
    let mut text = String::new();
    for ((is_advice, kind), names) in by_kind {
        let ((what, remedy), more) = (kind.explain(), names.len().saturating_sub(most));
        text += &format!("\n{}{what}:", if is_advice { "not blocking: " } else { "" });
        text.extend(names.iter().take(most).map(|name| format!("\n  {name}")));
        text.extend((more > 0).then(|| format!("\n  and {more} more")));
        text += &format!("\n  -> {remedy}");
    }
    text
}

impl Status {
    pub fn text(&self) -> String {
        format!("{}{}", self.summary, listing(&self.dependents, 20))
    }
}

pub async fn status(agent: &Agent) -> Result<Status> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let cluster = session.held_cluster().await?;
    let Some(progress) = Progress::read(&session, &cluster).await? else {
        return Ok(Status { summary: summary(&session, None).await?, ..Status::default() });
    };
    let old_credentials = OldCredentials::check(&session, &cluster, Depth::Quick).await?;
    Ok(Status {
        under_way: !progress.has_ended(),
        dependents: find(&session, &cluster, &progress).await?,
        keys: progress.rotation.keys.into_iter().collect(),
        phase: Some(progress.rotation.phase),
        started: Some(progress.rotation.started),
        summary: summary(&session, Some(&old_credentials)).await?,
    })
}

/// Nodes have no part in *trust*, unless they must know the new CA before it is used.
fn involves_nodes(session: &Session, progress: &Progress) -> Result<bool> {
    let has_paused = progress.rotation.phase == Phase::Trust && progress.is_settled;
    Ok(progress.rotation.reaches_nodes()
        && (!has_paused || Lineage::among(&pki::read(session.host())?)?.awaits_clients()))
}

/// The nodes that do not hold what the cluster has published, and when the last of the others reported.
pub async fn late_nodes(session: &Session, progress: &Progress) -> Result<(Vec<Holder>, Option<Timestamp>)> {
    if !involves_nodes(session, progress)? {
        return Ok((Vec::new(), None));
    }
    let api = session.any_api().await?;
    // Before the end of a phase, what is published is that of the phase before.
    let trust: Option<NodeTrust> = api.trust().await?.filter(|_| progress.is_settled);
    let (done, late): (Vec<_>, Vec<_>) =
        api.holders().await?.into_iter().partition(|it| trust.as_ref().is_some_and(|trust| it.holds(trust)));
    Ok((late, done.into_iter().filter_map(|it| Some(it.held?.1)).max()))
}

pub async fn find(session: &Session, cluster: &Cluster, progress: &Progress) -> Result<Vec<Dependent>> {
    let (rotation, api, mut found) = (&progress.rotation, session.any_api().await?, Vec::new());
    let mut add = |kind, blocks, name| found.push(Dependent { kind, name, blocks });
    let (phase, files) = (rotation.phase, pki::read(session.host())?);
    let (lineage, is_in_use) = (Lineage::among(&files)?, matches!(phase, Phase::Switch | Phase::Revert));
    for member in &cluster.members {
        let is_own = session.own_member(cluster).is_some_and(|own| own.id == member.id);
        match progress.hosts.get(&id_of(member)) {
            None => add(Kind::Host, true, member.label().into()),
            Some(reported) => {
                // Another host's list is from its turn, so it cannot block: the files may have been replaced since.
                let paths = if is_own && is_in_use { lineage.leftovers(&files) } else { reported.clone() };
                paths.iter().for_each(|path| {
                    add(Kind::File, is_own && is_in_use, format!("{} on {}", path.display(), member.label()))
                });
            }
        }
    }
    let (late, _) = late_nodes(session, progress).await?;
    late.iter().for_each(|node| add(Kind::Kubelet, true, node.name.clone()));
    if rotation.reaches_nodes() {
        let watches_ca = rotation.has(Key::Ca) && matches!(phase, Phase::Trust | Phase::Switch | Phase::Finish);
        let part = |pod: Pod| {
            let (spec, statuses) = (pod.spec?, pod.status?.container_statuses?);
            let mut volumes =
                spec.volumes.iter().flatten().filter_map(|it| it.projected.as_ref()?.sources.as_ref()).flatten();
            volumes.find(|source| source.service_account_token.is_some())?;
            let started = statuses.into_iter().filter_map(|it| Some(it.state?.running?.started_at?.0)).min()?;
            let is_late = late.iter().any(|node| Some(&node.name) == spec.node_name.as_ref());
            let kind = match () {
                _ if is_late && is_in_use && rotation.has(Key::ServiceAccount) => Kind::PodToken,
                _ if watches_ca && progress.trusted.is_none_or(|trusted| started < trusted) => Kind::Pod,
                _ => return None,
            };
            Some((kind, format!("{}/{}", pod.metadata.namespace?, pod.metadata.name?)))
        };
        let needs_restart = phase == Phase::Trust && progress.is_settled && lineage.awaits_clients();
        for (kind, name) in api.list_parts("/api/v1/pods", part).await?.into_iter().flatten() {
            add(kind, kind == Kind::PodToken || needs_restart, name);
        }
    }
    if is_in_use {
        for (namespace, name) in api.legacy_tokens(|id| rotation.has_retired_token(id)).await? {
            add(Kind::LegacyToken, true, format!("{name} -n {namespace}"));
        }
        objects::outdated(session).await?.iter().for_each(|key| add(Kind::Object, true, objects::name(key)));
    }
    found.extend(outside(session, &api, progress, &lineage).await?);
    Ok(found)
}

/// The credentials and copies of keys that no host and no kubelet renews.
async fn outside(session: &Session, api: &Api, progress: &Progress, lineage: &Lineage) -> Result<Vec<Dependent>> {
    let (rotation, mut found) = (&progress.rotation, Vec::new());
    let mut add = |kind, blocks, name| found.push(Dependent { kind, name, blocks });
    let is_in_use = matches!(rotation.phase, Phase::Switch | Phase::Revert);
    if rotation.has(Key::ServiceAccount) && rotation.phase != Phase::Trust {
        for node in api.holders().await? {
            node.old_tokens
                .iter()
                .for_each(|file| add(Kind::PluginToken, is_in_use, format!("{file} on {}", node.name)));
        }
    }
    if progress.is_settled {
        issuer::shortfall(session, progress)
            .await?
            .into_iter()
            .for_each(|it| add(Kind::Issuer, rotation.phase == Phase::Trust, it));
    }
    if let Some(bundle) = lineage.signing_bundle().filter(|_| is_in_use) {
        let tokens = api.bootstrap_tokens().await?;
        tokens.into_iter().filter(|it| progress.retires(it)).for_each(|it| add(Kind::BootstrapToken, false, it.id));
        for issued in session.issued_kubeconfigs().await?.into_iter().map(|it| it.certificate) {
            if !issued.works_under(bundle.as_bytes(), clock::now()) {
                add(Kind::Kubeconfig, false, format!("{}, issued {:.0}", issued.user, issued.issued));
            }
        }
    }
    Ok(found)
}

pub fn first_few(names: impl IntoIterator<Item = impl ToString>) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| name.to_string()));
    let more = (names.len() > 5).then(|| format!(" and {} more", names.len() - 5));
    names[..names.len().min(5)].join(", ") + &more.unwrap_or_default()
}

/// What is left for the operator when a rotation has ended.
pub async fn aftermath(session: &Session) -> Result<String> {
    let Some(progress) = Progress::read(session, &session.held_cluster().await?).await? else {
        return Ok(String::new());
    };
    let left = outside(session, &session.any_api().await?, &progress, &Lineage::default()).await?;
    Ok(listing(&left, 10))
}

/// Who is expected to follow by itself, and whether a host is at work. A node that is down is not waited for.
pub async fn awaited(session: &Session) -> Result<Option<(String, bool)>> {
    if session.settings.node.role == Role::Worker {
        return Ok(None);
    }
    let cluster = session.quorate_cluster().await?;
    let Some(progress) = Progress::read(session, &cluster).await? else { return Ok(None) };
    let (late, purpose) = (progress.late_members(&cluster), progress.rotation.phase.purpose());
    if !late.is_empty() || !progress.is_settled {
        let is_at_work = session.etcd()?.store(&cluster).lock_holder().await?.is_some();
        let who = if late.is_empty() { "the cluster".into() } else { first_few(late.iter().map(|it| it.label())) };
        return Ok(Some((format!("{who} must still {purpose}"), is_at_work)));
    }
    let (mut late, _) = late_nodes(session, &progress).await?;
    late.retain(|node| node.is_ready);
    Ok((!late.is_empty())
        .then(|| (format!("the kubelet on {} must follow", first_few(late.iter().map(|it| &it.name))), false)))
}

/// How far it is, and what to do next. Only the result of a check lets it say that keys no longer work.
pub async fn summary(session: &Session, checked: Option<&OldCredentials>) -> Result<String> {
    let cluster = session.held_cluster().await?;
    let Some(progress) = Progress::read(session, &cluster).await? else {
        return Ok("No key has been rotated; `agent rotate all` begins that.".into());
    };
    let (rotation, hosts) = (&progress.rotation, progress.late_members(&cluster));
    let which = format!("The rotation of {}, begun {} ago,", rotation.names(), clock::age(rotation.started));
    if !hosts.is_empty() {
        let [late, next] =
            [hosts, progress.awaited_members(&cluster)].map(|all| first_few(all.iter().map(|it| it.label())));
        let purpose = rotation.phase.purpose();
        return Ok(format!(
            "{which} is not done: {late} must still {purpose}. Run `agent rotate` on {next}, and then here."
        ));
    }
    if !progress.is_settled {
        return Ok(format!("{which} is not done: run `agent rotate`."));
    }
    if let Some(found) = checked.filter(|found| progress.has_ended() && !found.are_dead()) {
        return Ok(format!("{which} has ended, but the dropped keys may still give access:{}", found.listing()));
    }
    let (nodes, _) = late_nodes(session, &progress).await?;
    let nodes = match first_few(nodes.iter().map(|it| &it.name)) {
        names if names.is_empty() => names,
        names => format!(" The kubelet on {names} has not followed yet; `agent rotate` there does that."),
    };
    let state = match rotation.phase {
        Phase::Trust if !Lineage::among(&session.credentials)?.awaits_clients() => {
            "waits for the tokens' issuer to have the new key; see `agent rotate status`. Then run `agent rotate`."
        }
        Phase::Trust => {
            "waits for every pod to restart and trust the new CA; see `agent rotate status`. Then run `agent rotate`."
        }
        Phase::Switch if !rotation.has(Key::Ca) => {
            "has switched to the new keys, and the old ones still work. Run `agent rotate finish` to drop them."
        }
        Phase::Switch => {
            "has switched to the new keys, and the old ones still work. Give people new kubeconfigs, then run `agent rotate finish`."
        }
        Phase::Revert => "has gone back to the old keys; `agent rotate abort` drops the new ones.",
        Phase::Finish if rotation.keeps_encryption_keys => "is finished, but an old encryption key stays for reading.",
        Phase::Finish if checked.is_some() => "is finished: the old keys no longer work.",
        Phase::Finish => "is finished.",
        Phase::Withdraw => "was aborted: the cluster has its earlier keys.",
    };
    Ok(format!("{which} {state}{nodes}"))
}
