//! The numbers of the fields that are read. Kubernetes never changes the number of a field.

use super::wire::{Field, Shape::*};

type Fields = &'static [Field];

pub const METADATA: Fields = &[Field(
    1,
    "metadata",
    Object(&[
        Field(5, "uid", Text),
        Field(9, "deletionTimestamp", Time),
        Field(12, "annotations", TextMap),
        Field(13, "ownerReferences", Objects(&[Field(1, "kind", Text), Field(4, "uid", Text)])),
        Field(
            17,
            "managedFields",
            Objects(&[Field(1, "manager", Text), Field(4, "time", Time), Field(8, "subresource", Text)]),
        ),
    ]),
)];

const NAME: Fields = &[Field(1, "name", Text)];
/// A message that begins with a `LocalObjectReference`.
const REFERENCE: Fields = &[Field(1, "", Inline(NAME))];

const CONTAINER: Fields = &[
    Field(
        7,
        "env",
        Objects(&[Field(
            3,
            "valueFrom",
            Object(&[Field(3, "configMapKeyRef", Object(REFERENCE)), Field(4, "secretKeyRef", Object(REFERENCE))]),
        )]),
    ),
    Field(
        19,
        "envFrom",
        Objects(&[Field(2, "configMapRef", Object(REFERENCE)), Field(3, "secretRef", Object(REFERENCE))]),
    ),
];

const PROJECTION: Fields = &[Field(1, "secret", Object(REFERENCE)), Field(3, "configMap", Object(REFERENCE))];

const POD_VOLUME: Fields = &[
    Field(6, "secret", Object(&[Field(1, "secretName", Text)])),
    Field(10, "persistentVolumeClaim", Object(&[Field(1, "claimName", Text)])),
    Field(19, "configMap", Object(REFERENCE)),
    Field(26, "projected", Object(&[Field(1, "sources", Objects(PROJECTION))])),
];

const POD_SPEC: Fields = &[
    Field(1, "volumes", Objects(&[Field(2, "", Inline(POD_VOLUME))])),
    Field(2, "containers", Objects(CONTAINER)),
    Field(8, "serviceAccountName", Text),
    Field(10, "nodeName", Text),
    Field(15, "imagePullSecrets", Objects(NAME)),
    Field(20, "initContainers", Objects(CONTAINER)),
    Field(24, "priorityClassName", Text),
    Field(29, "runtimeClassName", Text),
];

const TEMPLATE: Fields = &[Field(2, "spec", Object(POD_SPEC))];
const POD: Fields = &[Field(2, "spec", Object(POD_SPEC)), Field(3, "status", Object(&[Field(1, "phase", Text)]))];
const DEPLOYMENT: Fields = &[Field(2, "spec", Object(&[Field(3, "template", Object(TEMPLATE))]))];
const DAEMON_SET: Fields = &[Field(2, "spec", Object(&[Field(2, "template", Object(TEMPLATE))]))];

const STATEFUL_SET: Fields = &[Field(
    2,
    "spec",
    Object(&[
        Field(3, "template", Object(TEMPLATE)),
        Field(4, "volumeClaimTemplates", Objects(&[Field(1, "metadata", Object(NAME))])),
    ]),
)];

const JOB_SPEC: Fields = &[Field(6, "template", Object(TEMPLATE))];
const CONDITION: Fields = &[Field(1, "type", Text), Field(2, "status", Text)];

const JOB: Fields = &[
    Field(2, "spec", Object(JOB_SPEC)),
    Field(3, "status", Object(&[Field(1, "conditions", Objects(CONDITION)), Field(5, "succeeded", Number)])),
];

const CRON_JOB: Fields = &[
    Field(2, "spec", Object(&[Field(5, "jobTemplate", Object(&[Field(2, "spec", Object(JOB_SPEC))]))])),
    Field(3, "status", Object(&[Field(4, "lastScheduleTime", Time)])),
];

const PATH: Fields = &[Field(1, "path", Text)];

const VOLUME_SOURCE: Fields = &[
    Field(3, "hostPath", Object(PATH)),
    Field(5, "nfs", Object(&[Field(1, "server", Text), Field(2, "path", Text)])),
    Field(20, "local", Object(PATH)),
    Field(22, "csi", Object(&[Field(1, "driver", Text), Field(2, "volumeHandle", Text)])),
];

const CLAIM_REFERENCE: Fields = &[
    Field(1, "kind", Text),
    Field(2, "namespace", Text),
    Field(3, "name", Text),
    Field(4, "uid", Text),
    Field(5, "apiVersion", Text),
];

const VOLUME: Fields = &[Field(
    2,
    "spec",
    Object(&[
        Field(2, "", Inline(VOLUME_SOURCE)),
        Field(4, "claimRef", Object(CLAIM_REFERENCE)),
        Field(5, "persistentVolumeReclaimPolicy", Text),
        Field(6, "storageClassName", Text),
    ]),
)];

const CLAIM: Fields = &[Field(2, "spec", Object(&[Field(3, "volumeName", Text), Field(5, "storageClassName", Text)]))];

const ATTACHMENT: Fields =
    &[Field(2, "spec", Object(&[Field(2, "source", Object(&[Field(1, "persistentVolumeName", Text)]))]))];

const SERVICE: Fields = &[Field(
    2,
    "spec",
    Object(&[
        Field(1, "ports", Objects(&[Field(5, "nodePort", Number)])),
        Field(12, "healthCheckNodePort", Number),
        Field(18, "clusterIPs", Texts),
    ]),
)];

const PARENT: Fields = &[Field(2, "resource", Text), Field(3, "namespace", Text), Field(4, "name", Text)];
const IP_ADDRESS: Fields = &[Field(2, "spec", Object(&[Field(1, "parentRef", Object(PARENT))]))];
const NODE: Fields = &[Field(2, "spec", Object(&[Field(7, "podCIDRs", Texts)]))];
const SECRET: Fields = &[Field(2, "data", BytesMap), Field(3, "type", Text)];

const BINDING: Fields = &[
    Field(2, "subjects", Objects(&[Field(1, "kind", Text), Field(3, "name", Text), Field(4, "namespace", Text)])),
    Field(3, "roleRef", Object(&[Field(2, "kind", Text), Field(3, "name", Text)])),
];

const ROLE: Fields = &[Field(
    2,
    "rules",
    Objects(&[
        Field(1, "verbs", Texts),
        Field(2, "apiGroups", Texts),
        Field(3, "resources", Texts),
        Field(4, "resourceNames", Texts),
        Field(5, "nonResourceURLs", Texts),
    ]),
)];

/// Those besides the metadata.
pub fn of_kind(kind: &str) -> Fields {
    match kind {
        "ClusterRole" | "Role" => ROLE,
        "ClusterRoleBinding" | "RoleBinding" => BINDING,
        "CronJob" => CRON_JOB,
        "DaemonSet" => DAEMON_SET,
        "Deployment" | "ReplicaSet" | "ReplicationController" => DEPLOYMENT,
        "IPAddress" => IP_ADDRESS,
        "Job" => JOB,
        "Node" => NODE,
        "PersistentVolume" => VOLUME,
        "PersistentVolumeClaim" => CLAIM,
        "Pod" => POD,
        "Secret" => SECRET,
        "Service" => SERVICE,
        "StatefulSet" => STATEFUL_SET,
        "VolumeAttachment" => ATTACHMENT,
        _ => &[],
    }
}
