//! `adopt`: write the config that describes a running kubeadm cluster, and restart nothing.

mod describe;
mod draft;
mod files;
mod fit;
mod leftovers;
mod observe;
mod self_hosted;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};

use self::{
    draft::{Draft, Drafter},
    observe::cannot_adopt,
};
use crate::{
    backup,
    base::events,
    config::{Config, paths, sha256},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Diagnosis, Session},
    host::{File, Host},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::{Agent, Command, Wanted, adopted::Edits, changes::Changes, fixed, running, state::HostState, target},
    pki,
};

const LEFTOVERS: &str = "The config lacks these settings of kubeadm-config";

pub async fn run(agent: &Agent) -> Result<Report> {
    let linked = drive(agent, Command::Other("adopt"), async |_| propose_link(agent)).await?;
    if linked.dry_run {
        return Ok(linked);
    }
    let mut report = drive(agent, Command::Other("adopt"), async |_| propose(agent).await).await?;
    report.changed |= linked.changed;
    report.steps.splice(..0, linked.steps);
    Ok(report)
}

/// The agent reads the PKI at its usual path, so that must lead to kubeadm's `certificatesDir` first.
fn propose_link(agent: &Agent) -> Result<Proposal> {
    let (host, api_server) = (&agent.host, running::pod(&agent.host, API_SERVER)?);
    let real = api_server.as_ref().and_then(|pod| backup::pki_dir(&pod.0)).unwrap_or(paths::PKI.as_ref()).to_owned();
    if host.is_same(paths::PKI, &real)? {
        return Ok(Proposal::idle("adopt", ""));
    }
    target::require_one_pki(host, &real)?;
    let description = format!("link {} to {}, the cluster's certificatesDir", paths::PKI, real.display());
    let link = Step::new("link-pki", description, Recovery::Keep, async move |work| {
        target::link_pki(work.session.host(), &real)
    });
    let change = Proposal::unjournalled(Plan::new("adopt").then([link]), Work::new(Diagnosis::find(agent)?.session)?);
    Ok(change.concluding(async |_, result| {
        Ok(Report { summary: "Dry run: nothing was changed. The rest of the plan needs that link.".into(), ..result? })
    }))
}

/// Turns a control plane of DaemonSets into static pods first, if it is one.
pub async fn run_self_hosted(agent: &Agent) -> Result<Report> {
    let converted = self_hosted::run(agent).await?;
    if converted.steps.is_empty() {
        return run(agent).await;
    }
    if converted.dry_run {
        return Ok(converted);
    }
    let adopted = run(agent).await.context("this host runs static pods now; finish with `agent adopt`")?;
    let is_outlook = |(number, line): &(usize, &str)| *number == 1 || line.starts_with(LEFTOVERS);
    let outlook =
        Vec::from_iter(adopted.summary.lines().enumerate().filter(is_outlook).map(|(_, line)| line)).join("\n");
    Ok(Report {
        summary: converted.summary.replacen('\n', &format!("\n{outlook}\n"), 1),
        diff: adopted.diff,
        ..converted
    })
}

async fn propose(agent: &Agent) -> Result<Proposal> {
    let host = &agent.host;
    for name in CORE.into_iter().filter(|name| *name != ETCD) {
        if StaticPod::on_host(host, name)?.is_none() {
            let path = paths::manifest(name);
            return Err(cannot_adopt(format!(
                "this host has no {path}; run it on a control-plane host, or pass --self-hosted"
            )));
        }
    }
    for name in CORE {
        StaticPod::on_host(host, name)?.map_or(Ok(()), |pod| observe::require_credentials_in_place(host, &pod))?;
    }
    let credentials = pki::read(host)?;
    let records = observe::records(agent, &observe::connect(host, &credentials).await?, &credentials).await?;
    if records.kubeadm.is_null() {
        return Err(cannot_adopt("it has no kubeadm-config; `kubeadm init phase upload-config all` makes one"));
    }
    for member in records.stray_members() {
        events::warn(format!("the etcd member {} is on no control-plane Node", member.label()));
    }
    let drafter = Drafter { agent, records: &records, credentials: &credentials };
    let mut draft = drafter.fitted(drafter.base().await?).await?;
    fixed::check_member(|name| running::pod(host, name), &draft.target)?;
    fixed::check_cluster(&records.kubeadm, &draft.target)?;
    draft.target.require_whole(agent)?;

    let mut changes = Changes::toward(host, &draft.target)?;
    let plan = plan(agent, &draft, &changes)?;
    let writes_config = plan.steps().any(|step| step.name == "write-config");
    if !writes_config {
        draft.target.keep_config(host, &Wanted::given(draft.config.clone()))?;
        changes = Changes::toward(host, &draft.target)?;
    }
    let has_more_hosts = records.control_planes().count() > 1 && writes_config;
    let leftovers = leftovers_of(&records.kubeadm, &draft)?;
    let work = Work::new(Session::new(agent, draft.settings, credentials)?)?;
    Ok(Proposal::unjournalled(plan, work).concluding(async move |_, result| {
        let report = result?.saying("This host is adopted, and nothing was restarted.", "This host is adopted already.");
        let mut summary = vec![report.summary.clone(), outlook(&changes)];
        summary.extend(leftovers);
        if has_more_hosts {
            summary.push(format!(
                "Copy {} to the next control-plane host and run `agent adopt` there. Then copy the last host's file to all hosts.",
                paths::CONFIG
            ));
        }
        Ok(Report { diff: changes.diff(), summary: summary.join("\n"), ..report })
    }))
}

