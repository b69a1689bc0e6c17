//! The `addons` list: its entries as they are written, and the rules that make each a valid `Addon`.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    error::{Fault, require},
    facts,
    parts::{List, Object, section},
    values::{LabelKey, LabelValue, Name, ObjectName, SourcePath, Span, Url, source_path},
};

const TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_RELEASE: usize = 53;

#[derive(Clone)]
pub struct Addon {
    /// Unique in the list.
    pub name: String,
    pub namespace: Option<String>,
    /// Bounds each of its waits.
    pub timeout: Duration,
    pub action: Action,
}

#[derive(Clone)]
pub enum Action {
    Helm(Helm),
    Manifests(Manifests),
    Kustomize(PathBuf),
    Secret(Secret),
    Patch(Patch),
    Remove(Remove),
    Restart(Restart),
    Wait(Wait),
}

#[derive(Clone)]
pub enum Wait {
    Object { api_version: Option<String>, kind: String, name: String, condition: Option<String> },
    Url(String),
}

impl Helm {
    /// Among a bundle's downloads.
    pub fn download_name(&self) -> String {
        json!([self.repository, self.chart, self.version]).to_string()
    }
}

impl Addon {
    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// The files and folders of the host that it reads.
    pub fn sources(&self) -> Vec<PathBuf> {
        let paths = |list: &List<SourcePath>| Vec::from_iter(list.0.iter().map(|path| path.0.clone()));
        match &self.action {
            Action::Helm(helm) => helm
                .is_local()
                .then(|| helm.chart.clone().into())
                .into_iter()
                .chain(paths(&helm.values_files))
                .collect(),
            Action::Manifests(manifests) => paths(&manifests.paths),
            Action::Kustomize(folder) => vec![folder.clone()],
            Action::Secret(secret) => secret.files.values().map(|path| path.0.clone()).collect(),
            Action::Patch(_) | Action::Remove(_) | Action::Restart(_) | Action::Wait(_) => Vec::new(),
        }
    }
}

/// Its values may be secret.
impl fmt::Debug for Addon {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "add-on {}", self.name)
    }
}

section!(required Entry {
    /// Unique. Also the default name of its release or Secret.
    name: ObjectName,
    /// Where it acts; by default `default`.
    namespace: Option<ObjectName>,
    /// Bounds each of its waits; by default 5m.
    timeout: Option<Span>,
    helm: Option<Helm>,
    manifests: Option<Manifests>,
    /// A Kustomization's folder.
    kustomize: Option<SourcePath>,
    secret: Option<Secret>,
    patch: Option<Patch>,
    remove: Option<Remove>,
    restart: Option<Restart>,
    wait: Option<WrittenWait>,
});

section!(required Helm {
    /// A folder or an archive, on the host or as in ./chart beside the config; an oci:// address, or a chart's name in `repository`.
    chart: String,
    repository: Option<String>,
    /// Required unless the chart is on the host.
    version: Option<String>,
    release: Option<String>,
    #[serde(default)]
    values_files: List<SourcePath>,
    /// These win over valuesFiles.
    values: Option<Object>,
});

section!(Manifests {
    /// Files and folders.
    paths: List<SourcePath>,
    objects: Vec<Object>,
});

section!(Secret {
    name: Option<String>,
    r#type: Option<String>,
    /// From the Secret's key to a host file.
    files: BTreeMap<String, SourcePath>,
    /// From the Secret's key to the name of a variable in the agent's environment.
    variables: BTreeMap<String, String>,
});

section!(required Patch {
    api_version: Option<String>,
    kind: String,
    name: String,
    #[serde(default)]
    r#type: PatchType,
    with: Object,
});

/// There is no JSON Patch, since applying one twice can differ from applying it once.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum PatchType {
    #[default]
    Strategic,
    Merge,
}

section!(Remove {
    api_version: Option<String>,
    /// By default every kind.
    kind: Option<String>,
    name: Option<String>,
    /// An object must have all of them.
    labels: BTreeMap<String, String>,
});

section!(required Restart {
    kind: Workload,
    name: String,
    /// Only its pods on this host.
    #[serde(default)]
    this_host: bool,
});

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
pub enum Workload {
    Deployment,
    DaemonSet,
    StatefulSet,
}

