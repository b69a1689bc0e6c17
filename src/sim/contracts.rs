//! Each script runs against a fake and against its real program, and the two must give the same answers.

use std::{path::Path, time::Duration};

use anyhow::Result;
use etcd_client::{AlarmAction, AlarmOptions, AlarmType};
use serde_json::{Value, json};

use super::{
    disk,
    edge::Edge,
    history::{block_on, cluster_of},
    world::{Log, Run, World, with},
};
use crate::{
    addons::tests::server::Server,
    backup::{self, Fault, Repository, SNAPSHOT_FILE},
    cluster::{Api, Credentials, nodes::NODES},
    config::{self, Endpoint, Password, Role, Settings, paths},
    etcd::{
        Etcd,
        members::Alarm,
        request::{Condition, Reply, Request, Stored},
        snapshot,
        throwaway::Throwaway,
    },
    host::{File, FileSet, Host},
    kubeadm::{
        Input, Kubeadm, render,
        static_pod::{CORE, StaticPod},
    },
};

fn faked<T>(start: World, script: impl AsyncFnOnce(Host) -> Result<T>) -> T {
    block_on(async {
        start.fork().enter();
        with(|world| world.runs.push(Run::default()));
        Edge(0).scope(script(with(|world| world.machines[0].host.clone()))).await.unwrap()
    })
}

fn real<T>(script: impl AsyncFnOnce(&Path) -> Result<T>) -> T {
    let (runtime, dir) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    runtime.block_on(script(dir.path())).unwrap()
}

async fn etcd_script(etcd: &Etcd, url: &str) -> Result<Vec<String>> {
    let call = async |request: Request| match etcd.call(url, &request).await {
        Ok(Reply::Value(stored)) => format!("{:?}", stored.map(|it| (it.value, it.lease != 0))),
        Ok(reply) => format!("{reply:?}"),
        // A member's ID is a hash of its URL and the second, so a repeated URL has either message.
        Err(error) => error.to_string().replace("member ID already exist", "Peer URLs already exists"),
    };
    let grant = async |seconds| match etcd.call(url, &Request::GrantLease { seconds }).await {
        Ok(Reply::Lease(lease)) => lease,
        other => panic!("{other:?}"),
    };
    let members = async || etcd.survey([url.to_owned()]).await.clusters.remove(0).members;
    let put = |key: &str, lease, only_if| Request::Put {
        key: key.into(),
        stored: Stored { value: key.into(), lease },
        only_if,
    };
    let (get, (lease, short)) = (|key: &str| Request::Get(key.into()), (grant(60).await, grant(2).await));
    let fence = || Some(Condition::Leased { key: "/lock".into(), lease });
    let add = |host: &str| Request::AddLearner { peer_url: format!("https://{host}:2380") };
    let mut answers = Vec::new();
    for request in [
        get("/lock"),
        put("/a/1", 0, fence()),
        put("/lock", lease, Some(Condition::Absent)),
        put("/lock", short, Some(Condition::Absent)),
        put("/a/1", 0, fence()),
        put("/short", short, None),
        get("/lock"),
        Request::RenewLease(lease),
        Request::RevokeLease(lease),
        Request::RevokeLease(lease),
        Request::RenewLease(lease),
        get("/lock"),
        put("/a/2", 0, fence()),
        put("/a/2", lease, None),
        get("/a/1"),
        Request::DeletePrefix("/a/".into()),
        get("/a/1"),
        Request::RemoveMember(1 << 40),
        add("127.0.0.2"),
        add("127.0.0.2"),
        add("127.0.0.3"),
    ] {
        answers.push(call(request).await);
    }
    tokio::time::sleep(Duration::from_secs(4)).await;
    let all = members().await;
    let [learner, own] = &all[..] else { panic!("{all:?}") };
    answers.push(format!("{:?}", [learner, own].map(|it| (it.learner, it.name.is_empty(), it.is_serving()))));
    for request in [
        get("/short"),
        Request::Promote(learner.id),
        Request::MoveLeader(learner.id),
        Request::RemoveMember(own.id),
        Request::RemoveMember(learner.id),
    ] {
        answers.push(call(request).await);
    }
    answers.push(members().await.len().to_string());
    Ok(answers)
}

#[test]
fn etcd_answers_as_its_fake_does() {
    let by_etcd = real(async |dir| {
        let mut server = Throwaway::prepare("etcd".into(), dir)?;
        server.start(&[]).await?;
        etcd_script(&server.credentials(), &server.client_url()).await
    });
    let by_fake = faked(cluster_of(1, 1), async |host| {
        let identity = crate::pki::etcd_identity(&crate::pki::read(&host)?, crate::base::clock::now())?;
        etcd_script(&Etcd::new(&identity), "https://10.0.0.1:2379").await
    });
    assert_eq!(by_fake, by_etcd);
}