/// A line that names the settings of the cluster's ClusterConfiguration that the config lacks, if there are any.
fn leftovers_of(theirs: &serde_json::Value, draft: &Draft) -> Result<Option<String>> {
    let kubeadm = fixed::cluster_configuration(&draft.target.files).context("no ClusterConfiguration was rendered")?;
    let patches = serde_json::json!(draft.settings.shared_tuning.patches);
    let names = leftovers::Ours { kubeadm: &kubeadm, patches: &patches }.lacks(theirs).join(", ");
    Ok((!names.is_empty()).then(|| format!("{LEFTOVERS}, so `agent upgrade` drops them there: {names}.")))
}

fn outlook(changes: &Changes) -> String {
    match Vec::from_iter(changes.restart.iter().cloned()).join(", ") {
        _ if changes.is_empty() => "`agent upgrade` will change no file.".into(),
        none if none.is_empty() => "`agent upgrade` will change the files above, and restart nothing.".into(),
        some => format!("`agent upgrade` will change the files above, and restart {some}."),
    }
}

fn plan(agent: &Agent, draft: &Draft, changes: &Changes) -> Result<Plan> {
    let (host, old) = (&agent.host, HostState::load(&agent.host)?);
    let mut state = old.clone();
    state.files.extend(described(host, draft, changes)?);
    state.node = remembered_node(agent, draft)?;
    let edits = Edits::of(&draft.settings, &state.files);
    let is_recorded = (&state.files, &state.node) == (&old.files, &old.node) && edits == Edits::load(host)?;
    let has_config = host.read(paths::CONFIG)?.is_some_and(|file| file.content == draft.config.text());
    let is_written = has_config && host.exists(paths::APPLIED_CONFIG)?;
    Ok(Plan::new("adopt")
        .then((!is_written).then(|| write_config(&draft.config)))
        .then((!is_recorded).then(|| record_files(state, edits))))
}

/// The hashes of the files that the config accounts for. `upgrade` asks before it replaces any other.
fn described(host: &Host, draft: &Draft, changes: &Changes) -> Result<BTreeMap<PathBuf, String>> {
    let mut hashes = BTreeMap::new();
    for (path, made) in &draft.target.files {
        let Some(found) = host.read(path)? else { continue };
        let has_same_flags = || {
            let (made, found) = (fit::kubelet_flags(made), fit::kubelet_flags(&found));
            !found.is_empty() && fit::changed_flags("kubelet", &made, &found) == serde_json::json!({})
        };
        if !changes.files.contains_key(path) || (path.as_os_str() == paths::KUBELET_FLAGS && has_same_flags()) {
            hashes.insert(path.clone(), sha256(&found.content));
        }
    }
    Ok(hashes)
}

/// The Node's name, where the host would not find its entry by itself.
fn remembered_node(agent: &Agent, draft: &Draft) -> Result<Option<String>> {
    let (who, name) = (agent.identity()?, &draft.settings.node.name);
    let found = draft.config.settings(&who, draft.settings.kubernetes_version).map(|settings| settings.node);
    Ok(if found.is_ok_and(|node| node.listed && node.name == *name) { who.node } else { Some(name.clone()) })
}

fn write_config(config: &Config) -> Step {
    let file = File::private(config.text());
    Step::new(
        "write-config",
        format!("write {}", paths::CONFIG),
        Recovery::Keep,
        async move |Work { session, .. }| {
            session.host().write(paths::APPLIED_CONFIG, &file)?;
            files::set_aside_and_write(session.host(), [(paths::CONFIG.into(), file.clone())])
        },
    )
}

fn record_files(state: HostState, edits: Edits) -> Step {
    Step::new("record-files", "record the files that the config describes", Recovery::Keep, async move |work| {
        edits.save(work.session.host()).and_then(|()| state.save(work.session.host()))
    })
}
