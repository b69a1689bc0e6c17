//! What a restore needs to know of one object.

use serde_json::Value;

use super::{
    grants::{Binding, Rule},
    json::{items, text},
};
use crate::{
    archive::{
        Id,
        kinds::{CLAIMS, CRDS, Kind, VOLUMES},
    },
    etcd::snapshot::keys::fingerprint,
};

const SERVICES: &str = "services/specs";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io/volumesnapshots";
const SNAPSHOT_CONTENTS: &str = "snapshot.storage.k8s.io/volumesnapshotcontents";
/// A provisioned volume is named `pvc-` and its claim's UID.
const PROVISIONED_NAME: usize = 40;

pub struct Object {
    pub uid: String,
    pub api_version: String,
    pub is_terminating: bool,
    /// Their UIDs.
    pub owners: Vec<String>,
    /// What it does not work without.
    pub needs: Vec<Id>,
    /// The object that it exists for, although that is not its owner.
    pub belongs_to: Option<Id>,
    /// What no other object may have, in words.
    pub addresses: Vec<String>,
    pub detail: Detail,
}

pub enum Detail {
    Volume(Volume),
    Claim {
        volume: Option<Id>,
    },
    Job {
        is_finished: bool,
        succeeded: i64,
    },
    CronJob {
        last_run: Option<String>,
    },
    Pod {
        is_finished: bool,
        node: Option<String>,
        is_mirror: bool,
    },
    /// Its claims have one of these names, followed by a number.
    StatefulSet {
        claims: Vec<String>,
    },
    Binding(Binding),
    Role(Vec<Rule>),
    Secret {
        data: [u8; 16],
    },
    Definition {
        kind: Option<Kind>,
        versions: Vec<String>,
    },
    Custom {
        is_finished: bool,
    },
    Other,
}

pub struct Volume {
    pub policy: String,
    pub claim: Option<Id>,
    /// Empty until it is bound.
    pub claim_uid: String,
    pub location: Option<String>,
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn named(folder: &str, namespace: &str, name: &Value) -> Option<Id> {
    text(name).map(|name| Id::new(folder, namespace, name))
}

fn referred(folder: &str, reference: &Value) -> Option<Id> {
    named(folder, text(&reference["namespace"])?, &reference["name"])
}

impl Object {
    pub fn new(id: &Id, object: &Value) -> Self {
        let metadata = &object["metadata"];
        Self {
            uid: string(&metadata["uid"]),
            api_version: string(&object["apiVersion"]),
            is_terminating: !metadata["deletionTimestamp"].is_null(),
            owners: items(&metadata["ownerReferences"]).map(|owner| string(&owner["uid"])).collect(),
            needs: needs(id, object),
            belongs_to: belongs_to(id, &object["spec"]),
            addresses: addresses(id, &object["spec"]),
            detail: detail(id, object),
        }
    }