/// `probe` reaches etcd's own `/readyz`, and `raise` raises an alarm.
async fn alarm_script(etcd: &Etcd, url: &str, probe: &Api, raise: impl AsyncFn(Alarm)) -> Result<Vec<String>> {
    let look = async || etcd.survey([url.to_owned()]).await.clusters.remove(0);
    let put =
        |key: &str, lease| Request::Put { key: key.into(), stored: Stored { value: key.into(), lease }, only_if: None };
    let grant = async |seconds| match etcd.call(url, &Request::GrantLease { seconds }).await? {
        Reply::Lease(lease) => Ok(lease),
        other => anyhow::bail!("{other:?}"),
    };
    let (mut answers, scratch) = (Vec::new(), tempfile::tempdir()?);
    for is_corruption in [false, true] {
        let (lease, short) = (grant(60).await?, grant(2).await?);
        for request in [put("/kept", 0), put("/deleted", 0), put("/short", short)] {
            etcd.call(url, &request).await?;
        }
        let alarm = Alarm { member: look().await.members[0].id, is_corruption };
        raise(alarm).await;
        tokio::time::sleep(Duration::from_secs(4)).await;
        let (cluster, snapshot) = (look().await, scratch.path().join(format!("{is_corruption}.db")));
        etcd.save_snapshot(url, &snapshot).await?;
        assert_eq!([cluster.alarms(), disk::read_snapshot(&snapshot)?.alarms], [[alarm].into(), [alarm].into()]);
        answers.push(format!("quorum {}, ready {}", cluster.has_quorum(), probe.ready().await.is_ok()));
        for request in [
            Request::Get("/kept".into()),
            Request::Get("/short".into()),
            put("/new", 0),
            Request::GrantLease { seconds: 5 },
            Request::RenewLease(lease),
            Request::RevokeLease(lease),
            Request::DeletePrefix("/deleted".into()),
            Request::Compact(cluster.revision()),
            Request::Defragment,
            Request::AddRole("a turn".into()),
            Request::AddRole("a turn".into()),
            Request::ListRoles,
            Request::DeleteRole("a turn".into()),
            Request::DeleteRole("a turn".into()),
            Request::ListRoles,
            Request::Disarm(Alarm { member: 7, ..alarm }),
            put("/new", 0),
            Request::Disarm(alarm),
            put("/new", 0),
        ] {
            answers.push(format!("{:?}", etcd.call(url, &request).await.map_err(|error| error.to_string())));
        }
    }
    Ok(answers)
}

#[test]
fn etcd_answers_under_an_alarm_as_its_fake_does() {
    let by_etcd = real(async |dir| {
        let mut server = Throwaway::prepare("etcd".into(), dir)?;
        let (client, url) = (server.start(&[]).await?, server.client_url());
        let raise = async |alarm: Alarm| {
            let (mut options, mut client) = (AlarmOptions::new(), client.clone());
            options.with_member(alarm.member);
            let kind = if alarm.is_corruption { AlarmType::Corrupt } else { AlarmType::Nospace };
            client.alarm(AlarmAction::Activate, kind, Some(options)).await.unwrap();
        };
        let endpoint: Endpoint = url.trim_start_matches("https://").parse().unwrap();
        let probe = Api::new(&endpoint, &Credentials::Certificate(&server.identity)).await?;
        alarm_script(&server.credentials(), &url, &probe, raise).await
    });
    let by_fake = faked(cluster_of(1, 1), async |host| {
        let identity = crate::pki::etcd_identity(&crate::pki::read(&host)?, crate::base::clock::now())?;
        let raise = async |alarm| with(|world| world.clusters.values_mut().for_each(|raft| raft.raise(alarm)));
        let probe = Api::new(&Endpoint::new("10.0.0.1", 2381), &Credentials::Unverified).await?;
        alarm_script(&Etcd::new(&identity), "https://10.0.0.1:2379", &probe, raise).await
    });
    assert_eq!(by_fake, by_etcd);
}

