//! Which objects a command is about.

use anyhow::Result;

use super::{
    Archive, Id,
    encoding::Encoding,
    kinds::{self, CRDS, Kind},
};
use crate::{base::Usage, cluster::escape};

/// For a kind that is named without its group, and so may well be a mistyped one.
const SPANS_TO_GUESS_IN: usize = 2;

/// As it was typed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Asked {
    kinds: Vec<String>,
    name: Option<String>,
    namespace: Option<String>,
}

/// What is left empty is not restricted.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub kinds: Vec<Kind>,
    pub name: Option<String>,
    pub namespace: Option<String>,
}

impl Asked {
    /// `KIND/NAME`, `KIND NAME`, `KIND,KIND` or nothing.
    pub fn parse(words: &[String], namespace: Option<String>) -> Result<Self, Usage> {
        let text = Vec::from_iter(words.iter().map(|word| word.trim())).join("/");
        let (kinds, name) = text.split_once('/').map_or((&*text, None), |(kinds, name)| (kinds, Some(name)));
        let kinds = Vec::from_iter(kinds.split(',').filter(|_| !text.is_empty()).map(|it| it.trim().to_lowercase()));
        let is_name = |name: &str| !name.is_empty() && !name.contains('/');
        if kinds.iter().any(String::is_empty) || name.is_some_and(|name| !is_name(name) || kinds.len() > 1) {
            return Err(Usage(format!("cannot read `{}`; expected one KIND/NAME, as in deploy/web", words.join(" "))));
        }
        if namespace.as_deref().is_some_and(|name| !is_name(name.trim())) {
            return Err(Usage("--namespace expects the name of one namespace".into()));
        }
        Ok(Self { kinds, name: name.map(String::from), namespace: namespace.map(|name| name.trim().into()) })
    }

    pub fn has_name(&self) -> bool {
        self.name.is_some()
    }
}

impl Scope {
    /// The one object that is named. As for kubectl, the namespace is `default` unless it is given.
    pub fn object(&self) -> Option<Id> {
        let (kind, name) = self.kinds.first().zip(self.name.as_ref())?;
        let namespace = if kind.is_namespaced { self.namespace.as_deref().unwrap_or("default") } else { "" };
        Some(Id::new(&kind.folder, namespace, name))
    }

    pub fn has(&self, id: &Id) -> bool {
        let is_kind = self.kinds.is_empty() || self.kinds.iter().any(|kind| kind.folder == id.folder);
        let is_there =
            |namespace: &String| *namespace == id.namespace || (id.home().is_none() && !self.kinds.is_empty());
        is_kind && self.name.iter().all(|name| *name == id.name) && self.namespace.iter().all(is_there)
    }

    /// Also with what a named Namespace or CRD contains. Leases and Events change all the time, so they must be named.
    pub fn covers(&self, id: &Id) -> bool {
        let is_noise = matches!(&*id.folder, "leases" | "events");
        match self.has(id) {
            true => !is_noise || !self.kinds.is_empty(),
            false => !is_noise && self.object().is_some_and(|named| named.contains(id)),
        }
    }
}

impl Archive {
    pub async fn scope(&self, asked: &Asked) -> Result<Scope> {
        let mut scope = Scope { kinds: Vec::new(), name: asked.name.clone(), namespace: asked.namespace.clone() };
        for text in &asked.kinds {
            scope.kinds.push(match kinds::built_in().iter().find(|kind| kind.is_spelt(text)) {
                Some(kind) => kind.clone(),
                None => self.custom_kind(text).await?,
            });
        }
        Ok(scope)
    }

