//! A connection to one API server, or to the endpoint in front of them.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, StatusCode};
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    base::{clock, simulated, within},
    config::{Endpoint, Version, yaml},
    pki,
};

const REQUEST: Duration = Duration::from_secs(10);
const PAGE: usize = 200;
const MANAGER: &str = "controlplane-agent";

pub enum Credentials<'a> {
    Certificate(&'a pki::Identity),
    Token {
        ca: &'a [u8],
        token: &'a str,
    },
    /// Verifies the server, and shows nothing.
    Anonymous {
        ca: &'a [u8],
    },
    /// Trusts anybody: only for asking what is public and checked by other means.
    Unverified,
    /// Trusts anybody, and shows a certificate that should be refused.
    Probe(&'a pki::Identity),
}

#[derive(Clone)]
pub struct Api {
    client: kube::Client,
    url: String,
    /// Of each request.
    limit: Duration,
    headers: &'static [(&'static str, &'static str)],
    /// What the simulator's servers see in place of a TLS handshake.
    #[cfg(test)]
    certificate: Option<Vec<u8>>,
}

impl fmt::Debug for Api {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.url)
    }
}

pub struct Answer {
    pub status: StatusCode,
    pub date: Option<String>,
    pub body: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("{request}: {status}: {complaint}")]
struct Rejected {
    request: String,
    status: StatusCode,
    complaint: String,
}

/// Whether a server gave this answer. The error's text cannot tell: an address may hold the same digits.
pub fn answered(error: &anyhow::Error, status: StatusCode) -> bool {
    error.downcast_ref::<Rejected>().is_some_and(|rejected| rejected.status == status)
}

/// The server's own words, if it has answered.
pub fn complaint_in(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Rejected>().map(|rejected| &*rejected.complaint)
}

/// For one part of a path, or a value in a query.
pub fn escape(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Whether an admission webhook or policy stopped the write. By its text, since the error may be kubeadm's.
pub fn is_blocked(error: &anyhow::Error) -> bool {
    let text = format!("{error:#}");
    ["failed calling webhook", "admission webhook", "ValidatingAdmissionPolicy"].iter().any(|sign| text.contains(sign))
}

fn kubeconfig(url: &str, credentials: &Credentials) -> Value {
    let encode = |pem: &[u8]| BASE64_STANDARD.encode(pem);
    let verified = |ca| json!({"server": url, "certificate-authority-data": encode(ca)});
    let unverified = json!({"server": url, "insecure-skip-tls-verify": true});
    let showing = |own: &pki::Identity| json!({"client-certificate-data": encode(&own.cert), "client-key-data": encode(own.key.expose_secret().as_bytes())});
    let (cluster, user) = match credentials {
        Credentials::Certificate(own) => (verified(&own.ca), showing(own)),
        Credentials::Probe(own) => (unverified, showing(own)),
        Credentials::Token { ca, token } => (verified(ca), json!({"token": token})),
        Credentials::Anonymous { ca } => (verified(ca), json!({})),
        Credentials::Unverified => (unverified, json!({})),
    };
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": MANAGER,
        "clusters": [{"name": MANAGER, "cluster": cluster}],
        "users": [{"name": MANAGER, "user": user}],
        "contexts": [{"name": MANAGER, "context": {"cluster": MANAGER, "user": MANAGER}}],
    })
}

impl Credentials<'_> {
    /// The same access as a file, for kubeadm and helm.
    pub fn kubeconfig(&self, server: &Endpoint) -> Result<String> {
        yaml::to_string(&kubeconfig(&server.url(), self))
    }
}

/// Makes a pod's own HTTP probe, as the kubelet would, and returns the answer.
pub async fn probe(origin: &str, path: &str) -> Result<String> {
    Api::at(origin, None, &Credentials::Unverified).await?.text(path).await
}

impl Api {
    pub async fn new(server: &Endpoint, credentials: &Credentials<'_>) -> Result<Self> {
        Self::at(&server.url(), None, credentials).await
    }

    /// The server's certificate must be valid for `name`, whatever its address.
    pub async fn with_server_name(server: &Endpoint, name: &str, credentials: &Credentials<'_>) -> Result<Self> {
        Self::at(&server.url(), Some(name), credentials).await
    }

    async fn at(url: &str, server_name: Option<&str>, credentials: &Credentials<'_>) -> Result<Self> {
        simulated!(api(url, credentials));
        let file = serde_json::from_value(kubeconfig(url, credentials))?;
        let mut config = Box::pin(kube::Config::from_custom_kubeconfig(file, &Default::default())).await?;
        config.tls_server_name = server_name.map(String::from);
        config.connect_timeout = Some(Duration::from_secs(2));
        // A proxy in the environment is for downloads; and waits decide themselves what to repeat.
        config.proxy_url = None;
        config.default_retry = false;
        // Else the system's CAs would be loaded, and a minimal host has none.
        config.root_cert.get_or_insert_default();
        Ok(Self::with_client(config.try_into()?, url))
    }

