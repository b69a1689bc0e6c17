//! Writes the objects. One that the cluster rejects is reported, and does not stop the others.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    Action, Item, Request,
    existing::{self, MANAGER, UNFINISHED, is_unfinished},
    fields,
    item::StatusWay,
    json::{list, text},
    live::{CRD_VERSION, Live},
    rules, services,
};
use crate::{
    archive::{
        Archive, Decoder, Head, Id, hidden,
        kinds::{CLAIMS, CRDS, VOLUMES},
    },
    base::{Meter, Unit, events, wait_for},
    cluster::{self, answered},
};

pub const PARALLEL: usize = 8;
/// A webhook may be among what has just come back.
const WEBHOOK_PATIENCE: Duration = Duration::from_secs(20);
const WEBHOOK_DOWN: &str = "failed calling webhook";
const ATTEMPTS: usize = 5;

pub struct Writer {
    pub live: Live,
    pub decoder: Decoder,
    may_overwrite: bool,
    shows_secrets: bool,
    pub items: RefCell<Vec<Item>>,
    /// Indexes of `items`: those that wait for their owners, and those to try again.
    unfinished: RefCell<BTreeSet<usize>>,
    postponed: RefCell<BTreeMap<usize, Action>>,
    /// What a webhook that is down has said to a kind with some labels. Asking for each object could take hours.
    down: RefCell<HashMap<String, String>>,
    /// It has the decoder's folder.
    _archive: Archive,
}

impl Writer {
    pub fn new(live: Live, decoder: Decoder, request: &Request, archive: Archive) -> Self {
        Self {
            live,
            decoder,
            may_overwrite: request.overwrite,
            shows_secrets: request.shows_secrets,
            items: RefCell::default(),
            unfinished: RefCell::default(),
            postponed: RefCell::default(),
            down: RefCell::default(),
            _archive: archive,
        }
    }

    pub async fn stored(&self, item: &Item) -> Result<Value> {
        let mut stored = match &item.outline.whole {
            Some(object) => object.clone(),
            None => item.amended(self.decoder.stored(&item.id).await?),
        };
        stored["apiVersion"] = item.outline.api_version.as_str().into();
        Ok(stored)
    }

    pub fn compare(&self, item: &mut Item, live: &Value, stored: &Value) -> Result<()> {
        let (action, reason) = existing::decide(&item.id, live, stored, self.may_overwrite);
        item.set(action, reason);
        if action != Action::Blocked {
            item.live_uid = live["metadata"]["uid"].as_str().map(String::from);
            item.live_owners = Head::of(live).owner_references.into_iter().map(|owner| owner.uid).collect();
            let labels = ["now", "then"].map(|when| format!("{} {when}", item.id.arguments()));
            let sides = fields::comparable(&item.id, live, stored).map(Some);
            item.diff = hidden::diff(sides, [&labels[0], &labels[1]], self.shows_secrets)?;
        }
        Ok(())
    }

    /// Why one object was rejected. If the API server is gone, going on is pointless.
    pub async fn complaint(&self, error: anyhow::Error) -> Result<String> {
        if cluster::complaint_in(&error).is_none() && self.live.api.text("/livez/ping").await.is_err() {
            return Err(error.context("the API server has stopped answering; run this again"));
        }
        Ok(cluster::complaint_in(&error).map_or_else(|| format!("{error:#}"), String::from))
    }

    pub async fn write_all(&self, indexes: &[usize]) -> Result<()> {
        self.each(indexes, async |index, item| self.write(index, item).await).await
    }

    async fn each(&self, indexes: &[usize], work: impl AsyncFn(usize, &mut Item) -> Result<()>) -> Result<()> {
        let one = async |index: usize| {
            let mut item = self.items.borrow()[index].clone();
            if let Err(error) = Box::pin(work(index, &mut item)).await {
                let complaint = self.complaint(error).await?;
                if complaint.contains(WEBHOOK_DOWN) {
                    self.postponed.borrow_mut().insert(index, item.action);
                }
                item.set(Action::Blocked, complaint);
            }
            self.items.borrow_mut()[index] = item;
            anyhow::Ok(())
        };
        let mut results = stream::iter(indexes.iter().copied()).map(one).buffer_unordered(PARALLEL);
        let (mut meter, mut done) = (Meter::new("writing", Unit::Items("objects")), 0);
        while results.try_next().await?.is_some() {
            done += 1;
            meter.set(done, indexes.len() as u64);
        }
        Ok(())
    }

