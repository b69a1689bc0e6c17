//! The fake API server: objects by their path, in the host's own etcd.

use anyhow::Result;
use http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{clients::TOKEN_REVIEWS, keys::SECRETS, world::World};
use crate::{cluster::nodes::NODES, etcd::request::Stored, kubeadm::static_pod::API_SERVER};

const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/";
const MIRROR_PODS: &str = "/api/v1/namespaces/kube-system/pods/";
const KINDS: [(&str, bool); 5] =
    [("ConfigMap", true), ("Secret", true), ("Role", true), ("RoleBinding", true), ("ClusterRoleBinding", false)];

impl World {
    /// The cluster that this host's API server is ready to serve.
    pub fn ready_api(&self, machine: usize) -> Option<u64> {
        self.serving(machine).filter(|_| self.machines[machine].runs(API_SERVER))
    }

    pub fn object(&self, cluster: u64, path: &str) -> Option<Value> {
        let mut object: Value =
            serde_json::from_slice(&self.clusters[&cluster].committed.keys.get(path)?.value).unwrap();
        if path.starts_with(NODES) {
            let machine = self.machines.iter().find(|machine| object["metadata"]["name"] == machine.name)?;
            let ready = if self.is_older(machine.heard, 40.0) { "Unknown" } else { "True" };
            object["status"]["conditions"] = json!([{"type": "Ready", "status": ready}]);
        }
        Some(object)
    }

    pub fn store(&mut self, cluster: u64, path: &str, object: &Value) {
        let stored = Stored { value: object.to_string().into(), lease: 0 };
        self.clusters.get_mut(&cluster).unwrap().commit(|log| drop(log.keys.insert(path.into(), stored)));
    }

    /// A kubelet registers its Node once after it starts, and then only reports.
    pub fn report_node(&mut self, index: usize) {
        let (Some(cluster), now) = (self.ready_api(index), self.now()) else { return };
        let machine = &mut self.machines[index];
        let Some(kubelet) = &mut machine.kubelet else { return };
        machine.heard = now;
        let path = format!("{NODES}/{}", machine.name);
        if self.clusters[&cluster].takes_writes()
            && !std::mem::replace(&mut kubelet.has_registered, true)
            && !self.clusters[&cluster].committed.keys.contains_key(&path)
        {
            let status = json!({"addresses": [{"type": "InternalIP", "address": machine.address}], "nodeInfo": {"kubeletVersion": "v1.33.4"}});
            let node =
                json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": machine.name}, "status": status});
            self.store(cluster, &path, &node);
        }
    }

