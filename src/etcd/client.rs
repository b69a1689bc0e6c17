//! Calls to etcd. Each goes to one member: a balanced client would hide which of them answered.

use std::{
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Certificate, Client, CompactionOptions, Compare, CompareOp, ConnectOptions,
    DeleteOptions, GetOptions, Identity, MemberAddOptions, PutOptions, TlsOptions, Txn, TxnOp,
};
use secrecy::ExposeSecret;

use super::{
    request::{Condition, Reply, Request, Stored},
    snapshot,
};
use crate::{
    base::{Meter, Unit, simulated, within},
    pki,
};

const LARGEST_PAGE: usize = 12 << 20;
/// Enough for the name of an encryption key.
const VALUE_START: usize = 256;
const STREAM_START: Duration = Duration::from_secs(5);

/// Credentials for a cluster's members.
#[derive(Clone)]
pub struct Etcd {
    pub(super) identity: Arc<pki::Identity>,
    /// For a caller that asks one member several times a second.
    pub(super) kept: Option<Arc<Mutex<Option<Client>>>>,
}

/// The gRPC message and its root cause, without the library's framing.
pub(super) fn plain(error: etcd_client::Error) -> anyhow::Error {
    match error {
        etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(&status) {
            Some(source) => anyhow!("{}", anyhow::Chain::new(source).last().unwrap_or(source)),
            None => anyhow!("{}", status.message()),
        },
        other => other.into(),
    }
}

impl Etcd {
    pub fn new(identity: &pki::Identity) -> Self {
        Self { identity: identity.clone().into(), kept: None }
    }

    pub(super) fn tls(&self) -> TlsOptions {
        let pki::Identity { ca, cert, key } = &*self.identity;
        TlsOptions::new()
            .ca_certificate(Certificate::from_pem(ca))
            .identity(Identity::from_pem(cert, key.expose_secret()))
    }

