//! Turns stored values into objects exactly, by a throwaway API server on a throwaway etcd.
//!
//! The values go into that etcd as they are, so what is encrypted stays so. They are deleted again before the API server
//! starts, and are read at the earlier revision: it must neither act on them, as on a webhook, nor repair them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, TcpListener},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result};
use etcd_client::{Client, DeleteOptions};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::mpsc;

use super::{Archive, Id, Release, State, encoding::provider};
use crate::{
    base::{task, wait_for},
    cluster::{self, Api, escape, throwaway::ThrowawayApi},
    etcd::{snapshot::keys::KeyValue, throwaway::Throwaway},
    host::{File, Host},
    kubeadm::static_pod::{API_SERVER, StaticPod},
};

const START_LIMIT: Duration = Duration::from_secs(120);
const CRD_VERSION: &str = "apiextensions.k8s.io/v1";
/// Above any value that a cluster's own etcd has accepted.
const MAX_REQUEST: &str = "--max-request-bytes=134217728";

pub struct Decoder {
    api: Api,
    loaded: Loaded,
    /// By a kind's folder.
    versions: BTreeMap<String, Served>,
    _servers: Rc<Servers>,
}

/// They end with the last decoder that uses them.
struct Servers {
    api: ThrowawayApi,
    _etcd: Throwaway,
    _dir: TempDir,
}

/// Objects to decode, and the state that has them.
pub type Batch<'a> = (&'a State, BTreeSet<Id>);

#[derive(Default)]
struct Loaded {
    /// The one at which the throwaway etcd has them all.
    revision: i64,
    objects: BTreeMap<Id, Stored>,
    providers: BTreeSet<String>,
}

struct Stored {
    /// In the cluster.
    revision: i64,
    /// Of a custom resource.
    api_version: Option<String>,
}

struct Served {
    kind: String,
    /// What kubectl would ask for.
    preferred: String,
    /// Its CRD converts by a webhook, which is not here to ask.
    needs_webhook: bool,
}

impl Archive {
    /// For these objects of that state.
    pub async fn decoder(&self, state: &State, ids: BTreeSet<Id>, release: Release) -> Result<Decoder> {
        self.start_decoders(&[(state, ids)], release).await?.pop().context("no decoder has started")
    }