    fn with_client(client: kube::Client, url: &str) -> Self {
        Self {
            client,
            url: url.into(),
            limit: REQUEST,
            headers: &[],
            #[cfg(test)]
            certificate: None,
        }
    }

    /// One that connects to nothing, for the simulator.
    #[cfg(test)]
    pub fn detached(url: &str, certificate: Option<Vec<u8>>) -> Self {
        let refuse = tower::service_fn(async |_| Err::<http::Response<kube::client::Body>, _>("not simulated"));
        Self { certificate, ..Self::with_client(kube::Client::new(refuse, "default"), url) }
    }

    pub fn with_limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    pub fn with_headers(self, headers: &'static [(&'static str, &'static str)]) -> Self {
        Self { headers, ..self }
    }

    pub fn client(&self) -> kube::Client {
        self.client.clone()
    }

    #[tracing::instrument(name = "api", level = "debug", skip(self, body), fields(server = self.url))]
    async fn send(&self, method: Method, path: &str, body: Option<(&str, &Value)>) -> Result<Answer> {
        simulated!(
            api_request(
                &self.url,
                (self.certificate.as_deref(), self.headers),
                &method,
                path,
                body.map(|(_, body)| body)
            )
            .await
        );
        let (content_type, body) =
            body.map_or(("application/json", Vec::new()), |(kind, v)| (kind, v.to_string().into()));
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        let request = self.headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let exchange = async {
            let (head, body) = self.client.send(request.body(body.into())?).await?.into_parts();
            let date = head.headers.get("date").and_then(|date| date.to_str().ok()).map(String::from);
            anyhow::Ok(Answer { status: head.status, date, body: body.collect_bytes().await?.to_vec() })
        };
        within(self.limit, Box::pin(exchange)).await.map_err(|error| anyhow!("{}: {}", self.url, error.root_cause()))
    }

    /// `None` for "not found".
    async fn request(&self, method: Method, path: &str, body: Option<(&str, &Value)>) -> Result<Option<Vec<u8>>> {
        let Answer { status, body, .. } = self.send(method.clone(), path, body).await?;
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(
            status.is_success(),
            Rejected { request: format!("{method} {path}"), status, complaint: complaint(&body) }
        );
        Ok(Some(body))
    }

    async fn change(&self, method: Method, path: &str, content_type: &str, body: &Value) -> Result<Value> {
        let answer = self.request(method, path, Some((content_type, body))).await?;
        Ok(serde_json::from_slice(&answer.with_context(|| format!("{path} does not exist"))?)?)
    }

    pub async fn text(&self, path: &str) -> Result<String> {
        let body = self.request(Method::GET, path, None).await?.with_context(|| format!("{path} does not exist"))?;
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        Ok(self.request(Method::GET, path, None).await?.map(|body| serde_json::from_slice(&body)).transpose()?)
    }

    /// A server refuses some lists while it fills its cache, as it does after etcd has been replaced under it.
    async fn get_from_cache<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let is_filling = |error: &anyhow::Error| complaint_in(error).is_some_and(|it| it.contains("(re)initializing"));
        let began = tokio::time::Instant::now();
        loop {
            match self.get(path).await {
                Err(error) if is_filling(&error) && began.elapsed() < self.limit => {}
                answer => return answer,
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Vec<T>> {
        self.list_parts(path, |item| item).await
    }

    /// A page at a time, keeping only what `part` makes of each item: 5,000 whole Nodes would fill the memory.
    pub async fn list_parts<T: DeserializeOwned, P>(&self, path: &str, part: impl Fn(T) -> P) -> Result<Vec<P>> {
        #[derive(serde::Deserialize)]
        struct Page<T> {
            metadata: ListMeta,
            items: Option<Vec<T>>,
        }
        let (mut parts, mut next) = (Vec::new(), String::new());
        loop {
            let joint = if path.contains('?') { '&' } else { '?' };
            let page: Option<Page<T>> = self.get_from_cache(&format!("{path}{joint}limit={PAGE}{next}")).await?;
            let page = page.with_context(|| format!("{path} does not exist"))?;
            parts.extend(page.items.into_iter().flatten().map(&part));
            // The token is URL-safe base64.
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => next = format!("&continue={token}"),
                None => return Ok(parts),
            }
        }
    }

    pub async fn create(&self, collection: &str, object: &Value) -> Result<Value> {
        self.change(Method::POST, collection, "application/json", object).await
    }

    pub async fn replace(&self, path: &str, object: &Value) -> Result<Value> {
        self.change(Method::PUT, path, "application/json", object).await
    }

    pub async fn merge(&self, path: &str, patch: &Value) -> Result<Value> {
        self.change(Method::PATCH, path, "application/merge-patch+json", patch).await
    }

    /// Succeeds also when the object is gone already.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.request(Method::DELETE, path, None).await.map(drop)
    }

