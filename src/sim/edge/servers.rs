//! Requests to etcd and to the API server.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use http::{Method, StatusCode};
use serde_json::Value;
use tokio::time::sleep;

use super::{Edge, network::REFUSED};
use crate::{
    base::within,
    cluster::{Answer, Api, Credentials},
    etcd::{
        data::{self, Data},
        lock,
        request::{Reply, Request},
        snapshot,
        survey::Sighting,
    },
    host::Host,
    sim::{
        clients::{Client, TOKEN_REVIEWS},
        disk,
        world::{World, with},
    },
};

impl Edge {
    // etcd

    /// Waits for the member to be able to answer, as a request does.
    pub(in crate::sim) async fn await_member<T>(
        self,
        url: &str,
        limit: Duration,
        answer: impl Fn(&World, usize) -> Option<T>,
    ) -> Result<T> {
        let waiting = async {
            loop {
                let (machine, _) = self.dial(url).await?;
                if let Some(found) = with(|world| answer(world, machine).filter(|_| !world.is_stalled(machine))) {
                    return anyhow::Ok(found);
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        within(limit, waiting).await
    }

    pub async fn sight(self, url: &str, patience: Duration) -> Result<Sighting> {
        let at_once = |world: &World, machine| {
            world.sighting(machine, url).filter(|it| it.member.learner || it.member.is_serving())
        };
        match self.await_member(url, patience, at_once).await {
            Err(error) if error.to_string() != REFUSED => {
                self.await_member(url, Duration::from_millis(700), |world, machine| world.sighting(machine, url)).await
            }
            answered => answered,
        }
    }

    pub async fn etcd_call(self, url: &str, certificate: &[u8], request: &Request) -> Result<Reply> {
        let serving =
            |world: &World, machine| Some((machine, world.serving(machine).and(world.machines[machine].member)?));
        let (machine, member) = self.await_member(url, request.limit().min(Duration::from_secs(10)), serving).await?;
        ensure!(with(|world| world.etcd_accepts(machine, certificate)), "tls: unknown certificate authority");
        let reply = with(|world| world.serve(member, request))?;
        match request {
            Request::Hash(_)
            | Request::Get(_)
            | Request::List(_)
            | Request::Page { .. }
            | Request::RenewLease(_)
            | Request::ListRoles => {}
            Request::GrantLease { .. } | Request::RevokeLease(_) | Request::AddRole(_) | Request::DeleteRole(_) => {
                self.effect(false)
            }
            Request::Put { key, .. } => self.effect(key != lock::KEY && reply == Reply::Done),
            _ => self.effect(true),
        }
        Ok(reply)
    }

    pub async fn save_snapshot(self, url: &str, path: &Path) -> Result<snapshot::Digest> {
        let member = |world: &World, machine: usize| world.machines[machine].member;
        let member = self.await_member(url, Duration::from_secs(5), member).await?;
        let log = with(|world| world.copy_of(member));
        with(|world| world.runs[self.0].snapshot = Some((member.cluster, log.last_write())));
        self.sync_content()?;
        disk::write_snapshot(path, &log)
    }

    pub fn replay(self, data_dir: &Path, snapshot: &Path) -> Result<()> {
        let Data::Of(owner) = data::inspect(&Host::open(data_dir)?, Path::new("/"))? else { bail!("there is no log") };
        snapshot::revision(data::database(data_dir))?;
        disk::write_snapshot(snapshot, &with(|world| world.copy_of(owner))).map(drop)
    }

    // Kubernetes

    pub fn api(self, url: &str, credentials: &Credentials) -> Result<Api> {
        let certificate = match credentials {
            Credentials::Certificate(own) | Credentials::Probe(own) => Some(own.cert.clone()),
            _ => None,
        };
        Ok(Api::detached(url, certificate))
    }

    pub async fn api_request(
        self,
        url: &str,
        client: Client<'_>,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Answer> {
        let (machine, port) = self.dial(url).await.map_err(|error| anyhow!("{url}: {error}"))?;
        let (status, answer) = with(|world| match world.api_server_accepts(machine, client) {
            true => world.answer(machine, port, method, path, body),
            false => (StatusCode::UNAUTHORIZED, Value::Null),
        });
        if method != Method::GET
            && status.is_success()
            && !path.ends_with("/events")
            && !path.ends_with("dryRun=All")
            && !path.ends_with("/token")
            && path != TOKEN_REVIEWS
        {
            self.effect(true);
        }
        let time = with(|world| world.clock(machine));
        let date = jiff::fmt::rfc2822::DateTimePrinter::new().timestamp_to_rfc9110_string(&time).ok();
        Ok(Answer { status, date, body: answer.to_string().into() })
    }
}
