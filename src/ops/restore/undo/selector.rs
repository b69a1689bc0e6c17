//! What `--keep` names.

use std::{fmt, str::FromStr};

use crate::archive::{Id, kinds::Kind};

/// `KIND`, `KIND/NAME` or `NAMESPACE/KIND/NAME`. The name `*` means all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Selector {
    namespace: Option<String>,
    pub(super) kind: String,
    name: Option<String>,
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected = "expected KIND/NAME, NAMESPACE/KIND/NAME or KIND, as in namespace/shop or shop/job/migrate";
        let parts = Vec::from_iter(text.split('/').map(str::trim));
        let (namespace, kind, name) = match parts[..] {
            _ if parts.contains(&"") => return Err(expected.into()),
            [kind] => (None, kind, "*"),
            [kind, name] => (None, kind, name),
            [namespace, kind, name] => (Some(namespace), kind, name),
            _ => return Err(expected.into()),
        };
        if !kind.chars().all(|it| it.is_ascii_alphanumeric() || "-.".contains(it)) {
            return Err(format!("{expected}; labels select nothing here"));
        }
        Ok(Self {
            namespace: namespace.map(String::from),
            kind: kind.to_lowercase(),
            name: Some(name.to_owned()).filter(|name| name != "*"),
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (&self.namespace, &self.name) {
            (Some(namespace), name) => write!(f, "{namespace}/{}/{}", self.kind, name.as_deref().unwrap_or("*")),
            (None, Some(name)) => write!(f, "{}/{name}", self.kind),
            (None, None) => f.write_str(&self.kind),
        }
    }
}

impl Selector {
    /// In that namespace, unless it names its own.
    pub fn within(self, namespace: Option<&str>) -> Self {
        Self { namespace: self.namespace.or(namespace.map(|it| it.trim().into())), ..self }
    }

    /// `kind` is the one that it spells. As for kubectl, a named object is in `default` unless it is said otherwise.
    pub(super) fn has(&self, kind: &Kind, id: &Id) -> bool {
        let namespace = self.namespace.as_deref().or(self.name.as_ref().map(|_| "default"));
        id.folder == kind.folder
            && self.name.as_ref().is_none_or(|name| *name == id.name)
            && (!kind.is_namespaced || namespace.is_none_or(|namespace| namespace == id.namespace))
    }
}