    pub fn answer(
        &mut self,
        machine: usize,
        port: u16,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> (StatusCode, Value) {
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let manifest = self.machines[machine].pods.get(API_SERVER).map(|pod| &pod.manifest);
        let version = manifest.and_then(|it| it.version());
        let emulated = manifest.and_then(|it| it.flag("emulated-version")?.strip_prefix("1.")).map(String::from);
        if let Err(alarm) = self.admit_change(machine, method, path, query) {
            return (StatusCode::INTERNAL_SERVER_ERROR, json!({"message": alarm.to_string()}));
        }
        let found = match (port, self.ready_api(machine)) {
            (10257 | 10259, _) => Some("[+]some-controller ok".into()),
            (2381, _) if self.serving(machine).is_some_and(|it| !self.clusters[&it].committed.is_corrupt()) => {
                Some(Value::Null)
            }
            (6443, _) if path == "/version" => Some(json!({"gitVersion": version, "emulationMinor": emulated})),
            (6443, Some(_)) if method == Method::PATCH && path.starts_with(SECRETS) => {
                self.store_secret(machine, &path[SECRETS.len()..]);
                Some(Value::Null)
            }
            (6443, Some(_)) if path.ends_with("/token") => Some(self.sign_token(machine)),
            (6443, Some(_)) if path == TOKEN_REVIEWS => body.map(|review| self.review_token(machine, review)),
            (6443, Some(_)) if path.ends_with("/secrets") && method == Method::GET => Some(json!({"metadata": {}})),
            (6443, Some(cluster)) if method == Method::GET => self.get(cluster, path, query),
            (6443, Some(cluster)) => self.change(cluster, method, path, query, body.cloned().unwrap_or_default()),
            _ => return (StatusCode::INTERNAL_SERVER_ERROR, json!({"message": "etcd failed"})),
        };
        found.map_or((StatusCode::NOT_FOUND, Value::Null), |found| (StatusCode::OK, found))
    }

    /// Under an alarm, etcd refuses what the API server would store.
    fn admit_change(&mut self, machine: usize, method: &Method, path: &str, query: &str) -> Result<()> {
        let stores =
            method != Method::GET && query != "dryRun=All" && !path.ends_with("/token") && path != TOKEN_REVIEWS;
        match self.ready_api(machine).filter(|_| stores).and_then(|cluster| self.clusters.get_mut(&cluster)) {
            Some(raft) if method == Method::DELETE => raft.admit_deletion(),
            Some(raft) => raft.admit_write(),
            None => Ok(()),
        }
    }

    fn get(&self, cluster: u64, path: &str, query: &str) -> Option<Value> {
        let resource = |(kind, namespaced): (&str, bool)| json!({"kind": kind, "name": kind.to_lowercase() + "s", "namespaced": namespaced});
        if let Some(name) = path.strip_prefix(NODE_LEASES) {
            self.object(cluster, &format!("{NODES}/{name}"))?;
            let machine = self.machines.iter().find(|machine| machine.name == name)?;
            let heard = (machine.heard + machine.clock_error).strftime("%FT%T%.6fZ").to_string();
            return Some(
                json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {}, "spec": {"renewTime": heard}}),
            );
        }
        if let Some((name, node)) = path.strip_prefix(MIRROR_PODS).and_then(|pod| pod.rsplit_once('-')) {
            let is_running = self.machines.iter().find(|machine| machine.name == node)?.runs(name);
            let state = if is_running { json!({"running": {"startedAt": "2020-01-01T00:00:00Z"}}) } else { json!({}) };
            return Some(json!({"metadata": {}, "status": {"containerStatuses": [{"name": name, "state": state}]}}));
        }
        match path {
            "/readyz" | "/livez" | "/api" | "/apis" | "/api/v1/namespaces/kube-system" => Some(Value::Null),
            "/api/v1" | "/apis/rbac.authorization.k8s.io/v1" => Some(json!({"resources": KINDS.map(resource)})),
            NODES | "/api/v1/pods" | "/apis/apiregistration.k8s.io/v1/apiservices" => {
                let label = query.split('&').find_map(|part| part.strip_prefix("labelSelector="));
                let keys = self.clusters[&cluster].committed.keys.keys().filter(|key| key.starts_with(path));
                let items = keys.filter_map(|key| self.object(cluster, key));
                let items =
                    items.filter(|item| label.is_none_or(|label| item["metadata"]["labels"].get(label).is_some()));
                Some(json!({"metadata": {}, "items": Vec::from_iter(items)}))
            }
            _ => self.object(cluster, path),
        }
    }

    fn change(&mut self, cluster: u64, method: &Method, path: &str, query: &str, body: Value) -> Option<Value> {
        let (mut path, mut object) = (path.to_owned(), self.object(cluster, path));
        match *method {
            _ if query == "dryRun=All" => return object.or(Some(body)),
            Method::DELETE => {
                self.clusters.get_mut(&cluster).unwrap().commit(|log| drop(log.keys.remove(&path)));
                return object;
            }
            Method::POST if body["kind"] == "Event" => return Some(body),
            Method::POST => (path, object) = (format!("{path}/{}", body["metadata"]["name"].as_str()?), Some(body)),
            // Only server-side apply creates.
            _ if query.contains("fieldManager") => object = Some(body),
            _ => json_patch::merge(object.as_mut()?, &body),
        }
        object.inspect(|object| self.store(cluster, &path, object))
    }
}
