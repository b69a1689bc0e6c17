//! The keys that only `apply` and `bundle` read. A change of them restarts no part of Kubernetes.

use std::{collections::BTreeMap, fmt};

use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, value::MapAccessDeserializer},
};

use super::{
    parts::{List, section},
    values::{CaBundle, HostPath, Line, ObjectName, RegistryName, Release, Tag, Url, Word, parse_port},
};

section!(Ssh {
    /// By default the entry's name if your SSH config knows it, and else its address.
    host: Option<Word>,
    /// Root, or one who may use sudo without a password.
    user: Option<Word>,
    port: Option<u16>,
    /// A private key on the machine that runs `apply`.
    identity_file: Option<Line>,
});

section!(Downloads {
    /// Serves each download as MIRROR/HOST/PATH.
    mirror: Option<Url>,
    /// A registry that has the images of all others under the same names.
    registry_mirror: Option<Url>,
    /// By their names in images, as in docker.io. One that is listed here does not use registryMirror.
    registries: BTreeMap<RegistryName, Registry>,
    /// More images for a bundle.
    images: List<Word>,
    /// All images of an add-on, by its name, where `bundle` cannot tell them.
    addon_images: BTreeMap<ObjectName, List<Word>>,
    /// The releases of Kubernetes for the minors on the way to kubernetesVersion. By default the tested ones.
    via: List<Release>,
    /// This and the next four are by default the versions that the agent supports with the cluster's Kubernetes.
    containerd: Option<Tag>,
    runc: Option<Tag>,
    cni_plugins: Option<Tag>,
    restic: Option<Tag>,
    helm: Option<Tag>,
    /// Of etcd's tools. By default one that fits the cluster's etcd.
    etcd: Option<Tag>,
});

section!(Registry {
    /// A server that has this registry's images under the same names.
    mirror: Option<Url>,
    /// Certificates in PEM, for the server of this name.
    ca: Option<CaBundle>,
    /// A file with USER:PASSWORD, for the server of this name.
    login_file: Option<HostPath>,
});

impl Downloads {
    pub fn login_files(&self) -> impl Iterator<Item = String> {
        let files = self.registries.values().filter_map(|registry| registry.login_file.as_ref());
        files.map(|path| path.0.to_string_lossy().into())
    }
}

/// The keys of [`Ssh`], or `[USER@]HOST[:PORT]`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct SshEntry(pub Ssh);

impl Ssh {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches("ssh://");
        let (user, rest) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let has_port = |(host, _): &(&str, &str)| !host.contains(':') || host.ends_with(']');
        let (host, port) =
            rest.rsplit_once(':').filter(has_port).map_or((rest, None), |(host, port)| (host, Some(port)));
        let word = |text: &str| Word::try_from(text.trim_matches(['[', ']']).to_owned());
        Ok(Self {
            host: Some(host).filter(|host| !host.is_empty()).map(word).transpose()?,
            user: user.map(word).transpose()?,
            port: port.map(parse_port).transpose()?,
            identity_file: None,
        })
    }

    pub(super) fn or(self, all: &Self) -> Self {
        let Self { user, port, identity_file, .. } = all.clone();
        Self {
            host: self.host,
            user: self.user.or(user),
            port: self.port.or(port),
            identity_file: self.identity_file.or(identity_file),
        }
    }
}

impl<'de> Deserialize<'de> for SshEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> de::Visitor<'de> for Either {
            type Value = Ssh;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("USER@HOST:PORT, or the keys host, user, port and identityFile")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Ssh, E> {
                Ssh::parse(text).map_err(E::custom)
            }

            fn visit_map<A: MapAccess<'de>>(self, keys: A) -> Result<Ssh, A::Error> {
                Ssh::deserialize(MapAccessDeserializer::new(keys))
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

impl JsonSchema for SshEntry {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "SshEntry".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"anyOf": [{"type": "string"}, generator.subschema_for::<Ssh>()]})
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::config::Config;

    #[test]
    fn an_ssh_entry_is_text_or_keys_and_takes_what_it_lacks_from_the_top_level() {
        for (entry, expected) in [
            ("", json!([null, "admin", 2222])),
            ("root@jump-cp1", json!(["jump-cp1", "root", 2222])),
            ("ssh://me@corp@[fd00::1]:22", json!(["fd00::1", "me@corp", 22])),
            ("fd00::1", json!(["fd00::1", "admin", 2222])),
            ("{port: 22, user: 007}", json!([null, "007", 22])),
            ("cp1:http", json!("expected a port")),
            ("{usr: me}", json!("usr")),
        ] {
            let text = format!(
                "clusterName: a\nendpoint: a\nssh: {{user: admin, port: 2222}}\nnodes:\n  cp1:\n    ssh: {entry}"
            );
            match Config::parse("agent.yaml", text.as_bytes()).map(|config| config.nodes()[0].ssh.clone()) {
                Ok(ssh) => assert_eq!(json!([ssh.host, ssh.user, ssh.port]), expected),
                Err(error) => {
                    assert!(expected.as_str().is_some_and(|it| error.to_string().contains(it)), "{entry}: {error}")
                }
            }
        }
    }
}
