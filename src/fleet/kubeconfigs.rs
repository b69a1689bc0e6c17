//! The kubeconfigs that the hosts have issued for people.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Session;
use crate::{base::clock, config::paths, etcd::records::Record, pki};

/// Named by its fingerprint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IssuedKubeconfig {
    #[serde(flatten)]
    pub certificate: pki::Issued,
    pub node: String,
}

impl Record for IssuedKubeconfig {
    const KIND: &str = "kubeconfigs";
}

impl Session {
    /// Those that still work, oldest first.
    pub async fn issued_kubeconfigs(&self) -> Result<Vec<IssuedKubeconfig>> {
        let (mut all, bundle) =
            (self.store().await?.all::<IssuedKubeconfig>().await?, self.host().require(paths::CA_CERT)?);
        all.retain(|it| it.certificate.works_under(&bundle, clock::now()));
        all.sort_by_key(|it| it.certificate.issued);
        Ok(all)
    }

    /// It also forgets those that have expired.
    pub async fn record_kubeconfig(&self, certificate: pki::Issued) -> Result<()> {
        let (store, name) = (self.store().await?, certificate.fingerprint.clone());
        store.put(&name, &IssuedKubeconfig { certificate, node: self.settings.node.name.clone() }).await?;
        for old in store.all::<IssuedKubeconfig>().await?.iter().filter(|it| it.certificate.expires < clock::now()) {
            store.delete::<IssuedKubeconfig>(&old.certificate.fingerprint).await?;
        }
        Ok(())
    }
}
