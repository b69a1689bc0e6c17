//! A copy of all objects of one kind, with only the part of each that is needed.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::BTreeMap,
    fmt::Debug,
};

use anyhow::{Result, anyhow};
use futures::TryStreamExt;
use kube::{
    Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use crate::cluster::Api;

/// A watch on a connection that has died in silence ends after about this long.
const WATCH_SECONDS: u32 = 20;
const PAGE: u32 = 100;

/// By `NAME`, or `NAMESPACE/NAME`.
pub type Objects<T> = BTreeMap<String, T>;

/// It keeps what it has last seen while no API server answers.
pub struct Cache<T> {
    objects: RefCell<Option<Objects<T>>>,
    has_changed: Cell<bool>,
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { objects: RefCell::default(), has_changed: Cell::default() }
    }
}

fn key(object: &impl ResourceExt) -> String {
    object.namespace().map_or(object.name_any(), |namespace| format!("{namespace}/{}", object.name_any()))
}

impl<T: PartialEq> Cache<T> {
    /// `None` until it has listed them once.
    pub fn get(&self) -> Option<Ref<'_, Objects<T>>> {
        Ref::filter_map(self.objects.borrow(), Option::as_ref).ok()
    }

    /// Since the last call.
    pub fn has_changed(&self) -> bool {
        self.has_changed.take()
    }

    pub fn forget(&self) {
        self.objects.take();
    }

    /// It ends only by failing.
    pub async fn follow<K>(&self, api: &Api) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Into<T> + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
        let mut events = Box::pin(watcher::watcher(kube::Api::<K>::all(api.client()), config));
        let mut listed = Objects::new();
        let failed = |error| anyhow!("cannot read {}: {}", K::plural(&()), anyhow::Error::from(error).root_cause());
        while let Some(event) = events.try_next().await.map_err(failed)? {
            let mut objects = self.objects.borrow_mut();
            let is_news = match event {
                Event::Init => {
                    listed.clear();
                    false
                }
                Event::InitApply(object) => {
                    listed.insert(key(&object), object.into());
                    false
                }
                Event::InitDone => objects.replace(std::mem::take(&mut listed)) != *objects,
                Event::Apply(object) => {
                    let (objects, key) = (objects.get_or_insert_default(), key(&object));
                    objects.insert(key.clone(), object.into()).as_ref() != objects.get(&key)
                }
                Event::Delete(object) => objects.get_or_insert_default().remove(&key(&object)).is_some(),
            };
            self.has_changed.set(self.has_changed.get() || is_news);
        }
        Ok(())
    }
}
