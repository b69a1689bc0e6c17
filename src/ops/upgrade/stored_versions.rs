//! An object stays in the version in which it was last written, and a later minor may be unable to read that.

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    archive::{Id, kinds::built_in},
    base::events,
    cluster::{
        Api,
        kinds::{self, Kind},
        stored::Type,
    },
    driver::{Recovery, Step, Work},
    kubeadm::static_pod::API_SERVER,
};

const AT_ONCE: usize = 16;

pub fn migrate() -> Step {
    let description = "write again each object that is stored in an older API version";
    Step::new("migrate-objects", description, Recovery::Keep, async |work| {
        let api = work.session.api().await?;
        let paths = outdated(work, &api).await?;
        if paths.is_empty() {
            return Ok(());
        }
        events::note(format!("writing {} objects again", paths.len()));
        stream::iter(paths).map(|path| api.store_again(path)).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        let left = outdated(work, &api).await?;
        ensure!(left.is_empty(), "{} objects are still in an older version, such as {}", left.len(), left[0]);
        Ok(())
    })
}

/// Their paths in the API. The core group has only ever had one version, and a CRD's versions are its operator's.
async fn outdated(work: &Work, api: &Api) -> Result<Vec<String>> {
    let (kinds, _) = kinds::discover(&api.client()).await?;
    let (store, prefix) = (work.session.store().await?, work.target()?.pod(API_SERVER)?.etcd_prefix());
    let mut paths = Vec::new();
    for kind in kinds.iter().filter(|kind| kind.storage_hash.is_some() && !kind.resource.group.is_empty()) {
        let is_outdated = |of: Type| kind.is(of.group(), &of.kind) && kind.storage_hash != Some(of.hash());
        let visit = |key: &str, value: &[u8]| {
            let id =
                key.get(prefix.len() + 1..).and_then(Id::parse).filter(|_| Type::of(value).is_some_and(is_outdated));
            paths.extend(id.map(|id| id.path(&kind.resource.api_version)));
        };
        if kind.resource.plural != "events" {
            store.scan(&format!("{prefix}/{}", folder(kind)), visit).await?;
        }
    }
    Ok(paths)
}

fn folder(kind: &Kind) -> &str {
    let known = built_in().iter().find(|known| kind.is(&known.group, &known.names.kind));
    known.map_or(&kind.resource.plural, |known| &known.folder)
}