section!(WrittenWait {
    api_version: Option<String>,
    kind: Option<String>,
    name: Option<String>,
    /// A status condition that must be True, in place of the kind's own readiness.
    condition: Option<String>,
    /// In place of an object: must answer 2xx.
    url: Option<String>,
});

impl Helm {
    pub fn is_local(&self) -> bool {
        ['/', '.'].iter().any(|start| self.chart.starts_with(*start)) && self.repository.is_none()
    }
}

/// An object's apiVersion, kind and name.
pub fn identify(object: &Value) -> Result<(&str, &str, &str), String> {
    let field = |key: &str| {
        let text = object.pointer(&format!("/{}", key.replace('.', "/"))).and_then(Value::as_str);
        text.filter(|text| !text.is_empty()).ok_or(format!("the object has no {key}"))
    };
    let name = field("metadata.name")?;
    if !is_name(name) {
        return Err(format!("`{name}` cannot be an object's name"));
    }
    Ok((field("apiVersion")?, field("kind")?, name))
}

/// Whether it stays one part of a URL's path and one term of a selector.
fn is_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(|c: char| c.is_whitespace() || "/%?#,=!\\".contains(c))
}

/// Passes if the text makes a `T`.
fn is_a<T: TryFrom<String, Error = String>>(text: &str, path: &[&str]) -> Result<(), Fault> {
    T::try_from(text.into()).map(drop).map_err(|why| Fault::at(path, why))
}

fn check_name(name: &str) -> Result<(), Fault> {
    require!(is_name(name), ["name"], "expected an object's name, found `{name}`");
    Ok(())
}

pub(super) fn resolve(entries: &[Entry], has_pod_subnet: bool) -> Result<Vec<Addon>, Fault> {
    let known = Known { pod_subnet: has_pod_subnet };
    let mut addons: Vec<Addon> = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        let addon = known.addon(entry, &addons).map_err(|fault| fault.under(&["addons", &format!("[{index}]")]))?;
        addons.push(addon);
    }
    Ok(addons)
}

/// Which of the optional facts have a value.
struct Known {
    pod_subnet: bool,
}

impl Known {
    fn addon(&self, entry: &Entry, earlier: &[Addon]) -> Result<Addon, Fault> {
        let Entry { name: ObjectName(name), helm, manifests, kustomize, secret, patch, remove, restart, wait, .. } =
            entry;
        require!(earlier.iter().all(|other| other.name != *name), ["name"], "an earlier add-on is called `{name}` too");
        let timeout = entry.timeout.as_ref().map_or(TIMEOUT, |span| span.0);
        require!(!timeout.is_zero(), ["timeout"], "must be at least 1s");
        let actions = [
            ("helm", helm.as_ref().map(|chart| self.helm(chart, name))),
            ("manifests", manifests.as_ref().map(|sources| self.manifests(sources))),
            ("kustomize", kustomize.as_ref().map(|folder| Ok(Action::Kustomize(folder.0.clone())))),
            ("secret", secret.as_ref().map(self::secret)),
            ("patch", patch.as_ref().map(|patch| self.patch(patch))),
            ("remove", remove.as_ref().map(self::remove)),
            ("restart", restart.as_ref().map(|it| check_name(&it.name).map(|()| Action::Restart(it.clone())))),
            ("wait", wait.as_ref().map(|wait| self.wait(wait))),
        ];
        let keys = actions.each_ref().map(|(key, _)| *key).join(", ");
        let mut given = actions.into_iter().filter_map(|(key, action)| Some((key, action?)));
        let (key, action) = given.next().ok_or_else(|| Fault::at(&[], format!("does nothing; add one of {keys}")))?;
        if let Some((second, _)) = given.next() {
            return Err(Fault::at(&[second], format!("an entry does one thing, and this has `{key}`; make it two")));
        }
        let namespace = entry.namespace.as_ref().map(|namespace| namespace.0.clone());
        Ok(Addon { name: name.clone(), namespace, timeout, action: action.map_err(|fault| fault.under(&[key]))? })
    }

