//! `restore`: bring the cluster back from a backup, on this host.

use std::path::Path;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::{
    Agent, Refusal, Report,
    backup::{Catalog, age},
    fixed,
    install::Install,
    join::source::config_among,
    kubelet,
    local::{Local, require_room},
    refusal::require,
    session::{Session, answering, api_answers, etcd_port},
    steps::{Step, Work},
    target::{Target, inherit},
};
use crate::{
    backup::{Choice, Contents, Entry, Fault, Reason, SNAPSHOT_FILE},
    config::{Config, Role, Version, image_tag, paths},
    engine::{Plan, events, journal::Journal},
    etcd::{data::Data, members::url_host, snapshot, tools::Job},
    host::{FileSet, Staging, network::Port},
    kubeadm::static_pod::{ETCD, StaticPod},
    pki,
};

pub struct Request {
    pub choice: Choice,
    pub cluster: Option<String>,
    pub replace: bool,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    let own_config = agent.config_if_any()?;
    agent.claim_host()?;
    let catalog = Catalog::open(agent, own_config.as_ref(), request.cluster.as_deref()).await?;
    // An interrupted restore goes on with its own backup, whatever has become the newest since.
    let interrupted =
        Journal::load(&agent.host)?.filter(|journal| journal.is_unfinished("restore")).and_then(|j| j.subject);
    let choice = match (request.choice, &interrupted) {
        (Choice::Newest, Some(id)) if catalog.entries.iter().any(|entry| entry.id == *id) => Choice::Id(id.clone()),
        (choice, _) => choice,
    };
    let candidates = catalog.choose(&choice)?;
    let entry = candidates.first().context("there is no backup")?;
    events::note(format!("backup {} of {} is {} old", entry.short_id(), entry.cluster, age(entry.time)));
    let goes_on = interrupted.as_ref() == Some(&entry.id);
    if let Some(config) = &own_config {
        // Before a download that may take minutes; and again after it.
        let session = Session::new(agent, agent.current_settings(config)?, FileSet::new())?;
        check_host(&session.local()?, goes_on, request.replace)?;
    }

    let staging = agent.host.stage()?;
    require_room(&agent.host, paths::STATE, entry.bytes.unwrap_or(0))?;
    let contents = fetch(&catalog, &candidates, &staging).await?;
    let config = own_config.map_or_else(|| config_among(&contents.files), Ok)?;
    let mut session = session(agent, &config, entry, &contents).await?;
    let settings = session.settings.clone();
    let etcd_image = contents.manifest.as_ref().and_then(|manifest| manifest.etcd_image.as_deref());
    let (answering, target) =
        tokio::join!(other_member(&session), target_for(&session, &staging, &contents, etcd_image));
    let local = session.local()?;
    let placed = check_host(&local, goes_on, request.replace)?;
    if !placed {
        answering.map_or(Ok(()), |at| Err(Refusal::MemberAnswers(at)))?;
        require_room(
            &agent.host,
            &settings.etcd.data_dir,
            std::fs::metadata(staging.path().join(SNAPSHOT_FILE))?.len(),
        )?;
    }

    let mut target = target?;
    // A component may bring etcdutl, and then the step that unpacks checks it.
    if !placed && target.components.is_empty() {
        Job::Unpack.find(snapshot::cluster_version(staging.path().join(SNAPSHOT_FILE)).ok()).await?;
    }
    fixed::check_data(|name| Ok(StaticPod::among(&contents.files, name).ok()), &target)?;
    target.keep_config(agent, &config)?;
    session.credentials = target.material.clone();
    let highest_revision = catalog.entries.iter().filter_map(|entry| entry.revision).max().unwrap_or(0);
    let install = Install::observe(&session, &target).await?;
    let plan = plan("restore", &local, install, placed, highest_revision, settings.kubernetes_version);
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, Some(entry.id.clone())).await?;
    let done = format!(
        "{} is back as it was {} ago. Other hosts can `agent join` now.",
        settings.cluster_name,
        age(entry.time)
    );
    Ok(Report { backup: Some(entry.id.clone()), ..report.saying(done, "") })
}

