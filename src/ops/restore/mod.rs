//! `restore`: bring the cluster back from a backup, on this host.

mod keys;
mod moment;
mod source;

use std::path::Path;

use anyhow::{Context, Result};

use crate::{
    backup::{Choice, Contents, Entry, SNAPSHOT_FILE, stream::Goal},
    base::{Refusal, clock, events, refuse_unless},
    config::{Config, Role, paths},
    driver::{Proposal, Report, Work, drive},
    etcd::{
        data::{self, Data},
        members::url_host,
        snapshot,
        tools::Job,
    },
    fleet::{
        Catalog, Lookout, Session,
        probes::{answering, api_answers, etcd_port},
        refusals,
    },
    host::{FileSet, Staging, network::Port},
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
    node::{
        Admission, Agent, Command, Intent, Lifecycle, Local, Restoring, Stage, Wanted, as_stored, config_among, fixed,
        kubelet, require_room, running,
        target::{Target, inherit},
    },
    pki,
    steps::{self, Install, Origin},
};

pub struct Request {
    /// Counts only without a goal.
    pub choice: Choice,
    pub goal: Option<Goal>,
    pub cluster: Option<String>,
    pub replace: bool,
    pub keep_keys: bool,
    /// Somebody is there to answer a question.
    pub can_ask: bool,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    drive(agent, Command::Restore, async |admission| propose(agent, &request, admission).await).await
}

async fn propose(agent: &Agent, request: &Request, admission: Admission) -> Result<Proposal> {
    let (host, own_config) = (&agent.host, Wanted::to_apply(agent, admission)?);
    let catalog = Catalog::open(agent, own_config.as_deref(), request.cluster.as_deref()).await?;
    let (interrupted, stage) = match Lifecycle::read(host)? {
        Lifecycle::Interrupted(Intent::Restore { backup, stage }) => (backup.as_deref().map(Restoring::parse), stage),
        _ => (None, Stage::Preparing),
    };
    let local = |config| Local::observe(host, &agent.current_settings(config)?);
    let is_placed =
        own_config.as_deref().map(local).transpose()?.map_or(stage == Stage::Starting, |it| it.has_placed_data());
    let only_finishes = is_placed && !request.replace;
    if let (Some(config), Some(interrupted), Stage::Starting) = (&own_config, &interrupted, stage)
        && only_finishes
        && catalog.entries.iter().all(|entry| entry.id != interrupted.backup)
    {
        return finish_without_backup(agent, config, &interrupted.to_string()).await;
    }
    let chosen = moment::choose(&catalog, request, interrupted.as_ref(), only_finishes).await?;
    let entry = chosen.backups.first().context("there is no backup")?;
    events::note(format!("backup {} of {} is {} old", entry.short_id(), entry.cluster, clock::age(entry.time)));
    if let Some(config) = &own_config {
        // Before a download that may take minutes; and again after it.
        let may_go_on = chosen.backups.iter().any(|entry| interrupted.as_ref().is_some_and(|it| it.backup == entry.id));
        check_host(&local(config)?, may_go_on, request.replace)?;
    }

    let lookout = own_config.as_deref().and_then(|config| look_out(agent, config).ok());
    let staging = host.stage()?;
    require_room(host, paths::STATE, entry.bytes.unwrap_or(0) * if chosen.goal.is_some() { 2 } else { 1 })?;
    let ((entry, contents), snapshot) = (chosen.fetch(&catalog, &staging).await?, staging.path().join(SNAPSHOT_FILE));
    let moment = Box::pin(chosen.announce(entry, &contents)).await?;
    let exact = moment.filter(|_| chosen.goal != Some(Goal::Latest)).map(|moment| Goal::Revision(moment.revision));
    let kept_before = interrupted.as_ref().is_some_and(|it| it.backup == entry.id && it.keeps_keys);
    let wants_today = kept_before || (request.keep_keys && !only_finishes);
    let today = match Box::pin(keys::of_today(&catalog, entry, &contents, &staging)).await {
        // The newest backup may be the damaged one that this restore avoids.
        Err(error) if !wants_today => {
            events::warn(format!("{} ({error:#})", keys::OTHER_KEYS));
            None
        }
        today => today?,
    };
    let other_keys = (today.is_some() && !wants_today && !only_finishes).then(|| keys::OTHER_KEYS.to_owned());
    let today = today.filter(|_| wants_today);
    let keeps_keys = today.is_some();
    let restoring = Restoring { backup: entry.id.clone(), goal: exact.or(chosen.goal), keeps_keys };
    let goes_on = interrupted.as_ref() == Some(&restoring);
    if let Some(moment) = moment.filter(|_| !(goes_on && only_finishes)) {
        Box::pin(chosen.replay(&contents, staging.path(), moment)).await?;
    }
    let as_written = own_config.clone().map_or_else(|| config_among(&contents.files), Ok)?;
    let config = source::as_made(agent, as_written.clone(), &contents, &snapshot)?;
    let mut session = session(agent, &config, entry, &contents, today).await?;
    let settings = session.settings.clone();
    let etcd_image = contents.manifest.as_ref().and_then(|manifest| manifest.etcd_image.as_deref());
    let (answering, target) =
        tokio::join!(other_member(&session, lookout), target_for(&session, &staging, &contents, etcd_image));
    let local = session.local()?;
    let mut origin = Origin::Placed;
    if !(check_host(&local, goes_on, request.replace)? && keeps_placed_data(&session, request.replace).await?) {
        answering.map_or(Ok(()), |at| Err(refusals::member_answers(&at)))?;
        data::require_movable(host, (&settings.etcd).into())?;
        require_room(host, &settings.etcd.data_dir, std::fs::metadata(&snapshot)?.len())?;
        source::check_keys(&session, &snapshot, &contents, matches!(request.choice, Choice::Id(_)))?;
        origin = Origin::Backup { highest_revision: chosen.highest_revision(&catalog) };
    }
    let mut target = target?;
    // A component may bring etcdutl, and then the step that unpacks checks it.
    if !matches!(origin, Origin::Placed) && target.components.is_empty() {
        Job::Unpack.find(snapshot::cluster_version(&snapshot).ok()).await?;
    }
    fixed::check_data(|name| Ok(StaticPod::among(&contents.files, name).ok()), &target)?;
    if !matches!(origin, Origin::Placed) {
        source::check_quota(&snapshot, &contents, &target)?;
    }
    source::warn_of_other_pods(host, &contents, &target)?;
    target.keep_config(host, &config)?;
    target.permissions = contents.permissions(host)?;
    session.credentials = target.material.clone();

    let install = Install::observe(&session, &target).await?;
    let mut plan = steps::lone_member_plan(
        "restore",
        &local,
        install,
        origin,
        fixed::uploads(&contents.files) != fixed::uploads(&target.files),
    );
    if keeps_keys {
        plan = plan.before_last(keys::record_rotation());
    }
    let question = other_keys.as_ref().filter(|_| request.can_ask).map(|_| "The retired keys would come back.".into());
    let time = moment.map(|moment| moment.time).or(restoring.goal.is_none().then_some(entry.time));
    let change = Proposal::journalled(plan, Work::toward(session, staging, target))
        .about(&restoring.to_string())
        .applying(&as_written)
        .asking(question, other_keys);
    Ok(change.concluding(async move |_, result| {
        let (name, when) = (&settings.cluster_name, time.map(|time| format!(" as it was {} ago", clock::age(time))));
        let done = format!("{name} is back{}. Other hosts can `agent join` now.", when.unwrap_or_default());
        Ok(Report { backup: Some(restoring.backup), moment, ..result?.saying(done, "") })
    }))
}