    fn facts_in(&self, template: &Value) -> Result<Value, Fault> {
        facts::fill_at(template, &|fact| match fact {
            facts::Fact::PodSubnet if !self.pod_subnet => {
                Err("${podSubnet} has no value; set networking.podSubnet".into())
            }
            // Fits wherever a host or a port does.
            _ => Ok(json!(1)),
        })
    }

    fn helm(&self, helm: &Helm, name: &str) -> Result<Action, Fault> {
        let Helm { chart, repository, version, release, .. } = helm;
        // Addresses go into helm's arguments.
        let has_login = |url: &str| url.split('/').nth(2).is_some_and(|host| host.contains('@'));
        let no_login = "must not hold a user or a password; use an OCI registry and `helm registry login`";
        if let Some(url) = repository {
            require!(
                !url.starts_with("oci://"),
                ["repository"],
                "put an oci:// address, with the chart's name, in `chart`"
            );
            is_a::<Url>(url, &["repository"])?;
            require!(!has_login(url), ["repository"], "{no_login}");
            require!(is_name(chart), ["chart"], "with `repository`, expected only the chart's name");
        } else if helm.is_local() {
            is_a::<SourcePath>(chart, &["chart"])?;
        } else {
            let expected =
                "expected a path that begins with / or ./, or an oci:// address; a chart's name needs `repository`";
            require!(chart.starts_with("oci://"), ["chart"], "{expected}");
            require!(!has_login(chart), ["chart"], "{no_login}");
        }
        if helm.is_local() {
            require!(version.is_none(), ["version"], "a chart on the host has its own version; remove this");
        } else {
            let is_given = version.as_ref().is_some_and(|version| !version.is_empty());
            require!(is_given, [], "`version` is required, so that every run installs the same chart");
        }
        let release = release.as_deref().unwrap_or(name);
        is_a::<ObjectName>(release, &["release"])?;
        require!(release.len() <= LONGEST_RELEASE, ["release"], "must be at most {LONGEST_RELEASE} characters");
        self.facts_in(&json!({"values": helm.values}))?;
        let on_host = source_path(chart).filter(|_| helm.is_local()).map(|path| path.to_string_lossy().into());
        Ok(Action::Helm(Helm { chart: on_host.unwrap_or(chart.clone()), ..helm.clone() }))
    }

    fn manifests(&self, sources: &Manifests) -> Result<Action, Fault> {
        require!(!(sources.paths.0.is_empty() && sources.objects.is_empty()), [], "needs `paths` or `objects`");
        self.facts_in(&json!({"objects": sources.objects}))?;
        for (index, object) in sources.objects.iter().enumerate() {
            identify(&json!(object)).map_err(|why| Fault::at(&["objects", &format!("[{index}]")], why))?;
        }
        Ok(Action::Manifests(sources.clone()))
    }

    fn patch(&self, patch: &Patch) -> Result<Action, Fault> {
        check_name(&patch.name)?;
        self.facts_in(&json!({"with": patch.with}))?;
        Ok(Action::Patch(patch.clone()))
    }

    fn wait(&self, wait: &WrittenWait) -> Result<Action, Fault> {
        match wait.clone() {
            WrittenWait { url: Some(url), api_version: None, kind: None, name: None, condition: None } => {
                is_a::<Url>(self.facts_in(&json!({"url": url}))?["url"].as_str().unwrap_or_default(), &["url"])?;
                Ok(Action::Wait(Wait::Url(url)))
            }
            WrittenWait { url: None, api_version, kind: Some(kind), name: Some(name), condition } => {
                check_name(&name)?;
                Ok(Action::Wait(Wait::Object { api_version, kind, name, condition }))
            }
            _ => Err(Fault::at(&[], "takes either `url`, or `kind` and `name`")),
        }
    }
}

fn secret(secret: &Secret) -> Result<Action, Fault> {
    require!(!(secret.files.is_empty() && secret.variables.is_empty()), [], "needs `files` or `variables`");
    secret.name.as_deref().map_or(Ok(()), check_name)?;
    let files = secret.files.keys().map(|key| ("files", key));
    for (source, key) in files.chain(secret.variables.keys().map(|key| ("variables", key))) {
        is_a::<Name>(key.trim_matches(['.', '_', '-']), &[source, key])?;
    }
    for (key, variable) in &secret.variables {
        require!(!secret.files.contains_key(key), ["variables", key], "this key is in `files` too");
        let is_variable = !variable.is_empty() && variable.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        require!(is_variable, ["variables", key], "expected a variable's name, without `$`");
    }
    Ok(Action::Secret(secret.clone()))
}

