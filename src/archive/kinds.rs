//! The kinds of objects, their folders in etcd, and the ways that kubectl lets one spell them.
//!
//! An API server could tell most of this, but `history` must work without one.

use std::sync::LazyLock;

use serde::Deserialize;

pub const CLAIMS: &str = "persistentvolumeclaims";
pub const CRDS: &str = "apiextensions.k8s.io/customresourcedefinitions";
pub const NAMESPACES: &str = "namespaces";
pub const SNAPSHOTS: &str = "snapshot.storage.k8s.io/volumesnapshots";
pub const SNAPSHOT_CONTENTS: &str = "snapshot.storage.k8s.io/volumesnapshotcontents";
pub const VOLUMES: &str = "persistentvolumes";

/// Each group with its kinds. `*` marks those without a namespace, and short names follow `/`.
const BUILT_IN: [(&str, &str); 19] = [
    (
        "",
        "ConfigMap/cm Endpoints/ep Event/ev LimitRange/limits *Namespace/ns *Node/no PersistentVolumeClaim/pvc \
         *PersistentVolume/pv Pod/po PodTemplate ReplicationController/rc ResourceQuota/quota Secret ServiceAccount/sa \
         Service/svc",
    ),
    (
        "admissionregistration.k8s.io",
        "*MutatingAdmissionPolicy *MutatingAdmissionPolicyBinding *MutatingWebhookConfiguration \
         *ValidatingAdmissionPolicy *ValidatingAdmissionPolicyBinding *ValidatingWebhookConfiguration",
    ),
    ("apiextensions.k8s.io", "*CustomResourceDefinition/crd/crds"),
    ("apiregistration.k8s.io", "*APIService"),
    ("apps", "ControllerRevision DaemonSet/ds Deployment/deploy ReplicaSet/rs StatefulSet/sts"),
    ("autoscaling", "HorizontalPodAutoscaler/hpa"),
    ("batch", "CronJob/cj Job"),
    ("certificates.k8s.io", "*CertificateSigningRequest/csr *ClusterTrustBundle PodCertificateRequest"),
    ("coordination.k8s.io", "Lease LeaseCandidate"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("events.k8s.io", "Event/ev"),
    ("flowcontrol.apiserver.k8s.io", "*FlowSchema *PriorityLevelConfiguration"),
    ("networking.k8s.io", "Ingress/ing *IngressClass *IPAddress/ip NetworkPolicy/netpol *ServiceCIDR"),
    ("node.k8s.io", "*RuntimeClass"),
    ("policy", "PodDisruptionBudget/pdb"),
    ("rbac.authorization.k8s.io", "*ClusterRole *ClusterRoleBinding Role RoleBinding"),
    ("resource.k8s.io", "*DeviceClass *DeviceTaintRule ResourceClaim ResourceClaimTemplate *ResourceSlice"),
    ("scheduling.k8s.io", "*PriorityClass/pc"),
    (
        "storage.k8s.io",
        "*CSIDriver *CSINode CSIStorageCapacity *StorageClass/sc *VolumeAttachment *VolumeAttributesClass/vac",
    ),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Kind {
    pub group: String,
    pub names: Names,
    /// Where its keys are, below etcd's prefix.
    pub folder: String,
    pub is_namespaced: bool,
}

/// As in a CRD.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Names {
    pub kind: String,
    pub plural: String,
    pub singular: String,
    pub short_names: Vec<String>,
}

pub fn built_in() -> &'static [Kind] {
    static KINDS: LazyLock<Vec<Kind>> = LazyLock::new(|| {
        let of_group = |(group, kinds): (&'static str, &'static str)| kinds.split(' ').map(|it| Kind::parse(group, it));
        BUILT_IN.into_iter().flat_map(of_group).collect()
    });
    &KINDS
}

/// The built-in kind that has this folder.
pub fn stored_in(folder: &str) -> Option<&'static Kind> {
    built_in().iter().find(|kind| kind.folder == folder)
}

impl Kind {
    fn parse(group: &str, entry: &str) -> Self {
        let mut words = entry.trim_start_matches('*').split('/').map(String::from);
        let kind = words.next().unwrap_or_default();
        let singular = kind.to_lowercase();
        let plural = match singular.strip_suffix('y') {
            Some(stem) => format!("{stem}ies"),
            None if singular.ends_with("ss") => format!("{singular}es"),
            None => format!("{}s", singular.trim_end_matches('s')),
        };
        let folder = match &*plural {
            "apiservices" | "customresourcedefinitions" => format!("{group}/{plural}"),
            "endpoints" => "services/endpoints".into(),
            "ingresses" => "ingress".into(),
            "nodes" => "minions".into(),
            "replicationcontrollers" => "controllers".into(),
            "services" => "services/specs".into(),
            _ => plural.clone(),
        };
        let names = Names { kind, plural, singular, short_names: words.collect() };
        Self { group: group.into(), names, folder, is_namespaced: !entry.starts_with('*') }
    }

    /// The kind that a CRD in JSON defines.
    pub fn defined_by(crd: &[u8]) -> Option<Self> {
        #[derive(Deserialize)]
        struct Definition {
            spec: Spec,
        }
        #[derive(Deserialize)]
        struct Spec {
            group: String,
            names: Names,
            scope: String,
        }
        let Spec { group, names, scope } = serde_json::from_slice::<Definition>(crd).ok()?.spec;
        Some(Self { folder: format!("{group}/{}", names.plural), group, names, is_namespaced: scope == "Namespaced" })
    }

    /// `text` is in lower case: `NAME`, `NAME.GROUP` or `NAME.VERSION.GROUP`, where the group may be cut short at a dot.
    pub fn is_spelt(&self, text: &str) -> bool {
        let (name, rest) = text.split_once('.').unwrap_or((text, ""));
        let Names { kind, plural, singular, short_names } = &self.names;
        let is_name = [kind, plural, singular].into_iter().chain(short_names).any(|it| it.eq_ignore_ascii_case(name));
        let is_group = |text: &str| text.is_empty() || format!("{}.", self.group).starts_with(&format!("{text}."));
        let (version, group) = rest.split_once('.').unwrap_or((rest, ""));
        let is_version = version.strip_prefix('v').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
        is_name && !name.is_empty() && (is_group(rest) || (is_version && is_group(group)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_spelt_as_kubectl_allows() {
        let crd = br#"{"spec": {"group": "lab.test", "scope": "Namespaced",
            "names": {"kind": "Till", "plural": "tills", "shortNames": ["tl"]}}}"#;
        let kinds = [built_in(), &[Kind::defined_by(crd).unwrap()]].concat();
        for (folder, spellings) in [
            (Some("deployments"), "deploy deployment deployments deployments.apps deployment.v1.apps"),
            (Some("ingress"), "ing ingress ingresses ingress.networking ingresses.networking.k8s.io"),
            (Some("services/endpoints"), "ep endpoints"),
            (Some("networkpolicies"), "netpol networkpolicy networkpolicies"),
            (Some("events"), "ev events events.events.k8s.io"),
            (Some(CRDS), "crd crds customresourcedefinition"),
            (Some("lab.test/tills"), "till tl tills.lab.test till.v1beta1.lab.test tills.lab"),
            (None, "deploy.batch tills.la pods.apps . .lab.test depl"),
        ] {
            for text in spellings.split(' ') {
                assert_eq!(kinds.iter().find(|kind| kind.is_spelt(text)).map(|kind| &*kind.folder), folder, "{text}");
            }
        }
    }
}