/// The config's `components` may have moved on to a newer Kubernetes than the backup's. Then those of the backup's own
/// config are used.
async fn target_for(
    session: &Session<'_>,
    staging: &Staging,
    contents: &Contents,
    etcd_image: Option<&str>,
) -> Result<Target> {
    let (agent, version) = (session.agent, session.settings.kubernetes_version);
    let by_config = lone_member(session, staging, etcd_image).await;
    let fits = match &by_config {
        Ok(target) => kubelet::version(&agent.host, target, version).await?.is_none_or(|it| it.minor <= version.minor),
        Err(error) => !matches!(error.downcast_ref(), Some(Refusal::KubeadmMisfit { .. })),
    };
    let earlier = config_among(&contents.files).and_then(|config| agent.settings(&config, version));
    let components = earlier.map(|settings| settings.tuning.components).unwrap_or_default();
    if fits || components.is_empty() {
        return by_config;
    }
    events::note(format!("the kubeadm or the kubelet here is not for {version}, so the backup's components are used"));
    let mut settings = session.settings.clone();
    settings.tuning.components = components;
    lone_member(&Session::new(agent, settings, session.credentials.clone())?, staging, etcd_image).await
}

/// The files of a host that serves old data alone, with the etcd that the data had: an emergency is no time for a new one.
pub(super) async fn lone_member(session: &Session<'_>, staging: &Staging, etcd_image: Option<&str>) -> Result<Target> {
    let mut settings = session.settings.clone();
    // kubeadm chooses etcd's flags by the tag.
    settings.etcd.image_tag = etcd_image.and_then(image_tag).map(String::from).or(settings.etcd.image_tag);
    let mut target =
        Target::prepare(session.agent, staging, &settings, &session.credentials, pki::Scope::Unfit).await?;
    if let Some(image) = etcd_image {
        target.edit(ETCD, |pod| pod.set_image(image))?;
    }
    target.first_start(&format!("{}={}", settings.node.etcd_name, settings.etcd_peer_url()), "existing", None)?;
    Ok(target)
}

/// The first other host that runs etcd. One may have joined since the backup, so whatever answers is asked for more.
async fn other_member(session: &Session<'_>) -> Option<String> {
    let (known, settings) = (session.other_hosts(), &session.settings);
    let (member, endpoint, own) =
        tokio::join!(answering(&known), api_answers(&settings.endpoint), etcd_port(&settings.node.etcd_host));
    if member.is_some() || !(endpoint || own == Port::Open) {
        return member;
    }
    let _ = tokio::join!(session.discover(), session.survey());
    answering(&Vec::from_iter(session.other_hosts().into_iter().filter(|host| !known.contains(host)))).await
}

async fn session<'a>(agent: &'a Agent, config: &Config, entry: &Entry, contents: &Contents) -> Result<Session<'a>> {
    pki::check_authorities(&contents.files, Timestamp::now())?;
    let wanted = if entry.legacy { agent.founding_version(config).await.ok() } else { config.kubernetes_version() };
    let settings = agent.settings(config, version(wanted, entry)?)?;
    require(settings.node.role == Role::ControlPlane, || Refusal::NotControlPlane("restore"))?;
    let mut credentials = inherit(agent, &contents.files)?;
    if !credentials.contains_key(Path::new(paths::CA_KEY)) {
        // With an external CA nothing can be issued, so the backup's certificates are worth a try.
        for (path, file) in contents.files.iter().filter(|(path, _)| pki::is_leaf(path)) {
            credentials.entry(path.clone()).or_insert_with(|| file.clone());
        }
    }
    let session = Session::new(agent, settings, credentials)?;
    let members = contents.manifest.iter().flat_map(|manifest| &manifest.members);
    session.also_ask(members.flat_map(|member| &member.peer_urls).filter_map(|url| url_host(url)));
    Ok(session)
}

