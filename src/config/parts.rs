//! The parts of the file that reach the settings just as they are written.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::values::*;

/// A Kubernetes object or a part of one.
pub type Object = serde_json::Map<String, Value>;

/// A flag appears once for each of its values, so none removes it.
pub type Args = BTreeMap<Flag, List<Text>>;

/// A list that may be written as a single value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct List<T>(pub Vec<T>);

impl<T> List<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        format!("{}List", T::schema_name()).into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let item = generator.subschema_for::<T>();
        schemars::json_schema!({"anyOf": [item, {"type": "array", "items": item}]})
    }
}

/// Defines a section of the file. Its keys are camelCase, and those with `= value` have that default.
macro_rules! section {
    ($(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty $(= $default:expr)?,)* }) => {
        section!(@define $(#[$meta])* #[serde(default)] $name { $($(#[$field_meta])* $field: $type,)* });

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: section!(@default $($default)?),)* }
            }
        }
    };
    // A section with keys that must be given.
    ($(#[$meta:meta])* required $name:ident $fields:tt) => { section!(@define $(#[$meta])* $name $fields); };
    (@define $(#[$meta:meta])* $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* }) => {
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $(#[$meta])*
        pub struct $name { $($(#[$field_meta])* pub $field: $type,)* }
    };
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}
pub(super) use section;

section!(Process {
    /// Flags without their dashes. A list repeats the flag.
    extra_args: Args,
    /// Host paths to mount.
    extra_volumes: Vec<Volume>,
});

section!(required Volume {
    name: ObjectName,
    host_path: HostPath,
    /// By default the same as hostPath.
    mount_path: Option<HostPath>,
    #[serde(default)]
    read_only: bool,
    path_type: Option<PathType>,
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum PathType {
    Directory,
    DirectoryOrCreate,
    File,
    FileOrCreate,
    Socket,
    CharDevice,
    BlockDevice,
}

section!(required Patch {
    target: PatchTarget,
    #[serde(default, rename = "type")]
    kind: PatchKind,
    /// An object, or for the type json a list of operations.
    patch: Value,
});

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum PatchTarget {
    KubeApiserver,
    KubeControllerManager,
    KubeScheduler,
    Etcd,
    #[serde(rename = "kubeletconfiguration")]
    Kubelet,
    #[serde(rename = "corednsdeployment")]
    CoreDns,
    /// From Kubernetes 1.37.
    #[serde(rename = "kubeproxydaemonset")]
    KubeProxy,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PatchKind {
    #[default]
    Strategic,
    Merge,
    Json,
}

section!(required ExtraFile {
    content: Content,
    /// By default 0600.
    mode: Option<Mode>,
});

/// Text that may be secret.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Content(pub String);

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} bytes", self.0.len())
    }
}

section!(Audit {
    enabled: bool = true,
    /// An audit Policy in place of the built-in one.
    policy: Option<Object>,
    /// Where to send the events as well.
    webhook: Option<Webhook>,
});

section!(required Webhook {
    url: Url,
    ca_file: Option<HostPath>,
    cert_file: Option<HostPath>,
    key_file: Option<HostPath>,
});

section!(ServiceAccount {
    issuer: Option<Url>,
    audiences: List<Word>,
    /// Lets anyone read the issuer's OIDC discovery document and public keys.
    public_discovery: bool,
});

section!(required AwsIam {
    /// The image of aws-iam-authenticator, with its tag.
    image: Word,
    /// By default the cluster's name.
    #[serde(rename = "clusterID")]
    cluster_id: Option<Word>,
    /// The ARN of a role that administers the cluster.
    admin_role: Option<Word>,
    #[serde(default)]
    roles: Vec<AwsRole>,
});

section!(required AwsRole {
    arn: Word,
    username: Line,
    #[serde(default)]
    groups: List<Line>,
});

impl Volume {
    pub fn mounted_at(&self) -> &std::path::Path {
        &self.mount_path.as_ref().unwrap_or(&self.host_path).0
    }
}

section!(Notify {
    /// The address of each Alertmanager, as in http://alerts.example.org:9093.
    alertmanager: List<Url>,
    /// Each gets a POST with JSON for every event.
    webhook: List<Url>,
    /// Each gets a GET every minute, while all is well.
    heartbeat: List<Url>,
});