async fn restic_script(host: &Host, location: &str) -> Result<Vec<String>> {
    host.write("/password", &File::private("contract"))?;
    let config = config::Backup {
        repository: location.into(),
        password: Some(Password::File("/password".into())),
        environment_file: None,
        ..Default::default()
    };
    let repository = Repository::open(host, Some(&config)).await?.unwrap();
    let mut answers = vec![format!("{:?}", repository.list().await.unwrap_err().downcast_ref::<Fault>())];
    answers.push(format!("{:?}", [repository.init().await?, repository.init().await?]));

    let (staged, fetched) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let digest = disk::write_snapshot(&staged.path().join(SNAPSHOT_FILE), &Log { revision: 7, ..Log::default() })?;
    let mut manifest = backup::Manifest { snapshot: digest, revision: 7, ..backup::format::tests::manifest() };
    backup::stage(&staged, &mut manifest, &FileSet::from([(paths::CA_KEY.into(), File::private("key"))]))?;
    let id = repository.upload(&staged, &manifest).await?;
    let [entry] = &repository.list().await?.entries[..] else { panic!("one backup is listed") };
    assert_eq!(entry.id, id);
    answers.push(format!("{:?}", (&entry.cluster, entry.time, entry.revision, entry.reason, entry.uid())));
    let without_snapshot = repository.fetch_files(entry, &fetched).await?.files;
    assert_eq!(repository.fetch(entry, &fetched).await?.files, without_snapshot);
    answers.push(format!("{without_snapshot:?} {:?}", snapshot::revision(fetched.path().join(SNAPSHOT_FILE))?));
    repository.forget(&[id]).await?;
    answers.push(repository.list().await?.entries.len().to_string());
    Ok(answers)
}

#[test]
fn restic_answers_as_its_fake_does() {
    let by_restic = real(async |dir| restic_script(&Host::open(dir)?, "/repository").await);
    let by_fake = faked(block_on(async { World::new(1) }), async |host| restic_script(&host, "/repository").await);
    assert_eq!(by_fake, by_restic);
}

async fn kubeadm_script(host: &Host, program: &Path) -> Result<Vec<StaticPod>> {
    let config = "{clusterName: c, endpoint: api.test, kubernetesVersion: v1.33.4, nodes: {cp1: {address: 10.0.0.1}},
        etcd: {imageTag: 3.5.16-0, dataDir: /data, extraArgs: {max-wals: '9'}}, apiServer: {extraArgs: {v: '2'}}}";
    let rendered = render::files(&Settings::for_tests(config, "cp1"))?;
    let input = Input::stage(host, "/input".into(), &rendered)?;
    let files = Kubeadm::open(host, program).await?.generate(&input, Role::ControlPlane).await?;
    assert!(files.contains_key(Path::new(paths::KUBELET_CONFIG)));
    CORE.into_iter().map(|name| StaticPod::among(&files, name)).collect()
}

#[test]
fn kubeadm_writes_every_flag_image_and_probe_port_that_its_fake_does() {
    let by_kubeadm = real(async |dir| kubeadm_script(&Host::open(dir)?, "kubeadm".as_ref()).await);
    let by_fake =
        faked(block_on(async { World::new(1) }), async |host| kubeadm_script(&host, "kubeadm".as_ref()).await);
    for (fake, real) in by_fake.iter().zip(&by_kubeadm) {
        let command = |pod: &StaticPod| pod.0["spec"]["containers"][0]["command"].as_array().unwrap().clone();
        let port = |pod: &StaticPod| pod.probe().and_then(|(origin, _)| Some(origin.rsplit_once(':')?.1.to_owned()));
        for flag in command(fake) {
            assert!(command(real).contains(&flag), "{flag} is not in {:?}", command(real));
        }
        assert_eq!((fake.images().next(), port(fake)), (real.images().next(), port(real)));
    }
}

async fn api_script(api: &Api) -> Result<Vec<Value>> {
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"kept": "1"}});
    let (path, node) = (api.path_of(&map).await?, format!("{NODES}/cp1"));
    let mut answers = vec![json!([path, api.version().await?, api.ready().await.is_ok()])];
    answers.push(json!([api.get::<Value>(&path).await?, api.merge(&path, &json!({})).await.is_ok()]));
    answers.push(api.apply(&map).await?["data"].clone());
    answers.push(api.merge(&path, &json!({"data": {"kept": null, "new": "2"}})).await?["data"].clone());
    for gone in [&path, &path, &node] {
        api.delete(gone).await?;
    }
    answers.push(json!([api.get::<Value>(&path).await?, api.nodes().await?.len()]));
    api.create(NODES, &json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "cp1"}})).await?;
    answers.push(json!([api.nodes().await?.len(), api.control_plane_nodes().await?.len()]));
    api.mark_node(&Settings::for_tests("{clusterName: c, endpoint: api.test}", "cp1"), &Default::default()).await?;
    answers.push(json!([api.control_plane_nodes().await?.len(), api.clock_skew().await?.as_mins()]));
    Ok(answers)
}

#[test]
fn the_api_server_answers_as_its_fake_does() {
    let by_server = real(async |_| api_script(&Server::start().await.api).await);
    let by_fake = faked(cluster_of(1, 1), async |_| {
        api_script(&Api::new(&Endpoint::new("10.0.0.1", 6443), &Credentials::Unverified).await?).await
    });
    assert_eq!(by_fake, by_server);
}
