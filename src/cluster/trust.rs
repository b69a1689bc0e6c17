//! The objects that tell nodes and pods which keys the cluster has, and the credentials that are stored in it.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use jiff::Timestamp;
use k8s_openapi::api::{
    core::v1::{Node, Secret},
    discovery::v1::EndpointSlice,
};
use serde_json::{Value, json};

use super::{Api, answered, nodes, records};
use crate::{
    base::{Hopeless, clock, versioned, wait_for},
    config::{Endpoint, paths, yaml},
    pki::{self, NodeTrust, Renewal},
};

const SYSTEM: &str = "/api/v1/namespaces/kube-system";
const SERVICE_NAME: &str = "kubernetes.io/service-name";
const TRUST: &str = "controlplane-agent-trust";
/// Aggregated API servers read their CAs from it. The API servers add to it, and never take away.
const AUTHENTICATION: &str = "extension-apiserver-authentication";
/// On a Node: the digest of the [`NodeTrust`] that it holds, and since when.
const HELD: &str = "controlplane-agent/trust";
/// On a Node: its network plugin's files that have a token of an unused key, one on each line.
const OLD_TOKENS: &str = "controlplane-agent/old-tokens";
/// No server takes a token for this audience as a login.
const PROOF_AUDIENCE: &str = "controlplane-agent/rotation";
/// For the approver and the controller manager, which may be restarting.
const SIGNING: Duration = Duration::from_secs(90);

pub struct Holder {
    pub name: String,
    pub is_ready: bool,
    pub address: Option<IpAddr>,
    pub held: Option<(String, Timestamp)>,
    pub old_tokens: Vec<String>,
}

pub struct BootstrapToken {
    pub id: String,
    /// Of its Secret.
    pub uid: String,
    pub created: Option<Timestamp>,
}

impl From<Node> for Holder {
    fn from(node: Node) -> Self {
        let text = node.metadata.annotations.as_ref().and_then(|all| all.get(HELD)?.split_once(' '));
        let held = text.and_then(|(digest, time)| Some((digest.into(), time.parse().ok()?)));
        let files = node.metadata.annotations.as_ref().and_then(|all| all.get(OLD_TOKENS));
        let old_tokens = files.into_iter().flat_map(|text| text.lines()).map(String::from).collect();
        let facts = nodes::NodeFacts::from(node);
        Self { name: facts.name, is_ready: facts.ready, address: facts.addresses.first().copied(), held, old_tokens }
    }
}

impl Holder {
    pub fn holds(&self, trust: &NodeTrust) -> bool {
        self.held.as_ref().is_some_and(|(digest, _)| *digest == trust.digest())
    }
}

impl Api {
    async fn system_map(&self, name: &str) -> Result<Option<Value>> {
        Ok(self.get::<Value>(&format!("{SYSTEM}/configmaps/{name}")).await?.map(|mut map| map["data"].take()))
    }