    /// Where an object lives, by the server's discovery.
    pub async fn path_of(&self, object: &Value) -> Result<String> {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let ((version, kind), name) = (text("/apiVersion").zip(text("/kind")))
            .zip(text("/metadata/name"))
            .context("an object needs apiVersion, kind and metadata.name")?;
        let base = if version == "v1" { "/api/v1".into() } else { format!("/apis/{version}") };
        let served = self.get::<Value>(&base).await?.unwrap_or_default();
        let is_it = |r: &&Value| r["kind"] == kind && r["name"].as_str().is_some_and(|name| !name.contains('/'));
        let resource = served["resources"].as_array().into_iter().flatten().find(is_it);
        let resource = resource.with_context(|| format!("the cluster does not serve {kind} in {version}"))?;
        let scope = match resource["namespaced"] == true {
            true => format!("/namespaces/{}", text("/metadata/namespace").unwrap_or("default")),
            false => String::new(),
        };
        Ok(format!("{base}{scope}/{}/{name}", resource["name"].as_str().unwrap_or_default()))
    }

    /// Server-side apply, taking over fields that others have set.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let path = format!("{}?fieldManager={MANAGER}&force=true", self.path_of(object).await?);
        self.change(Method::PATCH, &path, "application/apply-patch+yaml", object).await
    }

    pub async fn ready(&self) -> Result<()> {
        self.text("/readyz").await.map(drop)
    }

    /// Its program's version, and the minor that it serves. That is an older one during a trial.
    pub async fn versions(&self) -> Result<(Version, u32)> {
        let info: Value = serde_json::from_str(&self.text("/version").await?)?;
        let program: Version = info["gitVersion"].as_str().unwrap_or_default().parse().map_err(anyhow::Error::msg)?;
        Ok((program, info["emulationMinor"].as_str().and_then(|minor| minor.parse().ok()).unwrap_or(program.minor)))
    }

    /// How far this host's clock is ahead of the server's, to the second.
    pub async fn clock_skew(&self) -> Result<SignedDuration> {
        let date = self.send(Method::GET, "/livez", None).await?.date.context("the API server sent no date")?;
        Ok(clock::now().duration_since(jiff::fmt::rfc2822::parse(&date)?.timestamp()))
    }
}

/// A Status object's message, or the failing lines of a health report.
fn complaint(body: &[u8]) -> String {
    let text = String::from_utf8_lossy(body);
    let status: Value = serde_json::from_str(&text).unwrap_or_default();
    let text = status["message"].as_str().unwrap_or(&text);
    text.lines().filter(|line| !line.starts_with("[+]")).take(4).collect::<Vec<_>>().join("; ")
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::TcpListener,
    };

    use super::*;
    use crate::cluster::ticket::admits;

    /// A server for one request, at a URL that holds the digits of both statuses.
    async fn serving(reply: &'static str) -> Api {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/401/403", listener.local_addr().unwrap());
        tokio::spawn(async move {
            let mut request = BufReader::new(listener.accept().await.unwrap().0).lines();
            while !request.next_line().await.unwrap().unwrap().is_empty() {}
            request.get_mut().write_all(reply.as_bytes()).await.unwrap();
        });
        Api::at(&url, None, &Credentials::Unverified).await.unwrap()
    }

    #[tokio::test]
    async fn only_the_status_says_that_access_is_denied() {
        for (reply, admitted, forbidden) in [
            ("HTTP/1.1 200 OK\r\n\r\n", Some(true), false),
            ("HTTP/1.1 401 Unauthorized\r\n\r\n", Some(false), false),
            ("HTTP/1.1 403 Forbidden\r\n\r\n", None, true),
            ("HTTP/1.1 500 Internal Server Error\r\n\r\nrevision 401403", None, false),
            ("", None, false),
        ] {
            assert_eq!(admits(&serving(reply).await).await.ok(), admitted, "{reply}");
            let read = serving(reply).await.text("/api").await;
            assert_eq!(read.is_err_and(|error| answered(&error, StatusCode::FORBIDDEN)), forbidden, "{reply}");
        }
    }
}