    /// Runs `request` on a connection to the member at `url`.
    pub(super) async fn ask<T, F: Future<Output = Result<T, etcd_client::Error>>>(
        &self,
        url: &str,
        limit: Duration,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T> {
        let options = ConnectOptions::new().with_connect_timeout(Duration::from_secs(2)).with_tls(self.tls());
        // Boxed, or a caller that makes several requests at once would overflow its stack.
        let exchange = Box::pin(async {
            let kept = || self.kept.as_ref().and_then(|kept| kept.lock().ok());
            let client = match kept().and_then(|mut kept| kept.take()) {
                Some(client) => client,
                None => Client::connect([url], Some(options)).await.map_err(plain)?,
            };
            let answer = request(client.clone()).await.map_err(plain)?;
            kept().into_iter().for_each(|mut kept| *kept = Some(client.clone()));
            Ok::<_, anyhow::Error>(answer)
        });
        within(limit, exchange).await
    }

    /// Streams a member's snapshot into a file, checking its digest on the way.
    pub async fn save_snapshot(&self, url: &str, path: &Path) -> Result<snapshot::Digest> {
        simulated!(save_snapshot(url, path).await);
        let open = |mut client: Client| async move { client.snapshot().await.map(|stream| (stream, client)) };
        let (mut stream, _connection) = self.ask(url, STREAM_START, open).await?;
        let mut writer = snapshot::Writer::create(path)?;
        let broken = || format!("the snapshot stream from {url} broke");
        let (mut meter, mut saved) = (Meter::new("saving etcd's snapshot", Unit::Bytes), 0);
        while let Some(part) = within(Duration::from_secs(30), async { stream.message().await.map_err(plain) })
            .await
            .with_context(broken)?
        {
            writer.write(part.blob())?;
            saved += part.blob().len() as u64;
            meter.set(saved, saved.saturating_add(part.remaining_bytes()));
        }
        writer.finish()
    }

    /// Sends a request to the member at `url`.
    #[tracing::instrument(name = "etcd", level = "debug", skip(self))]
    pub async fn call(&self, url: &str, request: &Request) -> Result<Reply> {
        simulated!(etcd_call(url, &self.identity.cert, request).await);
        self.ask(url, request.limit(), |client| send(client, request)).await
    }
}

async fn send(mut client: Client, request: &Request) -> Result<Reply, etcd_client::Error> {
    match request {
        Request::Get(key) => {
            let answer = client.get(key.as_str(), None).await?;
            let stored = answer.kvs().first().map(|kv| Stored { value: kv.value().into(), lease: kv.lease() });
            return Ok(Reply::Value(stored));
        }
        Request::List(prefix) => {
            let answer = client.get(prefix.as_str(), Some(GetOptions::new().with_prefix())).await?;
            return Ok(Reply::Values(answer.kvs().iter().map(|kv| kv.value().into()).collect()));
        }
        Request::Page { from, end, limit } => {
            let options = GetOptions::new().with_range(end.as_str()).with_limit(*limit);
            let answer =
                client.kv_client().max_decoding_message_size(LARGEST_PAGE).get(from.as_str(), Some(options)).await?;
            let pair = |kv: &etcd_client::KeyValue| {
                (String::from_utf8_lossy(kv.key()).into(), kv.value().iter().copied().take(VALUE_START).collect())
            };
            return Ok(Reply::Page(answer.kvs().iter().map(pair).collect()));
        }
        Request::Put { key, stored, only_if } => {
            let compare = only_if.as_ref().map(|condition| match condition {
                Condition::Absent => Compare::version(key.as_str(), CompareOp::Equal, 0),
                Condition::Holds(value) => Compare::value(key.as_str(), CompareOp::Equal, value.clone()),
                Condition::Leased { key, lease } => Compare::lease(key.as_str(), CompareOp::Equal, *lease),
            });
            let options = PutOptions::new().with_lease(stored.lease);
            let put = TxnOp::put(key.as_str(), stored.value.clone(), Some(options));
            if !client.txn(Txn::new().when(Vec::from_iter(compare)).and_then([put])).await?.succeeded() {
                return Ok(Reply::Rejected);
            }
        }
        Request::Delete(key) => _ = client.delete(key.as_str(), None).await?,
        Request::DeletePrefix(prefix) => {
            client.delete(prefix.as_str(), Some(DeleteOptions::new().with_prefix())).await?;
        }
        Request::GrantLease { seconds } => return Ok(Reply::Lease(client.lease_grant(*seconds, None).await?.id())),
        Request::RenewLease(lease) => match client.lease_keep_alive(*lease).await {
            Err(etcd_client::Error::LeaseKeepAliveError(why)) if why == "lease not found" => {
                return Ok(Reply::Rejected);
            }
            other => _ = other?,
        },
        Request::RevokeLease(lease) => _ = client.lease_revoke(*lease).await?,
        Request::AddLearner { peer_url } => {
            client.member_add([peer_url.as_str()], Some(MemberAddOptions::new().with_is_learner())).await?;
        }
        Request::Promote(id) => _ = client.member_promote(*id).await?,
        Request::RemoveMember(id) => _ = client.member_remove(*id).await?,
        Request::MoveLeader(id) => _ = client.move_leader(*id).await?,
        Request::Compact(revision) => {
            client.compact(*revision, Some(CompactionOptions::new().with_physical())).await?;
        }
        Request::Defragment => _ = client.defragment().await?,
        Request::Hash(revision) => {
            let answer = client.hash_kv(*revision).await?;
            return Ok(Reply::Hash { hash: answer.hash(), compacted: answer.compact_version() });
        }
        Request::Disarm(alarm) => {
            let mut options = AlarmOptions::new();
            options.with_member(alarm.member);
            let kind = if alarm.is_corruption { AlarmType::Corrupt } else { AlarmType::Nospace };
            client.alarm(AlarmAction::Deactivate, kind, Some(options)).await?;
        }
        Request::AddRole(name) => done_already(client.role_add(name).await, "role name already exists")?,
        Request::DeleteRole(name) => done_already(client.role_delete(name).await, "role name not found")?,
        Request::ListRoles => return Ok(Reply::Roles(client.role_list().await?.roles().into())),
    }
    Ok(Reply::Done)
}

/// Takes the error with those words for a success.
fn done_already<T>(result: Result<T, etcd_client::Error>, words: &str) -> Result<(), etcd_client::Error> {
    match result {
        Err(error) if !error.to_string().contains(words) => Err(error),
        _ => Ok(()),
    }
}
