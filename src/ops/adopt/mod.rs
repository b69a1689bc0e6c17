//! `adopt`: write the config that describes a running kubeadm cluster, and restart nothing.

mod describe;
mod draft;
mod edits;
mod fit;
mod observe;
pub mod self_hosted;

use std::{collections::BTreeMap, fmt, path::PathBuf};

use anyhow::Result;
pub(super) use edits::guard;

use self::{
    draft::{Draft, Drafter},
    edits::Edits,
};
use super::{Agent, Refusal, Report, changes::Changes, fixed, local, state::HostState};
use crate::{
    config::{Config, paths, sha256},
    engine::{self, Performer, Plan, Recovery, events},
    host::{File, Host},
    kubeadm::static_pod::{CORE, ETCD, StaticPod},
    pki,
};

fn refuse(why: impl Into<String>) -> anyhow::Error {
    Refusal::CannotAdopt(why.into()).into()
}

pub async fn run(agent: &Agent) -> Result<Report> {
    agent.claim_host()?;
    let host = &agent.host;
    for name in CORE.into_iter().filter(|name| *name != ETCD) {
        if StaticPod::on_host(host, name)?.is_none() {
            let path = paths::manifest(name);
            return Err(refuse(format!(
                "this host has no {path}; run it on a control-plane host, or pass --self-hosted"
            )));
        }
    }
    let credentials = pki::read(host)?;
    let records = observe::records(agent, &observe::connect(host, &credentials).await?, &credentials).await?;
    if records.kubeadm.is_null() {
        return Err(refuse("it has no kubeadm-config; `kubeadm init phase upload-config all` makes one"));
    }
    for member in records.stray_members() {
        events::warn(format!("the etcd member {} is on no control-plane Node", member.label()));
    }
    let drafter = Drafter { agent, records: &records, credentials: &credentials };
    let mut draft = drafter.fitted(drafter.base().await?).await?;
    local::Local::observe(host, &draft.settings)?.require_settled("adopt")?;
    fixed::check_member(|name| local::pod(host, name), &draft.target)?;
    fixed::check_cluster(&records.kubeadm, &draft.target)?;
    draft.target.require_whole(agent)?;

    let mut changes = Changes::toward(host, &draft.target)?;
    let plan = plan(agent, &draft, &changes)?;
    let writes_config = plan.steps().any(|step| matches!(step, Step::WriteConfig(_)));
    if !writes_config {
        draft.target.keep_config(agent, &draft.config)?;
        changes = Changes::toward(host, &draft.target)?;
    }
    let report = Report::of(&plan, agent.options.dry_run);
    if report.changed {
        engine::run(&plan, host, None).await?;
    }
    let report = report.saying("This host is adopted, and nothing was restarted.", "This host is adopted already.");
    let mut summary = vec![report.summary.clone(), outlook(&changes)];
    if records.control_planes().count() > 1 && writes_config {
        summary.push(format!(
            "Copy {} to the next control-plane host and run `agent adopt` there. Then give all hosts the last one's.",
            paths::CONFIG
        ));
    }
    Ok(Report { diff: changes.diff(), summary: summary.join("\n"), ..report })
}

fn outlook(changes: &Changes) -> String {
    match Vec::from_iter(changes.restart.iter().cloned()).join(", ") {
        _ if changes.is_empty() => "`agent upgrade` will change no file.".into(),
        none if none.is_empty() => "`agent upgrade` will change the files above, and restart nothing.".into(),
        some => format!("`agent upgrade` will change the files above, and restart {some}."),
    }
}

fn plan(agent: &Agent, draft: &Draft, changes: &Changes) -> Result<Plan<Step>> {
    let (host, old) = (&agent.host, HostState::load(&agent.host)?);
    let mut state = old.clone();
    state.files.extend(described(host, draft, changes)?);
    state.node = remembered_node(agent, draft)?;
    let edits = Edits::of(&draft.settings, &state.files);
    let is_recorded = (&state.files, &state.node) == (&old.files, &old.node) && edits == Edits::load(host)?;
    let has_config = host.read(paths::CONFIG)?.is_some_and(|file| file.content == draft.config.text());
    let is_written = has_config && host.exists(paths::APPLIED_CONFIG)?;
    Ok(Plan::new("adopt")
        .then((!is_written).then(|| Step::WriteConfig(Box::new(draft.config.clone()))))
        .then((!is_recorded).then_some(Step::Record(state, edits))))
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

enum Step {
    WriteConfig(Box<Config>),
    Record(HostState, Edits),
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::WriteConfig(_) => write!(f, "write {}", paths::CONFIG),
            Self::Record(..) => f.write_str("record the files that the config describes"),
        }
    }
}

impl engine::Step for Step {
    fn name(&self) -> &'static str {
        match self {
            Self::WriteConfig(_) => "write-config",
            Self::Record(..) => "record-files",
        }
    }

    fn recovery(&self) -> Recovery<Self> {
        Recovery::Keep
    }
}

impl Performer<Step> for Host {
    async fn perform(&self, step: &Step) -> Result<()> {
        match step {
            Step::WriteConfig(config) => {
                let file = File::private(config.text());
                self.write(paths::APPLIED_CONFIG, &file)?;
                set_aside_and_write(self, [(paths::CONFIG.into(), file)])
            }
            Step::Record(state, edits) => edits.save(self).and_then(|()| state.clone().save(self)),
        }
    }
}

/// A new folder for what is replaced.
fn aside(host: &Host) -> Result<String> {
    let dir = format!("{}/aside/{}", paths::STATE, jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.3fZ"));
    host.make_private_dir(&dir).map(|_| dir)
}

fn set_aside_and_write(host: &Host, files: impl IntoIterator<Item = (PathBuf, File)>) -> Result<()> {
    let mut kept: Option<String> = None;
    for (path, file) in files {
        if let Some(old) = host.read(&path)?.filter(|old| old.content != file.content) {
            let dir = kept.take().map_or_else(|| aside(host), Ok)?;
            host.write(format!("{}{}", kept.insert(dir), path.display()), &old)?;
        }
        host.write(&path, &file)?;
    }
    kept.inspect(|dir| events::note(format!("the files that were replaced are kept in {dir}")));
    Ok(())
}