    pub async fn publish_trust(&self, trust: &NodeTrust) -> Result<()> {
        let (metadata, data) =
            (json!({"name": TRUST, "namespace": "kube-system"}), json!({"trust": json!(trust).to_string()}));
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data});
        for object in records::reader(TRUST, "configmaps", ("Group", "system:nodes"), &[]).iter().chain([&map]) {
            self.apply(object).await?;
        }
        Ok(())
    }

    /// `None` in a cluster whose keys have never changed, where no node may read it.
    pub async fn trust(&self) -> Result<Option<NodeTrust>> {
        let data = match self.system_map(TRUST).await {
            Err(error) if answered(&error, StatusCode::FORBIDDEN) => None,
            other => other?,
        };
        let read = |data: Value| {
            versioned::read(TRUST, data["trust"].as_str().unwrap_or_default().as_bytes(), NodeTrust::FORMAT)
        };
        Ok(data.map(read).transpose()?)
    }

    pub async fn holder(&self, node: &str) -> Result<Option<Holder>> {
        Ok(self.get::<Node>(&nodes::path(node)).await?.map(Holder::from))
    }

    pub async fn holders(&self) -> Result<Vec<Holder>> {
        self.list_parts::<Node, _>(nodes::NODES, Holder::from).await
    }

    pub async fn report_trust(&self, node: &str, trust: &NodeTrust, old_tokens: &[String]) -> Result<()> {
        let held = format!("{} {:.0}", trust.digest(), clock::now());
        let annotations = json!({HELD: held, OLD_TOKENS: (!old_tokens.is_empty()).then(|| old_tokens.join("\n"))});
        self.merge(&nodes::path(node), &json!({"metadata": {"annotations": annotations}})).await.map(drop)
    }

    /// Succeeds once the controllers have passed these CAs on to pods and to aggregated API servers.
    pub async fn has_spread(&self, cluster_ca: &[u8], front_proxy_ca: &[u8]) -> Result<()> {
        for (name, key, bundle) in [
            ("kube-root-ca.crt", "ca.crt", cluster_ca),
            (AUTHENTICATION, "client-ca-file", cluster_ca),
            (AUTHENTICATION, "requestheader-client-ca-file", front_proxy_ca),
        ] {
            let data = self.system_map(name).await?.unwrap_or_default();
            let Some(published) = data[key].as_str().map(|text| pki::ca_pins(text.as_bytes())).transpose()? else {
                continue;
            };
            ensure!(pki::ca_pins(bundle)?.iter().all(|pin| published.contains(pin)), "the ConfigMap {name} lacks a CA");
        }
        Ok(())
    }

    /// The pods behind the APIServices, by name, each with its address.
    pub async fn aggregated_servers(&self) -> Result<BTreeMap<String, Endpoint>> {
        let mut servers = BTreeMap::new();
        for api in self.list::<Value>("/apis/apiregistration.k8s.io/v1/apiservices").await? {
            let service = &api["spec"]["service"];
            let Some((namespace, name)) = service["namespace"].as_str().zip(service["name"].as_str()) else { continue };
            let ports = self
                .get::<Value>(&format!("/api/v1/namespaces/{namespace}/services/{name}"))
                .await?
                .unwrap_or_default();
            let mut ports = ports["spec"]["ports"].as_array().into_iter().flatten();
            let Some(served) = ports.find(|it| it["port"] == service["port"]) else { continue };
            let slices = self
                .list::<EndpointSlice>(&format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"))
                .await?;
            let is_own = |slice: &EndpointSlice| {
                slice.metadata.labels.iter().flatten().any(|(key, value)| key == SERVICE_NAME && value == name)
            };
            for slice in slices.into_iter().filter(is_own) {
                let port =
                    slice.ports.iter().flatten().find(|it| {
                        it.name.as_deref().unwrap_or_default() == served["name"].as_str().unwrap_or_default()
                    });
                let Some(port) = port.and_then(|it| u16::try_from(it.port?).ok()) else { continue };
                servers.extend(slice.endpoints.iter().filter_map(|it| {
                    let address = it.addresses.first()?;
                    let pod = it.target_ref.as_ref().and_then(|pod| pod.name.as_ref()).unwrap_or(address);
                    Some((format!("{namespace}/{pod}"), Endpoint::new(address, port)))
                }));
            }
        }
        Ok(servers)
    }

    /// Whether every container of a pod, given as NAMESPACE/NAME, has started since these servers' CAs last changed.
    pub async fn has_started_with_current_cas(&self, pod: &str) -> Result<bool> {
        let (namespace, name) = pod.split_once('/').unwrap_or_default();
        let cas: Option<Value> = self.get(&format!("{SYSTEM}/configmaps/{AUTHENTICATION}")).await?;
        let pod: Option<Value> = self.get(&format!("/api/v1/namespaces/{namespace}/pods/{name}")).await?;
        Ok(has_started_since_change(&pod.unwrap_or_default(), &cas.unwrap_or_default()))
    }

    /// Aggregated API servers trust only these CAs from now on.
    pub async fn narrow_authentication(&self, cluster_ca: &[u8], front_proxy_ca: &[u8]) -> Result<()> {
        let Some(mut data) = self.system_map(AUTHENTICATION).await? else { return Ok(()) };
        for (key, bundle) in [("client-ca-file", cluster_ca), ("requestheader-client-ca-file", front_proxy_ca)] {
            data.get_mut(key).into_iter().for_each(|text| *text = String::from_utf8_lossy(bundle).into());
        }
        self.merge(&format!("{SYSTEM}/configmaps/{AUTHENTICATION}"), &json!({"data": data})).await.map(drop)
    }

    /// So that stock kubeadm gives a new API server the encryption config too, or none.
    pub async fn publish_encryption_flag(&self, is_on: bool) -> Result<()> {
        const FLAG: &str = "encryption-provider-config";
        let Some(old) = self.kubeadm_config().await?.filter(Value::is_object) else { return Ok(()) };
        let mut arguments = old["apiServer"]["extraArgs"].as_array().cloned().unwrap_or_default();
        let mut new = old.clone();
        if old["apiVersion"] == "kubeadm.k8s.io/v1beta3" {
            json_patch::merge(
                &mut new,
                &json!({"apiServer": {"extraArgs": {FLAG: is_on.then_some(paths::ENCRYPTION_CONFIG)}}}),
            );
        } else if arguments.iter().any(|argument| argument["name"] == FLAG) != is_on {
            arguments.retain(|argument| argument["name"] != FLAG);
            arguments.extend(is_on.then(|| json!({"name": FLAG, "value": paths::ENCRYPTION_CONFIG})));
            json_patch::merge(&mut new, &json!({"apiServer": {"extraArgs": arguments}}));
        }
        let patch = json!({"data": {"ClusterConfiguration": yaml::to_string(&new)?}});
        self.merge(&format!("{SYSTEM}/configmaps/kubeadm-config"), &patch).await.map(drop)
    }

    pub async fn bootstrap_tokens(&self) -> Result<Vec<BootstrapToken>> {
        let part = |Secret { metadata, .. }| BootstrapToken {
            id: metadata.name.unwrap_or_default().trim_start_matches("bootstrap-token-").into(),
            uid: metadata.uid.unwrap_or_default(),
            created: metadata.creation_timestamp.map(|time| time.0),
        };
        self.list_parts(&format!("{SYSTEM}/secrets?fieldSelector=type%3Dbootstrap.kubernetes.io/token"), part).await
    }

    pub async fn delete_bootstrap_tokens(&self, is_meant: impl Fn(&BootstrapToken) -> bool) -> Result<()> {
        for token in self.bootstrap_tokens().await?.into_iter().filter(is_meant) {
            self.delete(&format!("{SYSTEM}/secrets/bootstrap-token-{}", token.id)).await?;
        }
        Ok(())
    }

    /// A control plane that joined with these would have keys that no longer fit.
    pub async fn delete_uploaded_keys(&self) -> Result<()> {
        let of_tickets = self.bootstrap_tokens().await?.into_iter().map(|it| format!("agent-ticket-{}", it.id));
        for name in of_tickets.chain(["kubeadm-certs".into()]) {
            self.delete(&format!("{SYSTEM}/secrets/{name}")).await?;
        }
        Ok(())
    }

    /// The namespace and name of each Secret with a long-lived token whose `kid` passes this test.
    pub async fn legacy_tokens(&self, is_meant: impl Fn(&str) -> bool) -> Result<Vec<(String, String)>> {
        let part = |Secret { metadata, data, .. }| {
            let id = pki::key_id_of_token(&data?.get("token")?.0)?;
            metadata.namespace.zip(metadata.name).filter(|_| is_meant(&id))
        };
        let found = self.list_parts("/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token", part);
        Ok(found.await?.into_iter().flatten().collect())
    }

    /// The controller manager signs a new one where the field is empty.
    pub async fn reissue_legacy_token(&self, namespace: &str, name: &str) -> Result<()> {
        let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
        self.merge(&path, &json!({"data": {"token": null}})).await.map(drop)
    }

    /// A token that gives no access, by which a key can be shown to be retired.
    pub async fn proof_token(&self) -> Result<String> {
        let request = json!({"spec": {"audiences": [PROOF_AUDIENCE], "expirationSeconds": 365 * 86_400}});
        let answer = self.create(&format!("{SYSTEM}/serviceaccounts/default/token"), &request).await?;
        Ok(answer["status"]["token"].as_str().context("the API server gave no token")?.into())
    }

    pub async fn accepts_proof_token(&self, token: &str) -> Result<bool> {
        let review = json!({"spec": {"token": token, "audiences": [PROOF_AUDIENCE]}});
        Ok(self.create("/apis/authentication.k8s.io/v1/tokenreviews", &review).await?["status"]["authenticated"]
            == true)
    }

    /// As the kubelet would ask for it, with the kubelet's own credentials.
    pub async fn request_certificate(&self, renewal: &Renewal) -> Result<Vec<u8>> {
        const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
        let request = BASE64_STANDARD.encode(&renewal.request);
        let spec = json!({"request": request, "signerName": renewal.signer_name, "usages": renewal.usages});
        let made = self.create(REQUESTS, &json!({"metadata": {"generateName": "csr-"}, "spec": spec})).await?;
        let name = made["metadata"]["name"].as_str().context("the request has no name")?;
        let what = format!("the certificate request {name}");
        let issued = wait_for(&what, SIGNING, async || {
            let request: Value = self.get(&format!("{REQUESTS}/{name}")).await?.context("it was deleted")?;
            let has =
                |kind| request["status"]["conditions"].as_array().into_iter().flatten().any(|it| it["type"] == kind);
            ensure!(!has("Denied") && !has("Failed"), Hopeless("it was denied, or could not be signed".into()));
            ensure!(has("Approved"), "it is not approved; `kubectl certificate approve {name}` does that");
            Ok(request["status"]["certificate"].as_str().context("it is approved, and not signed")?.to_owned())
        });
        Ok(BASE64_STANDARD.decode(issued.await?)?)
    }
}