    /// Its CRD may be gone.
    async fn custom_kind(&self, text: &str) -> Result<Kind> {
        if let Some(api) = &self.api
            && let Ok(crd) =
                api.text(&format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{}", escape(text))).await
            && let Some(kind) = Kind::defined_by(crd.as_bytes())
        {
            return Ok(kind);
        }
        let mut found = self.existing_kinds(text).await.unwrap_or_default();
        if let Some(kind) = only_kind(text, &mut found)? {
            return Ok(kind);
        }
        for span in self.spans.iter().take(if text.contains('.') { usize::MAX } else { SPANS_TO_GUESS_IN }) {
            let mut consider = |crd: Option<Vec<u8>>| {
                let kind = crd.and_then(|crd| Kind::defined_by(&crd)).filter(|kind| kind.is_spelt(text));
                found.extend(kind.filter(|kind| found.iter().all(|known| known.folder != kind.folder)));
            };
            let base = self.state(&span.at(span.start())).await?;
            base.collect(|id, stored| (id.folder == CRDS).then(|| consider(base.encoding.plain(&stored))))?;
            self.read_backwards(&span.base, span.start().revision + 1..=span.end.revision, |encoding, revision| {
                let crds =
                    revision.changes.iter().filter(|it| encoding.id(&it.key).is_some_and(|id| id.folder == CRDS));
                crds.for_each(|stored| consider(encoding.plain(stored)));
                true
            })
            .await?;
            if let Some(kind) = only_kind(text, &mut found)? {
                return Ok(kind);
            }
        }
        Err(Usage(format!(
            "no kind is called `{text}`; check the spelling, and write a custom one with its group, as in tills.lab.test"
        ))
        .into())
    }

    /// Those that are spelt so, and whose CRDs exist today. That needs no backup.
    async fn existing_kinds(&self, text: &str) -> Result<Vec<Kind>> {
        let (encoding, mut found) = (Encoding::of_host(self.session.host())?, Vec::new());
        if let Some(member) = self.member_for(&self.spans[0].base) {
            let kind = |stored| Kind::defined_by(&encoding.plain(&stored)?).filter(|kind| kind.is_spelt(text));
            member.read(&encoding, CRDS, |_, stored| found.extend(kind(stored))).await?;
        }
        Ok(found)
    }
}

fn only_kind(text: &str, found: &mut Vec<Kind>) -> Result<Option<Kind>, Usage> {
    if found.len() > 1 {
        let names = Vec::from_iter(found.iter().map(|kind| format!("{}.{}", kind.names.plural, kind.group)));
        return Err(Usage(format!("`{text}` can mean {}; write one of those", names.join(" or "))));
    }
    Ok(found.pop())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scope(words: &str, namespace: Option<&str>) -> Result<Scope, Usage> {
        let asked = Asked::parse(&shlex::split(words).unwrap(), namespace.map(String::from))?;
        let find = |text: &String| kinds::built_in().iter().find(|kind| kind.is_spelt(text)).unwrap().clone();
        Ok(Scope { kinds: asked.kinds.iter().map(find).collect(), name: asked.name, namespace: asked.namespace })
    }

    #[test]
    fn each_way_to_ask_covers_its_objects() {
        let keys =
            ["namespaces/shop", "pods/shop/web", "pods/other/web", "secrets/shop/web", "leases/shop/a", "minions/a"];
        for (words, namespace, expected) in [
            ("", None, "yyyy-y"),
            ("", Some("shop"), "-y-y--"),
            ("ns/shop", None, "yy-y--"),
            ("Namespace shop", Some("other"), "yy-y--"),
            ("po/web", None, "-yy---"),
            ("' pods/web '", Some("other"), "--y---"),
            ("leases,no", Some("shop"), "----yy"),
        ] {
            let scope = scope(words, namespace).unwrap();
            let found = keys.map(|key| if scope.covers(&Id::parse(key).unwrap()) { 'y' } else { '-' });
            assert_eq!(String::from_iter(found), expected, "{words}");
        }
        assert_eq!(scope("po/web", None).unwrap().object(), Id::parse("pods/default/web"));
        for words in ["po/", "/web", "po/a/b", "po/a po/b", "po,cm/web", "po,,cm"] {
            assert!(scope(words, None).is_err(), "{words}");
        }
    }
}