    /// One for each batch that has an object. They share their servers where that gives the same result.
    pub async fn decoders(&self, batches: [Batch<'_>; 2], release: Release) -> Result<[Option<Decoder>; 2]> {
        if batches.iter().all(|(_, ids)| !ids.is_empty()) && can_share(&batches)? {
            let mut decoders = self.start_decoders(&batches, release).await?.into_iter();
            return Ok([decoders.next(), decoders.next()]);
        }
        let mut decoders = [None, None];
        for (decoder, (state, ids)) in decoders.iter_mut().zip(batches).filter(|(_, (_, ids))| !ids.is_empty()) {
            *decoder = Some(self.decoder(state, ids, release).await?);
        }
        Ok(decoders)
    }

    /// The first batch's state chooses the programs and the keys.
    async fn start_decoders(&self, batches: &[Batch<'_>], release: Release) -> Result<Vec<Decoder>> {
        let (state, dir) = (batches[0].0, tempfile::tempdir_in(self.staging.path())?);
        let mut etcd = Throwaway::prepare(self.etcd_program(state, dir.path()).await?, dir.path())?;
        let loading = async {
            let (mut client, mut loaded) = (etcd.start(&[MAX_REQUEST]).await?, Vec::new());
            for (state, ids) in batches {
                loaded.push(load(&mut client, state, ids.iter().cloned().chain(definitions(ids)).collect()).await?);
            }
            anyhow::Ok((loaded, client))
        };
        let ((loaded, mut client), (program, is_own_minor)) =
            tokio::try_join!(Box::pin(loading), Box::pin(self.api_server_program(state, release, dir.path())))?;

        let providers = Vec::from_iter(loaded.iter().flat_map(|it| it.providers.clone()));
        let config = state.encoding.config_for(self.session.host(), &providers)?;
        Host::open(dir.path())?.write("/encryption.json", &File::private(config))?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let api = ThrowawayApi::start(&program, port, &flags(state, is_own_minor), &etcd, dir.path()).await?;
        let (servers, mut decoders) = (Rc::new(Servers { api, _etcd: etcd, _dir: dir }), Vec::new());
        for (loaded, (_, ids)) in loaded.into_iter().zip(batches) {
            let defined = Vec::from_iter(definitions(ids).into_iter().filter(|id| loaded.objects.contains_key(id)));
            let api = servers.api.api.clone();
            let mut decoder = Decoder { api, loaded, versions: BTreeMap::new(), _servers: servers.clone() };
            decoder.discover().await?;
            for id in &defined {
                decoder.define(id, &mut client, &state.encoding.key(id)).await?;
            }
            decoders.push(decoder);
        }
        Ok(decoders)
    }
}

fn definitions(ids: &BTreeSet<Id>) -> BTreeSet<Id> {
    ids.iter().filter_map(Id::definition).collect()
}

/// Whether the same release, the same keys and the same CRDs serve both.
fn can_share([(one, own), (other, others)]: &[Batch; 2]) -> Result<bool> {
    let common = &definitions(own) & &definitions(others);
    let revisions = |state: &State| state.select(common.clone(), |_, stored| stored.mod_revision);
    let is_same_release = one.place.base.kubernetes_version == other.place.base.kubernetes_version;
    Ok(is_same_release && one.encoding == other.encoding && revisions(one)? == revisions(other)?)
}

fn flags(state: &State, is_own_minor: bool) -> Vec<String> {
    let mut flags =
        vec![format!("--etcd-prefix={}", state.encoding.prefix), "--encryption-provider-config=encryption.json".into()];
    if let Some(pod) = StaticPod::among(&state.contents.files, API_SERVER).ok().filter(|_| is_own_minor) {
        let copy = |name| Some(format!("--{name}={}", pod.flag(name)?));
        flags.extend(["emulated-version", "feature-gates", "runtime-config"].into_iter().filter_map(copy));
    }
    flags
}

async fn load(client: &mut Client, state: &State, ids: BTreeSet<Id>) -> Result<Loaded> {
    let (sender, mut values) = mpsc::channel::<(Id, KeyValue)>(4);
    let (keys, encoding) = (state.keys.clone(), state.encoding.clone());
    let reading =
        task::blocking(move || keys.read(&encoding, ids, |id, stored| sender.blocking_send((id, stored)).is_ok()));
    let mut loaded = Loaded::default();
    while let Some((id, stored)) = values.recv().await {
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Typed {
            api_version: String,
        }
        let plain = id.definition().and_then(|_| state.encoding.plain(&stored));
        let api_version = plain.and_then(|it| Some(serde_json::from_slice::<Typed>(&it).ok()?.api_version));
        loaded.providers.extend(provider(&stored.value).map(String::from));
        loaded.objects.insert(id, Stored { revision: stored.mod_revision, api_version });
        let written = client.put(stored.key, stored.value, None).await.context("cannot fill the throwaway etcd")?;
        loaded.revision = written.header().map_or(0, |header| header.revision());
    }
    reading.await??;
    client.delete("", Some(DeleteOptions::new().with_all_keys())).await?;
    Ok(loaded)
}

impl Decoder {
    async fn discover(&mut self) -> Result<()> {
        let served = cluster::kinds::all(&self.api.client()).await?;
        for id in self.loaded.objects.keys() {
            let mut kinds = served.iter().map(|kind| &kind.resource);
            if let Some(it) = kinds.find(|it| it.plural == id.plural() && id.group().is_none_or(|own| own == it.group))
            {
                let served = Served { kind: it.kind.clone(), preferred: it.api_version.clone(), needs_webhook: false };
                self.versions.insert(id.folder.clone(), served);
            }
        }
        Ok(())
    }

    /// Makes the API server serve a CRD in each of its versions.
    async fn define(&mut self, id: &Id, etcd: &mut Client, key: &str) -> Result<()> {
        let mut crd = self.read(id, CRD_VERSION, "CustomResourceDefinition").await?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (spec, names) = (&crd["spec"], &crd["spec"]["names"]);
        let (group, plural, kind) = (text(&spec["group"]), text(&names["plural"]), text(&names["kind"]));
        let rank = |it: &&Value| (it["served"] == true, kube::core::Version::parse(&text(&it["name"])).priority());
        let best =
            spec["versions"].as_array().into_iter().flatten().max_by_key(rank).context("a CRD has no version")?;
        let preferred = format!("{group}/{}", text(&best["name"]));
        let needs_webhook = spec["conversion"]["strategy"] == "Webhook";

        crd["metadata"] = json!({"name": id.name, "uid": crd["metadata"]["uid"]});
        crd["spec"]["conversion"] = json!({"strategy": "None"});
        crd["spec"]["versions"].as_array_mut().into_iter().flatten().for_each(|it| it["served"] = true.into());
        etcd.put(key, crd.to_string(), None).await?;
        let is_served = async || self.api.text(&format!("/apis/{preferred}/{plural}")).await;
        wait_for(&format!("the throwaway API server to serve {}", id.name), START_LIMIT / 4, is_served).await?;
        self.versions.insert(format!("{group}/{plural}"), Served { kind, preferred, needs_webhook });
        Ok(())
    }

    /// As kubectl printed it then. One that a webhook converted comes in the version in which it was stored.
    pub async fn shown(&self, id: &Id) -> Result<Value> {
        let served = self.served(id)?;
        if served.needs_webhook { self.stored(id).await } else { self.read(id, &served.preferred, &served.kind).await }
    }

    /// A custom resource comes in the version in which it was stored, so that no field is pruned.
    pub async fn stored(&self, id: &Id) -> Result<Value> {
        let (served, own) = (self.served(id)?, self.loaded.objects.get(id).and_then(|it| it.api_version.as_ref()));
        self.read(id, own.unwrap_or(&served.preferred), &served.kind).await
    }

    /// Whether its labels match.
    pub async fn matches(&self, id: &Id, selector: &str) -> Result<bool> {
        Ok(self.find(id, &self.served(id)?.preferred, selector).await?.is_some())
    }

    pub fn serves(&self, id: &Id) -> bool {
        self.versions.contains_key(&id.folder)
    }

    fn served(&self, id: &Id) -> Result<&Served> {
        self.versions.get(&id.folder).with_context(|| format!("Kubernetes no longer serves {}", id.plural()))
    }

    async fn read(&self, id: &Id, api_version: &str, kind: &str) -> Result<Value> {
        let found =
            self.find(id, api_version, "").await.with_context(|| format!("cannot decode {}", id.arguments()))?;
        let (mut object, stored) =
            found.zip(self.loaded.objects.get(id)).with_context(|| format!("{id} is not stored"))?;
        (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
        object["metadata"]["resourceVersion"] = stored.revision.to_string().into();
        Ok(object)
    }

    /// Only a list can be asked for at an exact revision.
    async fn find(&self, id: &Id, api_version: &str, selector: &str) -> Result<Option<Value>> {
        let name = escape(&id.name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\="));
        let path = format!(
            "{}?resourceVersion={}&resourceVersionMatch=Exact&fieldSelector=metadata.name%3D{name}&labelSelector={}",
            id.collection(api_version),
            self.loaded.revision,
            escape(selector)
        );
        let mut list: Value = self.api.get(&path).await?.with_context(|| format!("{api_version} is not served"))?;
        Ok(list.pointer_mut("/items/0").map(Value::take))
    }
}