fn remove(remove: &Remove) -> Result<Action, Fault> {
    require!(
        remove.name.is_some() || !remove.labels.is_empty(),
        [],
        "would remove everything; give `name` or `labels`"
    );
    require!(remove.api_version.is_none() || remove.kind.is_some(), ["apiVersion"], "needs `kind`");
    remove.name.as_deref().map_or(Ok(()), check_name)?;
    for (key, value) in &remove.labels {
        is_a::<LabelKey>(key, &["labels", key])?;
        is_a::<LabelValue>(value, &["labels", key])?;
    }
    Ok(Action::Remove(remove.clone()))
}

#[cfg(test)]
mod tests {
    use crate::config::{Config, Settings, schema};

    #[test]
    fn a_mistake_gets_its_line_and_a_remedy() {
        for (entry, line, message) in [
            ("timeout: 1m", 4, "addons[0]: does nothing"),
            ("kustomize: /k\n    wait: {url: 'http://a'}", 6, "wait: an entry does one thing"),
            ("kustomize: /k\n  - name: a\n    kustomize: /k", 6, "addons[1].name: an earlier add-on"),
            ("hlem: {}", 5, "did you mean `helm`?"),
            ("helm: {chart: here}", 5, "a chart's name needs `repository`"),
            ("helm: {chart: c, repository: 'https://r'}", 5, "`version` is required"),
            ("helm: {chart: c, repository: 'https://me:hunter2@r', version: 1}", 5, "must not hold a user"),
            ("helm:\n      chart: /c\n      values:\n        a:\n          - ${apihost}", 9, "did you mean `apiHost`?"),
            ("helm: {chart: /c, values: {a: '${podSubnet}'}}", 5, "set networking.podSubnet"),
            ("manifests: {objects: [{kind: Pod}]}", 5, "objects[0]: the object has no metadata.name"),
            ("remove: {}", 5, "would remove everything"),
            ("remove: {kind: Pod, labels: {}}", 5, "would remove everything"),
            ("remove: {name: ''}", 5, "expected an object's name"),
            ("remove: {labels: {app: 'a,b'}}", 5, "labels.app: expected"),
            ("secret: {variables: {k: $hunter2}}", 5, "without `$`"),
            ("restart: {kind: Pod, name: p}", 5, "expected one of Deployment"),
            ("wait: {kind: Job}", 5, "either `url`, or `kind` and `name`"),
        ] {
            let text = format!("clusterName: c\nendpoint: e\naddons:\n  - name: a\n    {entry}\n");
            let error = Config::parse("f", text.as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with(&format!("f:{line}: ")) && error.contains(message), "{entry}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn the_examples_are_valid() {
        for example in [include_str!("../../examples/cilium.yaml"), include_str!("../../examples/flux.yaml")] {
            assert_eq!(Settings::for_tests(example, "cp1").addons.len(), example.matches("\n  - name: ").count());
        }
    }

    #[test]
    fn add_ons_neither_show_in_debug_nor_change_the_control_planes_digest() {
        let head = "clusterName: c\nendpoint: e\n";
        let with = Settings::for_tests(
            &format!("{head}addons: [{{name: a, helm: {{chart: /c, values: {{k: hunter2}}}}}}]"),
            "cp1",
        );
        assert!(!format!("{with:?}").contains("hunter2"));
        assert_eq!(with.shared_digest(), Settings::for_tests(head, "cp1").shared_digest());
    }

    #[test]
    fn every_key_is_documented() {
        let (schema, page) = (schema(), include_str!("../../docs/addons.md"));
        for (key, action) in schema["properties"]["addons"]["items"]["properties"].as_object().unwrap() {
            for key in action["properties"].as_object().into_iter().flat_map(|keys| keys.keys()).chain([key]) {
                assert!(page.contains(&format!("`{key}`")), "docs/addons.md lacks {key}");
            }
        }
    }
}