/// The last change of an object is the latest time among its managed fields.
fn has_started_since_change(pod: &Value, object: &Value) -> bool {
    let time = |value: &Value| value.as_str()?.parse::<Timestamp>().ok();
    let changes = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    let Some(changed) = changes.filter_map(|fields| time(&fields["time"])).max() else { return false };
    let containers = pod["status"]["containerStatuses"].as_array().into_iter().flatten();
    let first_start = containers.map(|it| time(&it["state"]["running"]["startedAt"])).min().flatten();
    first_start.is_some_and(|started| started > changed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_has_read_a_change_only_if_all_its_containers_started_after_it() {
        let at = |minute: u8| format!("2027-01-01T12:{minute:02}:00Z");
        let object = json!({"metadata": {"managedFields": [{"time": at(20)}, {"time": at(10)}]}});
        let pod = |starts: &[Option<u8>]| {
            let status = |start: &Option<u8>| json!({"state": {"running": {"startedAt": start.map(at)}}});
            json!({"status": {"containerStatuses": Vec::from_iter(starts.iter().map(status))}})
        };
        for (starts, expected) in [
            (&[Some(21), Some(30)][..], true),
            (&[Some(21), Some(15)], false),
            (&[Some(20)], false),
            (&[Some(21), None], false),
            (&[], false),
        ] {
            assert_eq!(has_started_since_change(&pod(starts), &object), expected, "{starts:?}");
        }
        assert!(!has_started_since_change(&pod(&[Some(21)]), &Value::Null));
    }
}
