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
    item::{list, text},
    live::{CRD_VERSION, Live},
    rules,
};
use crate::{
    archive::{
        Archive, Decoder, Head, Id, hidden,
        kinds::{CLAIMS, CRDS, VOLUMES},
    },
    base::{events, wait_for},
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
        let mut stored = self.decoder.stored(&item.id).await?;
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
        stream::iter(indexes.iter().copied()).map(one).buffer_unordered(PARALLEL).try_collect().await
    }

    async fn write(&self, index: usize, item: &mut Item) -> Result<()> {
        if let Some(claim) = item.outline.claim.as_ref().filter(|_| item.action == Action::Rebind) {
            let claim = self.claim_reference(&claim.namespace, &claim.name).await?;
            return self.live.api.merge(&item.id.path("v1"), &json!({"spec": {"claimRef": claim}})).await.map(drop);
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
                self.live.api.replace(&path, &fields::to_overwrite(&id, &live, stored)).await?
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
            *claim = self.claim_reference(text(&claim["namespace"]), text(&claim["name"])).await?;
        }
        if item.id.folder == "secrets" && fields::is_token(stored) {
            item.remark("it gets a new token; copies of the old one outside the cluster may no longer work");
        }
        let manager = if is_complete && fields::appliers(stored).is_empty() { MANAGER } else { UNFINISHED };
        let path = format!("{}?fieldManager={manager}", item.id.collection(&item.outline.api_version));
        loop {
            let error = match self.live.api.create(&path, &object).await {
                Err(error) if item.id.folder == "services/specs" => error,
                other => return other,
            };
            let taken = fields::give_up_taken(&mut object, cluster::complaint_in(&error).unwrap_or_default());
            if taken.is_empty() {
                return Err(error);
            }
            taken.iter().for_each(|what| item.remark(&format!("{what} is not free, so it has another")));
        }
    }

    /// Without a UID, a volume waits for the claim of that name, and no policy deletes it.
    async fn claim_reference(&self, namespace: &str, name: &str) -> Result<Value> {
        let mut claim = self.live.get(&Id::new(CLAIMS, namespace, name), "v1").await?.unwrap_or_else(|| json!({}));
        Ok(json!({
            "apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name,
            "uid": claim["metadata"]["uid"].take(), "resourceVersion": null,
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