async fn keeps_placed_data(session: &Session, replace: bool) -> Result<bool> {
    match steps::check_placed_data(session).await {
        Err(damaged) if replace && damaged.is::<Refusal>() => Ok(false),
        checked => checked.map(|()| true),
    }
}

/// The host has the backup's data and files, and retention has removed the backup itself since.
async fn finish_without_backup(agent: &Agent, as_written: &Wanted, subject: &str) -> Result<Proposal> {
    let (host, staging, mut config) = (&agent.host, agent.host.stage()?, as_written.clone());
    if running::pod(host, API_SERVER)?.is_some_and(|pod| pod.flag("encryption-provider-config").is_none()) {
        config = as_stored::without_encryption(agent, config)?;
    }
    let config = &config;
    let mut session = Session::new(agent, agent.current_settings(config)?, pki::read(host)?)?;
    steps::check_placed_data(&session).await?;
    let etcd = running::pod(host, ETCD)?;
    let mut target = steps::lone_member(&session, &staging, etcd.as_ref().and_then(|pod| pod.images().next())).await?;
    fixed::check_member(|name| running::pod(host, name), &target)?;
    target.keep_config(host, config)?;
    session.credentials = target.material.clone();
    let install = Install::observe(&session, &target).await?;
    let mut plan = steps::lone_member_plan("restore", &session.local()?, install, Origin::Placed, true);
    if Restoring::parse(subject).keeps_keys {
        plan = plan.before_last(keys::record_rotation());
    }
    let change = Proposal::journalled(plan, Work::toward(session, staging, target)).about(subject).applying(as_written);
    Ok(change.saying("The interrupted restore is finished.", ""))
}

