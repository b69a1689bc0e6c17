//! Which object a key of etcd holds.

use std::fmt;

use serde::{Serialize, Serializer};
use serde_json::json;

use super::kinds::{self, CRDS, NAMESPACES};
use crate::cluster::escape;

/// The API server keeps its own records there.
const NOT_OBJECTS: [&str; 3] = ["masterleases", "peerserverleases", "ranges"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id {
    /// Empty for an object without one.
    pub namespace: String,
    /// That of its kind.
    pub folder: String,
    pub name: String,
}

impl Id {
    pub fn new(folder: &str, namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), folder: folder.into(), name: name.into() }
    }

    /// `key` is without etcd's prefix.
    pub fn parse(key: &str) -> Option<Self> {
        let first = key.split('/').next()?;
        let parts = if first == "services" || first.contains('.') { 2 } else { 1 };
        let (folder, rest) = key.split_at(key.match_indices('/').nth(parts - 1)?.0);
        let (namespace, name) = rest[1..].split_once('/').unwrap_or(("", &rest[1..]));
        let is_object = !NOT_OBJECTS.contains(&folder) && !name.is_empty() && !name.contains('/');
        is_object.then(|| Self::new(folder, namespace, name))
    }

    /// Its Namespace.
    pub fn home(&self) -> Option<Self> {
        (!self.namespace.is_empty()).then(|| Self::new(NAMESPACES, "", &self.namespace))
    }

    /// Its CRD, if it is a custom resource.
    pub fn definition(&self) -> Option<Self> {
        let (group, plural) = self.folder.split_once('/').filter(|_| kinds::stored_in(&self.folder).is_none())?;
        Some(Self::new(CRDS, "", &format!("{plural}.{group}")))
    }

    pub fn is_container(&self) -> bool {
        matches!(&*self.folder, NAMESPACES | CRDS)
    }

    /// Whether deleting this Namespace or CRD deletes that object.
    pub fn contains(&self, other: &Self) -> bool {
        match &*self.folder {
            NAMESPACES => other.namespace == self.name,
            CRDS => other.definition().as_ref() == Some(self),
            _ => false,
        }
    }

    pub fn plural(&self) -> &str {
        kinds::stored_in(&self.folder).map_or(self.folder.rsplit('/').next().unwrap_or_default(), |it| &it.names.plural)
    }

    /// `None` for a built-in kind that is newer than this agent.
    pub fn group(&self) -> Option<&str> {
        kinds::stored_in(&self.folder).map(|kind| &*kind.group).or(self.folder.split_once('/').map(|(group, _)| group))
    }

    /// The path of all such objects in its namespace.
    pub fn collection(&self, api_version: &str) -> String {
        let root = if api_version.contains('/') { "apis" } else { "api" };
        let namespace = self.home().map(|home| format!("/namespaces/{}", escape(&home.name)));
        format!("/{root}/{api_version}{}/{}", namespace.unwrap_or_default(), self.plural())
    }

    pub fn path(&self, api_version: &str) -> String {
        format!("{}/{}", self.collection(api_version), escape(&self.name))
    }

    /// As `history` and `undelete` take it, with `-n`.
    pub fn arguments(&self) -> String {
        self.home().map_or(self.to_string(), |home| format!("{self} -n {}", home.name))
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let resource = self.definition().map_or(self.plural().into(), |definition| definition.name);
        let namespace = self.home().map(|home| home.name);
        json!({"resource": resource, "namespace": namespace, "name": self.name}).serialize(serializer)
    }
}

/// `KIND/NAME`, as kubectl takes it.
impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match (kinds::stored_in(&self.folder), self.definition()) {
            (Some(kind), _) => &kind.names.singular,
            (_, Some(definition)) => &{ definition.name },
            _ => &self.folder,
        };
        write!(f, "{kind}/{}", self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_its_object_and_its_path() {
        for (key, version, expected) in [
            ("pods/shop/web", "v1", "pod/web -n shop /api/v1/namespaces/shop/pods/web"),
            ("minions/cp1", "v1", "node/cp1 /api/v1/nodes/cp1"),
            ("services/specs/shop/web", "v1", "service/web -n shop /api/v1/namespaces/shop/services/web"),
            ("clusterroles/a:b c?", "r/v1", "clusterrole/a:b c? /apis/r/v1/clusterroles/a%3Ab%20c%3F"),
            ("lab.test/services/one", "lab.test/v1", "services.lab.test/one /apis/lab.test/v1/services/one"),
            ("apiregistration.k8s.io/apiservices/v1.", "a/v1", "apiservice/v1. /apis/a/v1/apiservices/v1."),
            ("novelties/shop/x", "n/v1", "novelties/x -n shop /apis/n/v1/namespaces/shop/novelties/x"),
            ("masterleases/10.0.0.1", "", ""),
            ("ranges/serviceips", "", ""),
            ("health", "", ""),
            ("pods/a/b/c", "", ""),
        ] {
            let found = Id::parse(key).map(|id| format!("{} {}", id.arguments(), id.path(version)));
            assert_eq!(found.unwrap_or_default(), expected);
        }
        crate::fuzz::text("lab.test/tills/shop/one", |key| drop(Id::parse(&String::from_utf8_lossy(key))));
    }
}