    async fn write(&self, index: usize, item: &mut Item) -> Result<()> {
        if item.action == Action::Rebind {
            return self.rebind(item).await;
        }
        if let Some(claim) = rules::missing_claim(item, &self.items.borrow()) {
            bail!("it would get an empty volume in place of {}: {}", claim.id, claim.reason);
        }
        let stored = self.stored(item).await?;
        let alike = format!("{} {} {}", item.id.folder, item.id.namespace, stored["metadata"]["labels"]);
        if let Some(complaint) = self.down.borrow().get(&alike) {
            bail!("{complaint}");
        }
        let (began, mut attempt) = (Instant::now(), 1);
        let error = loop {
            let Err(error) = self.put(index, item, &stored).await else { return Ok(()) };
            let may_pass = [StatusCode::CONFLICT, StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE];
            if attempt == ATTEMPTS || !may_pass.into_iter().any(|status| answered(&error, status)) {
                break error;
            }
            // Somebody else has made or changed it meanwhile, as Kubernetes does with the default ServiceAccount.
            if let Some(live) = self.live.get(&item.id, &item.outline.api_version).await? {
                self.compare(item, &live, &stored)?;
            }
            sleep(Duration::from_millis(50) * (attempt * attempt) as u32).await;
            attempt += 1;
        };
        let is_slow = began.elapsed() > Duration::from_secs(1);
        if let Some(complaint) = cluster::complaint_in(&error).filter(|it| it.contains(WEBHOOK_DOWN) && is_slow) {
            self.down.borrow_mut().insert(alike, complaint.into());
        }
        Err(error)
    }

    async fn rebind(&self, item: &mut Item) -> Result<()> {
        let patch = match &item.outline.claim {
            Some(claim) => json!({"spec": {"claimRef": self.claim_reference(claim, &item.id).await?}}),
            None => fields::content_release(),
        };
        let written = self.live.api.merge(&item.id.path(&item.outline.api_version), &patch).await?;
        item.live_uid = Some(Head::of(&written).uid);
        Ok(())
    }

    async fn put(&self, index: usize, item: &mut Item, stored: &Value) -> Result<()> {
        let (id, version) = (item.id.clone(), item.outline.api_version.clone());
        let written = match item.action {
            Action::Create => self.create(item, stored).await?,
            Action::Finish => {
                self.unfinished.borrow_mut().insert(index);
                return Ok(());
            }
            Action::Overwrite => {
                let live = self.live.get(&id, &version).await?.context("it has been deleted meanwhile")?;
                let path = format!(
                    "{}?fieldManager={}",
                    id.path(&version),
                    if is_unfinished(&live, stored) { UNFINISHED } else { MANAGER }
                );
                let replace = async |object: &Value| self.live.api.replace(&path, object).await;
                send_without_taken(item, fields::to_overwrite(&id, &live, stored), replace).await?
            }
            _ => return Ok(()),
        };
        item.live_uid = written["metadata"]["uid"].as_str().map(String::from);
        if is_unfinished(&written, stored) || rules::is_orphan(item, &self.items.borrow()) {
            self.unfinished.borrow_mut().insert(index);
        }
        if id.folder == CRDS {
            wait_for(&format!("{id} to be established"), Duration::from_secs(30), async || {
                let crd = self.live.get(&id, CRD_VERSION).await?.unwrap_or_default();
                let is_ready =
                    list(&crd["status"]["conditions"]).any(|it| it["type"] == "Established" && it["status"] == "True");
                ensure!(is_ready, "its names may be taken by another CRD");
                Ok(())
            })
            .await?;
        }
        Ok(())
    }

