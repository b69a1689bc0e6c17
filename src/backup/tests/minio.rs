//! A real MinIO on loopback, and a proxy before it that can play a stricter server.

use std::{
    net::SocketAddr,
    process::Stdio,
    sync::{Arc, Mutex},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use md5::{Digest, Md5};
use object_store::{
    aws::{AwsAuthorizer, AwsCredential},
    client::HttpClient,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    process::Child,
};

use super::*;
use crate::base::wait_for;

pub const USER: &str = "test";
pub const SECRET: &str = "test-secret";

pub struct Minio {
    pub address: SocketAddr,
    pub dir: TempDir,
    _process: Child,
}

impl Minio {
    /// With a certificate and its key it serves TLS.
    pub async fn start(region: &str, tls: Option<(String, String)>) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        if let Some((certificate, key)) = tls {
            fs::write(dir.path().join("public.crt"), certificate).unwrap();
            fs::write(dir.path().join("private.key"), key).unwrap();
        }
        let mut minio = process::command("minio").unwrap();
        minio.current_dir(&dir).env("HOME", dir.path()).stdout(Stdio::null()).stderr(Stdio::null());
        minio.envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", SECRET), ("MINIO_SITE_REGION", region)]);
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")]);
        minio.args(["server", "--address", &address.to_string(), "--certs-dir"]).arg(dir.path());
        let process = minio.arg(dir.path().join("data")).spawn().unwrap();
        let client = reqwest::Client::builder().no_proxy().danger_accept_invalid_certs(true).build().unwrap();
        let health = format!("{scheme}://{address}/minio/health/cluster");
        wait_for("MinIO", LIMIT, async || Ok(client.get(&health).send().await?.error_for_status()?)).await.unwrap();
        Self { address, dir, _process: process }
    }

    /// Makes a bucket or changes a setting of it, on a server without TLS and without a region.
    pub async fn put(&self, path: &str, headers: &[(&str, &str)], body: &str) {
        let checksum = BASE64_STANDARD.encode(Md5::digest(body));
        let request = http::Request::put(format!("http://{}/{path}", self.address)).header("content-md5", checksum);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut request = request.header("content-length", body.len()).body(body.to_owned().into()).unwrap();
        let credential = AwsCredential { key_id: USER.into(), secret_key: SECRET.into(), token: None };
        AwsAuthorizer::new(&credential, "s3", "us-east-1").try_authorize(&mut request, None).unwrap();
        let client = HttpClient::new(reqwest::Client::builder().no_proxy().build().unwrap());
        let answer = client.execute(request).await.unwrap();
        assert!(answer.status().is_success(), "{path}: {:?}", answer.into_body().bytes().await);
    }
}

/// Given the head of a request in lower case, the status with which to refuse it.
type Rule = Box<dyn Fn(&str) -> Option<u16> + Send>;

/// It wants a password, and sends every request to one server, whatever host the request names.
#[derive(Clone)]
pub struct Proxy {
    /// With the password.
    pub url: String,
    heads: Arc<Mutex<Vec<String>>>,
    rule: Arc<Mutex<Rule>>,
}

impl Proxy {
    pub async fn before(server: &Minio) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.address);
        let url = format!("http://me:p%40ss@{}", listener.local_addr().unwrap());
        let proxy = Self { url, heads: Arc::default(), rule: Arc::new(Mutex::new(Box::new(|_| None))) };
        let serving = proxy.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(serving.clone().relay(client, server));
            }
        });
        proxy
    }

    pub fn refuse(&self, rule: impl Fn(&str) -> Option<u16> + Send + 'static) {
        *self.rule.lock().unwrap() = Box::new(rule);
    }

    /// The heads of the requests since the last call, in lower case.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.heads.lock().unwrap())
    }

    async fn relay(self, client: TcpStream, server: SocketAddr) -> std::io::Result<()> {
        let (mut client, mut head) = (BufReader::new(client), String::new());
        while client.read_line(&mut head).await? > 2 {}
        self.heads.lock().unwrap().push(head.to_lowercase());
        let is_known = head.contains(&BASE64_STANDARD.encode("me:p@ss"));
        let refusal = if is_known { self.rule.lock().unwrap()(&head.to_lowercase()) } else { Some(407) };
        if let Some(status) = refusal {
            let answer = format!("HTTP/1.1 {status} Refused\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
            client.write_all(answer.as_bytes()).await?;
            return tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop);
        }
        let mut server = TcpStream::connect(server).await?;
        match head.starts_with("CONNECT") {
            true => client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?,
            false => server.write_all(format!("{}\r\nConnection: close\r\n\r\n", head.trim_end()).as_bytes()).await?,
        }
        tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)
    }
}

impl Store {
    /// With MinIO's credentials, and these variables over them.
    pub async fn on_s3(url: &str, variables: &[(&str, &str)]) -> Self {
        Self::at(|_| format!("s3:{url}"), "right").await.with(variables)
    }

    /// An empty value unsets a variable.
    pub fn with(mut self, variables: &[(&str, &str)]) -> Self {
        self.repository.host = Host::open(self.dir.path()).unwrap();
        let own = &mut self.repository.restic.environment.variables;
        own.retain(|name, _| !name.to_uppercase().ends_with("_PROXY") && !name.starts_with("SSL_CERT_"));
        own.extend(variables.iter().map(|(name, value)| ((*name).into(), value.into())));
        own.retain(|_, value| !value.is_empty());
        self
    }
}