/// The config's `components` may have moved on to a newer Kubernetes than the backup's. Then those of the backup's own
/// config are used.
async fn target_for(
    session: &Session,
    staging: &Staging,
    contents: &Contents,
    etcd_image: Option<&str>,
) -> Result<Target> {
    let (agent, version) = (&session.agent, session.settings.kubernetes_version);
    let by_config = steps::lone_member(session, staging, etcd_image).await;
    let fits = match &by_config {
        Ok(target) => kubelet::version(&agent.host, target, version).await?.is_none_or(|it| it.minor <= version.minor),
        Err(error) => !error.is::<Refusal>(),
    };
    let earlier = config_among(&contents.files).and_then(|config| agent.settings(&config, version));
    let components = earlier.map(|settings| settings.tuning.components).unwrap_or_default();
    if fits || components.is_empty() {
        return by_config;
    }
    let mut settings = session.settings.clone();
    settings.tuning.components = components;
    let by_backup =
        steps::lone_member(&Session::new(agent, settings, session.credentials.clone())?, staging, etcd_image).await;
    if by_backup.is_ok() {
        events::note(format!(
            "the kubeadm or the kubelet here is not for {version}, so the backup's components are used"
        ));
    }
    by_backup.map_err(|error| by_config.err().unwrap_or(error))
}

/// For the hosts that the config lists, during the download.
fn look_out(agent: &Agent, config: &Config) -> Result<Lookout> {
    Ok(Lookout::begin(Session::new(agent, agent.current_settings(config)?, FileSet::new())?.other_hosts()))
}

/// The first other host that runs etcd. One may have joined since the backup, so whatever answers is asked for more.
async fn other_member(session: &Session, lookout: Option<Lookout>) -> Option<String> {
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

async fn session(
    agent: &Agent,
    config: &Config,
    entry: &Entry,
    contents: &Contents,
    today: Option<FileSet>,
) -> Result<Session> {
    pki::check_authorities(today.as_ref().unwrap_or(&contents.files), clock::now())?;
    let wanted = if entry.legacy { agent.founding_version(config).await.ok() } else { config.kubernetes_version() };
    let settings = agent.settings(config, source::version(wanted, entry)?)?;
    refuse_unless!(settings.node.role == Role::ControlPlane, refusals::not_control_plane("restore"));
    let mut credentials = inherit(agent, &contents.files)?;
    credentials.extend(today.into_iter().flatten());
    let is_own = contents.manifest.as_ref().is_some_and(|manifest| manifest.host == settings.node.name);
    // This host's own have the names and servers that were set by hand. With an external CA nothing can be issued, so
    // another host's are worth a try.
    if is_own || !credentials.contains_key(Path::new(paths::CA_KEY)) {
        for (path, file) in contents.files.iter().filter(|(path, _)| pki::is_leaf(path)) {
            credentials.entry(path.clone()).or_insert_with(|| file.clone());
        }
    }
    let session = Session::new(agent, settings, credentials)?;
    let members = contents.manifest.iter().flat_map(|manifest| &manifest.members);
    session.also_ask(members.flat_map(|member| &member.peer_urls).filter_map(|url| url_host(url)));
    Ok(session)
}

/// Returns whether the host's data is what an interrupted try of this very restore put there.
fn check_host(local: &Local, goes_on: bool, replace: bool) -> Result<bool, Refusal> {
    local.require_data_in_sight()?;
    let placed = goes_on && local.has_placed_data();
    refuse_unless!(
        placed || replace || local.data == Data::None,
        "this host has etcd data; pass --replace to set it aside, or use `agent etcd recover` to keep using it"
    );
    Ok(placed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_replaced_only_when_asked_and_an_interrupted_restore_keeps_its_own() {
        let (member, at) = (|| Local::member(1, 1), |stage| Intent::Restore { backup: None, stage });
        for (local, goes_on, replace, expected) in [
            (Local::blank(), false, false, Some(false)),
            (member(), false, false, None),
            (member(), false, true, Some(false)),
            (member().interrupted(at(Stage::SettingAside)), true, false, None),
            (member().interrupted(at(Stage::Placing)), true, true, Some(true)),
            (member().interrupted(at(Stage::Placing)), false, false, None),
            (Local::blank().interrupted(at(Stage::Placing)), true, false, Some(false)),
            (Local { other_data_dir: Some("/old".into()), ..member() }, false, true, None),
        ] {
            assert_eq!(check_host(&local, goes_on, replace).ok(), expected, "{local:?}");
        }
    }

    #[test]
    fn the_new_data_is_ready_before_anything_stops() {
        let origin = Origin::Backup { highest_revision: 0 };
        let plan = steps::lone_member_plan("restore", &Local::member(1, 1), Install::default(), origin, false);
        assert!(plan.outline().contains("unpack-snapshot confirm-alone stop set-data-aside place-data swap"));
    }
}