    pub(super) async fn create(&self, item: &mut Item, stored: &Value) -> Result<Value> {
        let mut object = fields::to_create(&item.id, stored);
        let (owners, is_complete) = self.owners(item, stored).await?;
        if !owners.is_empty() {
            object["metadata"]["ownerReferences"] = owners.into();
        }
        if let Some(claim) = object.pointer_mut("/spec/claimRef").filter(|_| item.id.folder == VOLUMES) {
            *claim = self
                .claim_reference(&Id::new(CLAIMS, text(&claim["namespace"]), text(&claim["name"])), &item.id)
                .await?;
        }
        if item.id.folder == "secrets" && fields::is_token(stored) {
            item.remark("it gets a new token; copies of the old one outside the cluster may no longer work");
        }
        let progress = fields::progress(&item.id, stored);
        if let Some(progress) = &progress {
            object["spec"]["suspend"] = true.into();
            item.remark(&format!("it goes on after the {} completions that it had", progress["succeeded"]));
        }
        let way = item.outline.status_way.clone();
        let is_whole = is_complete && fields::appliers(stored).is_empty() && progress.is_none();
        let manager = if is_whole && way != StatusWay::Afterwards { MANAGER } else { UNFINISHED };
        let path = format!("{}?fieldManager={manager}", item.id.collection(&item.outline.api_version));
        if let StatusWay::ThroughEtcd { api_version } = &way {
            return self.create_through_etcd(item, (&path, &object), stored, api_version).await;
        }
        if object.get("status").is_some() {
            object["status"] = fields::status_for(stored, &1.into());
        }
        let made = send_without_taken(item, object, async |object| self.live.api.create(&path, object).await).await?;
        self.write_status(item, stored, made).await
    }

    /// Without a UID, a volume waits for the claim of that name, and no policy deletes it. With the UID of a claim that
    /// has another volume, it would be reclaimed.
    async fn claim_reference(&self, claim: &Id, volume: &Id) -> Result<Value> {
        let is_free = |live: &Value| live["spec"]["volumeName"].as_str().is_none_or(|name| name == volume.name);
        let uid = self.live.get(claim, "v1").await?.filter(is_free).map(|live| Head::of(&live).uid);
        Ok(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": claim.namespace, "name": claim.name,
            "uid": uid, "resourceVersion": null,
        }))
    }

    pub async fn finish(&self) -> Result<()> {
        let began = Instant::now();
        if !self.postponed.borrow().is_empty() {
            events::note(format!("a webhook does not answer; trying again for {} s", WEBHOOK_PATIENCE.as_secs()));
        }
        while !self.postponed.borrow().is_empty() && began.elapsed() < WEBHOOK_PATIENCE {
            sleep(Duration::from_secs(1)).await;
            self.down.take();
            let postponed = self.postponed.take();
            postponed.iter().for_each(|(index, action)| self.items.borrow_mut()[*index].set(*action, ""));
            let indexes = Vec::from_iter(postponed.into_keys());
            for stage in indexes.chunk_by(|a, b| self.items.borrow()[*a].rank == self.items.borrow()[*b].rank) {
                self.write_all(stage).await?;
            }
        }
        self.each(&Vec::from_iter(self.unfinished.take()), async |_, item| {
            for _ in 1..ATTEMPTS {
                match self.link(item).await {
                    Err(error) if answered(&error, StatusCode::CONFLICT) => {}
                    other => return other,
                }
            }
            self.link(item).await
        })
        .await
    }
}

/// Sends a Service again without each address and port that the API server has given to another.
async fn send_without_taken(
    item: &mut Item,
    mut object: Value,
    send: impl AsyncFn(&Value) -> Result<Value>,
) -> Result<Value> {
    loop {
        let error = match send(&object).await {
            Err(error) if item.id.folder == "services/specs" => error,
            other => return other,
        };
        let taken = services::give_up_taken(&mut object, cluster::complaint_in(&error).unwrap_or_default());
        if taken.is_empty() {
            return Err(error);
        }
        taken.iter().for_each(|what| item.remark(&format!("{what} is not free, so it has another")));
    }
}
