//! The requests to the receivers. A URL may be a secret, so only its host is ever shown or stored.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    alerts::{Event, News},
    board::Board,
};
use crate::{
    base::{clock, secrets::Secrets, task},
    config::{List, Settings, sha256, values::Url},
    host::download,
};

pub const REPEAT: Duration = Duration::from_secs(60);
pub const RETRY: Duration = Duration::from_secs(10);
const ANSWER: Duration = Duration::from_secs(10);
/// For each receiver. The oldest are dropped.
const MOST_WAITING: usize = 200;
/// An alert must not seem resolved because its whole cluster has died.
const FIRES_FOR: Duration = Duration::from_hours(7 * 24);
const REPAIR_SHOWS_FOR: Duration = Duration::from_mins(15);
const ALERTS: &str = "/api/v2/alerts";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Alertmanager,
    Webhook,
    Heartbeat,
}

pub struct Receiver {
    kind: Kind,
    url: String,
}

impl Receiver {
    pub fn all(settings: &Settings) -> Vec<Self> {
        let Some(notify) = &settings.notify else { return Vec::new() };
        let lists: [(Kind, &List<Url>); 3] = [
            (Kind::Alertmanager, &notify.alertmanager),
            (Kind::Webhook, &notify.webhook),
            (Kind::Heartbeat, &notify.heartbeat),
        ];
        lists.into_iter().flat_map(|(kind, urls)| urls.0.iter().map(move |url| Self::new(kind, &url.0))).collect()
    }

    fn new(kind: Kind, url: &str) -> Self {
        let (place, query) = url.split_at(url.find('?').unwrap_or(url.len()));
        let base = place.trim_end_matches('/').trim_end_matches(ALERTS);
        Self { kind, url: if kind == Kind::Alertmanager { format!("{base}{ALERTS}{query}") } else { url.into() } }
    }

    fn id(&self) -> String {
        sha256(self.url.as_bytes())
    }

    pub fn title(&self) -> String {
        let kind = match self.kind {
            Kind::Alertmanager => "the Alertmanager",
            Kind::Webhook => "the webhook",
            Kind::Heartbeat => "the heartbeat's receiver",
        };
        format!("{kind} at {}", crate::etcd::members::url_host(&self.url).unwrap_or_default())
    }

    pub async fn tell(&self, event: &Event) -> Result<()> {
        let body = if self.kind == Kind::Alertmanager { json!([for_alertmanager(event)]) } else { for_webhook(event) };
        self.send(Some(body)).await
    }

    /// Alertmanager forgets its alerts when it restarts.
    pub fn has_reminder(&self, board: &Board, is_all_well: bool) -> bool {
        match self.kind {
            Kind::Alertmanager => !board.open.is_empty(),
            Kind::Webhook => false,
            Kind::Heartbeat => is_all_well,
        }
    }

    pub async fn remind(&self, board: &Board) -> Result<()> {
        let open = board.open.values().map(|alert| for_alertmanager(&Event::new(News::Firing, alert.clone())));
        self.send((self.kind == Kind::Alertmanager).then(|| open.collect())).await
    }

    async fn send(&self, body: Option<Value>) -> Result<()> {
        let (url, mut redactor) = (self.url.clone(), Secrets::default());
        redactor.learn(&url);
        let request = move || {
            let client = download::client(&url)?;
            // A POST that is redirected would arrive as a GET, with no text.
            let status = match body {
                Some(body) => {
                    let request = client.post(&url).config().timeout_global(Some(ANSWER)).max_redirects(0).build();
                    request.content_type("application/json").send(body.to_string())?.status()
                }
                None => client.get(&url).config().timeout_global(Some(ANSWER)).build().call()?.status(),
            };
            anyhow::ensure!(status.is_success(), "it has answered {status}");
            Ok(())
        };
        task::blocking(request).await?.map_err(|error| anyhow!(redactor.scrub(&format!("{error:#}"))))
    }
}

fn for_alertmanager(event: &Event) -> Value {
    let alert = &event.alert;
    let (name, severity, end) = match event.status {
        News::Firing => ("ControlPlaneFault", "critical", clock::now() + FIRES_FOR),
        News::Resolved => ("ControlPlaneFault", "critical", event.time.max(alert.since)),
        News::Repaired => ("ControlPlaneRepair", "info", clock::now() + REPAIR_SHOWS_FOR),
        News::RepairFailed => ("ControlPlaneRepair", "warning", clock::now() + REPAIR_SHOWS_FOR),
    };
    json!({
        "labels": {"alertname": name, "severity": severity, "cluster": alert.cluster, "subject": alert.subject},
        "annotations": {
            "summary": event.headline(), "kind": alert.kind, "remedy": alert.remedy,
            "description": Vec::from_iter([&alert.problem].into_iter().chain(&alert.effects).cloned()).join("\n"),
        },
        "startsAt": alert.since, "endsAt": end,
    })
}

/// Slack and its like show `text`, and would take `<!channel>` in it for a command.
fn for_webhook(event: &Event) -> Value {
    let remedy = if event.status == News::Resolved { String::new() } else { format!("\n{}", event.alert.remedy) };
    let text = format!("{}{remedy}", event.headline()).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut body = json!(event);
    (body["version"], body["text"]) = (1.into(), text.into());
    body
}

/// What each receiver has yet to get, by a hash of its URL.
#[derive(Default, Serialize, Deserialize)]
pub struct Outbox(BTreeMap<String, VecDeque<Event>>);

impl Outbox {
    pub fn add(&mut self, receivers: &[Receiver], event: &Event) {
        for receiver in receivers.iter().filter(|it| it.kind != Kind::Heartbeat) {
            let waiting = self.0.entry(receiver.id()).or_default();
            waiting.push_back(event.clone());
            // Not the first, which may be on its way.
            if waiting.len() > MOST_WAITING {
                waiting.remove(1);
            }
        }
    }

    pub fn next(&self, receiver: &Receiver) -> Option<Event> {
        self.0.get(&receiver.id())?.front().cloned()
    }

    pub fn remove_next(&mut self, receiver: &Receiver) {
        self.0.get_mut(&receiver.id()).and_then(VecDeque::pop_front);
    }

    pub fn keep_only(&mut self, receivers: &[Receiver]) {
        self.0.retain(|id, _| receivers.iter().any(|it| it.id() == *id));
    }
}

#[cfg(test)]
mod tests {
    use super::{super::alerts::Alert, *};

    #[test]
    fn an_alertmanager_is_named_by_its_base_or_its_api() {
        for url in ["http://a:9093", "http://a:9093/", "http://a:9093/api/v2/alerts"] {
            assert_eq!(Receiver::new(Kind::Alertmanager, url).url, "http://a:9093/api/v2/alerts");
        }
    }

    #[tokio::test]
    async fn text_stays_text_and_no_secret_of_a_url_is_shown_or_stored() {
        let event = Event::new(News::Firing, Alert { problem: "<!channel> \"a\"".into(), ..Alert::default() });
        assert!(for_webhook(&event)["text"].as_str().unwrap().contains("&lt;!channel&gt; \"a\""));

        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://me:hunter2@{}/hunter2?key=hunter2", listener.local_addr().unwrap());
        std::thread::spawn(move || drop(listener.accept()));
        let (receivers, mut outbox) = ([Receiver::new(Kind::Webhook, &url)], Outbox::default());
        outbox.add(&receivers, &event);
        let said =
            format!("{} {:#} {}", receivers[0].title(), receivers[0].tell(&event).await.unwrap_err(), json!(outbox));
        assert!(said.contains("127.0.0.1") && !said.contains("hunter2"), "{said}");
    }
}
