//! After a leak: what was created while the old credentials worked. No rotation takes it away.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    base::{first_line, retry, task},
    cluster::Api,
    driver::{Recovery, Step, Work},
    etcd::{Member, records::Record},
    fleet::{
        Session,
        rotation::{Progress, Purpose, id_of},
    },
    node::audit::{self, Act},
    pki::Phase,
};

/// The kinds that give access or run code. They are read from the cluster itself, since a thief can take the name of a
/// component in the audit log, or write to etcd directly.
const LASTING: [&str; 13] = [
    "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings",
    "/apis/rbac.authorization.k8s.io/v1/rolebindings",
    "/apis/certificates.k8s.io/v1/certificatesigningrequests",
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
    "/apis/apps/v1/daemonsets",
    "/apis/apps/v1/deployments",
    "/apis/apps/v1/statefulsets",
    "/apis/batch/v1/cronjobs",
    "/apis/batch/v1/jobs",
    "/api/v1/nodes",
    "/api/v1/pods",
    "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token",
];
/// The API server makes its own bindings within this time of a cluster's first start.
const FIRST_START: SignedDuration = SignedDuration::from_secs(30);

/// One host's part. Named after its member.
#[derive(Serialize, Deserialize)]
struct AuditedActs {
    rotation: String,
    acts: Vec<Act>,
    shortfall: Option<String>,
}

impl Record for AuditedActs {
    const KIND: &str = "audited-acts";
}

#[derive(Debug, Serialize)]
pub struct Review {
    pub since: Timestamp,
    /// Oldest first.
    pub acts: Vec<Act>,
    pub unchecked: Vec<String>,
}

/// For a host that has just dropped the old keys, so that its log has all that they have done there.
pub fn record_audit_log(progress: &Progress, own: &Member) -> Option<Step> {
    let (Purpose::Leak { since, .. }, Phase::Finish) = (progress.purpose(), progress.rotation.phase) else {
        return None;
    };
    let (rotation, member) = (progress.rotation.id.clone(), id_of(own));
    let description = "find in the audit log what was written while the old keys worked";
    Some(Step::new("review-audit-log", description, Recovery::Keep, async move |Work { session, .. }| {
        let host = session.host().clone();
        let read = task::blocking(move || audit::acts(&host, since)).await?;
        let (acts, shortfall) = read.unwrap_or_else(|error| (Vec::new(), Some(first_line(&error))));
        let record = AuditedActs { rotation: rotation.clone(), acts, shortfall };
        retry("etcd to accept the record", async || session.store().await?.put(&member, &record).await).await
    }))
}

fn created(object: &Value) -> Option<Timestamp> {
    object["metadata"]["creationTimestamp"].as_str()?.parse().ok()
}

/// Without those that have an owner, and the API server's own.
async fn created_objects(api: &Api, path: &str, since: Timestamp, founded: Timestamp) -> Result<Vec<Act>> {
    let resource = path.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    let part = |object: Value| {
        let (metadata, time) = (&object["metadata"], created(&object).filter(|time| *time >= since)?);
        let is_default = metadata["labels"]["kubernetes.io/bootstrapping"].is_string() && time < founded + FIRST_START;
        let text = |value: &Value| value.as_str().map(String::from);
        (!is_default && metadata["ownerReferences"].is_null()).then(|| Act {
            time,
            verb: "created".into(),
            resource: resource.into(),
            namespace: text(&metadata["namespace"]).unwrap_or_default(),
            name: text(&metadata["name"]).unwrap_or_default(),
            user: text(&object["spec"]["username"]),
            source: None,
        })
    };
    Ok(api.list_parts(path, part).await?.into_iter().flatten().collect())
}

impl Review {
    pub async fn gather(session: &Session, progress: &Progress, since: Timestamp) -> Result<Self> {
        let (cluster, api) = (session.held_cluster().await?, session.any_api().await?);
        let mut review = Self { since, acts: Vec::new(), unchecked: Vec::new() };
        for member in &cluster.members {
            let record = session.etcd()?.store(&cluster).get::<AuditedActs>(&id_of(member)).await?;
            let shortfall = match record.filter(|it| it.rotation == progress.rotation.id) {
                Some(record) => {
                    review.acts.extend(record.acts);
                    record.shortfall
                }
                None => Some("that host has not read it".into()),
            };
            review.unchecked.extend(shortfall.map(|why| format!("the audit log of {}: {why}", member.label())));
        }
        let founded = api.get("/api/v1/namespaces/kube-system").await?.as_ref().and_then(created).unwrap_or_default();
        for path in LASTING {
            match created_objects(&api, path, since, founded).await {
                Ok(found) => found.into_iter().for_each(|act| review.add_unless_logged(act)),
                Err(error) => review.unchecked.push(format!("{path}: {}", first_line(&error))),
            }
        }
        review.acts.sort_by_key(|act| act.time);
        Ok(review)
    }

    fn add_unless_logged(&mut self, act: Act) {
        let is_same = |it: &Act| {
            (&it.verb, &it.resource, &it.namespace, &it.name) == (&act.verb, &act.resource, &act.namespace, &act.name)
        };
        if !self.acts.iter().any(is_same) {
            self.acts.push(act);
        }
    }

    pub fn text(&self) -> String {
        let line = |act: &Act| {
            let parts = [(" -n ", Some(&act.namespace)), (" by ", act.user.as_ref()), (" from ", act.source.as_ref())];
            let details =
                parts.iter().filter_map(|(word, text)| Some(format!("{word}{}", text.filter(|it| !it.is_empty())?)));
            let line =
                format!("{:.0}  {} {} {}{}", act.time, act.verb, act.resource, act.name, String::from_iter(details));
            // The thief has chosen these names.
            format!("\n  {}", line.escape_debug())
        };
        let head = match self.acts.len() {
            0 => format!("Nothing was found that the old credentials have created since {:.0}.", self.since),
            _ => {
                format!(
                    "Since {:.0}, the old credentials could have done this. Undo anything that you do not recognize:",
                    self.since
                )
            }
        };
        let unchecked = self.unchecked.iter().map(|it| format!("\nNot checked: {it}"));
        head + &String::from_iter(self.acts.iter().map(line).chain(unchecked))
    }
}