    pub fn volume(&self) -> Option<&Volume> {
        if let Detail::Volume(volume) = &self.detail { Some(volume) } else { None }
    }
}

fn detail(id: &Id, object: &Value) -> Detail {
    let (spec, status) = (&object["spec"], &object["status"]);
    match &*id.folder {
        VOLUMES => Detail::Volume(Volume {
            policy: text(&spec["persistentVolumeReclaimPolicy"]).unwrap_or("Retain").into(),
            claim: referred(CLAIMS, &spec["claimRef"]),
            claim_uid: string(&spec["claimRef"]["uid"]),
            location: location(spec),
        }),
        CLAIMS => Detail::Claim { volume: named(VOLUMES, "", &spec["volumeName"]) },
        "jobs" => {
            Detail::Job { is_finished: is_finished(status), succeeded: status["succeeded"].as_i64().unwrap_or(0) }
        }
        "cronjobs" => Detail::CronJob { last_run: text(&status["lastScheduleTime"]).map(String::from) },
        "pods" => Detail::Pod {
            is_finished: matches!(text(&status["phase"]), Some("Succeeded" | "Failed")),
            node: text(&spec["nodeName"]).map(String::from),
            is_mirror: object["metadata"]["annotations"].get("kubernetes.io/config.mirror").is_some(),
        },
        "statefulsets" => {
            let names = items(&spec["volumeClaimTemplates"]).filter_map(|it| text(&it["metadata"]["name"]));
            Detail::StatefulSet { claims: names.map(|name| format!("{name}-{}-", id.name)).collect() }
        }
        "rolebindings" | "clusterrolebindings" => Detail::Binding(Binding::new(id, object)),
        "roles" | "clusterroles" => Detail::Role(items(&object["rules"]).map(Rule::new).collect()),
        "secrets" => Detail::Secret { data: fingerprint(object["data"].to_string().as_bytes()) },
        CRDS => Detail::Definition {
            kind: Kind::defined_by(object.to_string().as_bytes()),
            versions: items(&spec["versions"]).map(|version| string(&version["name"])).collect(),
        },
        _ if id.definition().is_some() => Detail::Custom { is_finished: is_finished(status) },
        _ => Detail::Other,
    }
}

fn location(spec: &Value) -> Option<String> {
    let pair = |source: &str, [first, second]: [&str; 2]| {
        Some(format!("{}:{}", text(&spec[source][first])?, text(&spec[source][second])?))
    };
    let path = text(&spec["hostPath"]["path"]).or(text(&spec["local"]["path"]));
    path.map(String::from).or(pair("csi", ["driver", "volumeHandle"])).or(pair("nfs", ["server", "path"]))
}

/// As Jobs and most operators say it.
fn is_finished(status: &Value) -> bool {
    const ENDS: [&str; 7] =
        ["Succeeded", "Complete", "Completed", "Finished", "Failed", "SuccessCriteriaMet", "FailureTarget"];
    let is_end = |word: &Value| text(word).is_some_and(|word| ENDS.iter().any(|end| end.eq_ignore_ascii_case(word)));
    is_end(&status["phase"])
        || is_end(&status["state"])
        || items(&status["conditions"]).any(|it| is_end(&it["type"]) && it["status"] == "True")
}

fn needs(id: &Id, object: &Value) -> Vec<Id> {
    let (spec, namespace) = (&object["spec"], &*id.namespace);
    let class = || named("storageclasses", "", &spec["storageClassName"]);
    let found = match &*id.folder {
        VOLUMES => vec![referred(CLAIMS, &spec["claimRef"]), class()],
        CLAIMS => vec![named(VOLUMES, "", &spec["volumeName"]), class()],
        SNAPSHOT_CONTENTS => vec![referred(SNAPSHOTS, &spec["volumeSnapshotRef"])],
        "secrets" => {
            let account = &object["metadata"]["annotations"]["kubernetes.io/service-account.name"];
            vec![named("serviceaccounts", namespace, account)]
        }
        "rolebindings" | "clusterrolebindings" => return Binding::new(id, object).needs(),
        "pods" => needs_of_pod(namespace, spec),
        "cronjobs" => needs_of_pod(namespace, &spec["jobTemplate"]["spec"]["template"]["spec"]),
        _ => needs_of_pod(namespace, &spec["template"]["spec"]),
    };
    found.into_iter().flatten().collect()
}

fn needs_of_pod(namespace: &str, spec: &Value) -> Vec<Option<Id>> {
    let (secret, config_map) =
        (|name: &Value| named("secrets", namespace, name), |name: &Value| named("configmaps", namespace, name));
    let mut found = vec![
        named("serviceaccounts", namespace, &spec["serviceAccountName"]),
        named("priorityclasses", "", &spec["priorityClassName"]),
        named("runtimeclasses", "", &spec["runtimeClassName"]),
    ];
    found.extend(items(&spec["imagePullSecrets"]).map(|it| secret(&it["name"])));
    for volume in items(&spec["volumes"]) {
        found.extend([secret(&volume["secret"]["secretName"]), config_map(&volume["configMap"]["name"])]);
        found.push(named(CLAIMS, namespace, &volume["persistentVolumeClaim"]["claimName"]));
        for source in items(&volume["projected"]["sources"]) {
            found.extend([secret(&source["secret"]["name"]), config_map(&source["configMap"]["name"])]);
        }
    }
    for container in items(&spec["containers"]).chain(items(&spec["initContainers"])) {
        for from in items(&container["env"]).map(|variable| &variable["valueFrom"]) {
            found.extend([secret(&from["secretKeyRef"]["name"]), config_map(&from["configMapKeyRef"]["name"])]);
        }
        for from in items(&container["envFrom"]) {
            found.extend([secret(&from["secretRef"]["name"]), config_map(&from["configMapRef"]["name"])]);
        }
    }
    found
}

fn belongs_to(id: &Id, spec: &Value) -> Option<Id> {
    match &*id.folder {
        VOLUMES => referred(CLAIMS, &spec["claimRef"]),
        SNAPSHOT_CONTENTS => referred(SNAPSHOTS, &spec["volumeSnapshotRef"]),
        "volumeattachments" => named(VOLUMES, "", &spec["source"]["persistentVolumeName"]),
        "ipaddresses" if spec["parentRef"]["resource"] == "services" => referred(SERVICES, &spec["parentRef"]),
        "services/endpoints" => Some(Id::new(SERVICES, &id.namespace, &id.name)),
        // Storage drivers such as Longhorn keep their own record of a volume under its name.
        _ if id.name.starts_with("pvc-") && id.definition().is_some() => {
            id.name.get(..PROVISIONED_NAME).map(|name| Id::new(VOLUMES, "", name))
        }
        _ => None,
    }
}

fn addresses(id: &Id, spec: &Value) -> Vec<String> {
    match &*id.folder {
        SERVICES => {
            let ports = items(&spec["ports"]).map(|port| &port["nodePort"]).chain([&spec["healthCheckNodePort"]]);
            let ports = ports.filter_map(Value::as_i64).filter(|port| *port > 0);
            let addresses = items(&spec["clusterIPs"]).filter_map(text).filter(|address| *address != "None");
            addresses
                .map(|it| format!("the address {it}"))
                .chain(ports.map(|it| format!("the node port {it}")))
                .collect()
        }
        "minions" => items(&spec["podCIDRs"]).filter_map(text).map(|it| format!("the pod subnet {it}")).collect(),
        _ => Vec::new(),
    }
}