/// The backup's. KubeZero's record only the minor, so the config or kubeadm must supply the rest.
fn version(wanted: Option<Version>, entry: &Entry) -> Result<Version> {
    match entry.kubernetes_version {
        Some(version) if !entry.legacy => {
            if wanted.is_some_and(|wanted| wanted != version) {
                events::warn(format!(
                    "restoring Kubernetes {version}, as the backup has it; `agent upgrade` takes it to the config's"
                ));
            }
            Ok(version)
        }
        recorded => {
            wanted.filter(|wanted| recorded.is_none_or(|recorded| recorded.minor == wanted.minor)).with_context(|| {
                let minor = recorded
                    .map_or("the cluster's version".into(), |version| format!("a v1.{} release", version.minor));
                format!("this backup does not record its full version; set kubernetesVersion to {minor}")
            })
        }
    }
}

/// Going back further than was asked for loses data, so an older backup is named and not just used.
async fn fetch(catalog: &Catalog, candidates: &[Entry], staging: &Staging) -> Result<Contents> {
    let error = match catalog.repository.fetch(&candidates[0], staging.path()).await {
        Err(error) if error.downcast_ref() == Some(&Fault::Damaged) => error,
        other => return other,
    };
    let older = catalog.choose(&Choice::Before(candidates[0].time)).unwrap_or_default();
    for entry in older.iter().filter(|entry| entry.id != candidates[0].id).take(5) {
        let scratch = tempfile::tempdir_in(staging.path())?;
        if catalog.repository.fetch(entry, scratch.path()).await.is_ok() {
            let id = entry.short_id();
            bail!(
                "{error:#}\nNothing was changed. Backup {id} is good and {} old: agent restore --snapshot {id}",
                age(entry.time)
            );
        }
    }
    Err(error)
}

/// Returns whether the host's data is what an interrupted try of this very restore put there.
fn check_host(local: &Local, goes_on: bool, replace: bool) -> Result<bool, Refusal> {
    local.require_volume()?;
    let placed = goes_on && local.has_placed_data();
    require(placed || replace || local.data == Data::None, || Refusal::HasData)?;
    Ok(placed)
}

/// Shared with `etcd recover`, from the moment that there is a snapshot in staging.
pub(super) fn plan(
    operation: &'static str,
    local: &Local,
    mut install: Install,
    placed: bool,
    highest_revision: i64,
    version: Version,
) -> Plan<Step> {
    let unpack = (!placed).then_some(Step::UnpackSnapshot { highest_revision });
    let mut plan = Plan::new(operation);
    if operation == "recover" && !placed {
        plan = plan.then([Step::Park]).then([Step::ReplayData]);
    }
    plan = install.prepare(plan, !local.is_blank(), unpack);
    if !placed && !local.is_blank() {
        plan = plan.then([Step::Park]).then([Step::SetDataAside]);
        install = install.after_parking();
    }
    plan.then((!placed).then_some(Step::PlaceData))
        .then([install.start()])
        .then([Step::SeizeLock].into_iter().chain(install.meanwhile()).chain([Step::RemoveManifests]))
        .then([Step::ForgetLostHosts])
        .then([
            Step::MarkNode,
            Step::Publish,
            Step::RecordHost,
            Step::Progress { reached: version, finished: true },
            Step::Backup(Reason::AfterRestore),
        ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::steps::outline;

    #[test]
    fn data_is_replaced_only_when_asked_and_an_interrupted_restore_keeps_its_own() {
        let member = || Local::member(1, 1);
        for (local, goes_on, replace, expected) in [
            (Local::blank(), false, false, Ok(false)),
            (member(), false, false, Err(Refusal::HasData)),
            (member(), false, true, Ok(false)),
            (member().interrupted("restore", &["stop"]), true, false, Err(Refusal::HasData)),
            (member().interrupted("restore", &["place-data"]), true, true, Ok(true)),
            (member().interrupted("restore", &["place-data"]), false, false, Err(Refusal::HasData)),
            (Local::blank().interrupted("restore", &["place-data"]), true, false, Ok(false)),
        ] {
            assert_eq!(check_host(&local, goes_on, replace), expected, "{local:?}");
        }
    }

    #[test]
    fn the_new_data_is_ready_before_anything_stops() {
        let plan = plan("restore", &Local::member(1, 1), Install::default(), false, 0, Version::new(1, 33, 4));
        assert!(outline(&plan).contains("unpack-snapshot stop set-data-aside place-data swap"));
    }
}
