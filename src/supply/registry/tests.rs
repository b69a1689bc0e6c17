//! Pulls from small registries on loopback, each with one of the habits of the real ones.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
};

use serde_json::json;

use super::*;
use crate::config::{Config, sha256};

const LAYER: &str = "the layer";
const LOGIN: &str = "me:correct:horse\n";
const BASIC: &str = "Basic bWU6Y29ycmVjdDpob3JzZQ==";

#[derive(Clone)]
struct Request {
    path: String,
    authorization: String,
    /// Of the server itself.
    url: String,
}

/// The status, one header and the body.
struct Answer(u16, String, String);

struct Registry {
    host: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn serve(mut answer: impl FnMut(&Request) -> Answer + Send + 'static) -> Registry {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let registry = Registry { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
    let (url, requests) = (format!("http://{}", registry.host), registry.requests.clone());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines =
                Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|it| !it.is_empty()));
            let authorization =
                lines.iter().find_map(|it| it.strip_prefix("authorization: ")).unwrap_or_default().into();
            let request = Request { path: lines[0].split(' ').nth(1).unwrap().into(), authorization, url: url.clone() };
            requests.lock().unwrap().push(request.clone());
            let Answer(status, header, body) = answer(&request);
            let length = format!("content-length: {}\r\n", body.len());
            let length = if header.starts_with("content-length") { "" } else { &length };
            write!(stream, "HTTP/1.1 {status} X\r\nconnection: close\r\n{header}\r\n{length}\r\n{body}").ok();
        }
    });
    registry
}

fn plain(status: u16, body: impl ToString) -> Answer {
    Answer(status, "content-type: text/plain".into(), body.to_string())
}

fn digest_of(content: &str) -> String {
    format!("sha256:{}", sha256(content.as_bytes()))
}

/// The image `app:1`, in any folder.
fn content(request: &Request) -> Answer {
    let config = json!({"architecture": "amd64"}).to_string();
    let manifest =
        json!({"config": {"digest": digest_of(&config)}, "layers": [{"digest": digest_of(LAYER)}]}).to_string();
    let index = json!({"manifests": [
        {"digest": digest_of("faster"), "platform": {"os": "linux", "architecture": "amd64", "variant": "v3"}},
        {"digest": digest_of(&manifest), "platform": {"os": "linux", "architecture": "amd64"}},
    ]});
    let path = request.path.split('?').next().unwrap();
    match [&*config, &manifest, LAYER].into_iter().find(|it| path.ends_with(&digest_of(it))) {
        Some(found) => plain(200, found),
        None if path.ends_with("app/manifests/1") => plain(200, index),
        None if path.ends_with("app/manifests/single") => plain(200, &manifest),
        None => plain(404, "not here"),
    }
}

/// Gives a token to those who send `login`. Each token is good for one request.
fn with_tokens(login: &'static str) -> impl FnMut(&Request) -> Answer {
    let mut number = 0;
    move |request| {
        if request.path.starts_with("/token") {
            let is_welcome = request.authorization == login;
            return if is_welcome { plain(200, json!({"token": format!("t{number}")})) } else { plain(401, "no") };
        }
        if request.authorization != format!("Bearer t{number}") {
            return Answer(401, format!("www-authenticate: Bearer realm=\"{}/token\"", request.url), String::new());
        }
        number += 1;
        content(request)
    }
}

fn config(downloads: &Value) -> Config {
    Config::parse(
        "agent.yaml",
        json!({"clusterName": "a", "endpoint": "a", "downloads": downloads}).to_string().as_bytes(),
    )
    .unwrap()
}

struct Puller {
    config: Config,
    folder: tempfile::TempDir,
}

impl Puller {
    fn through(registry: &Registry, path: &str, entries: Value) -> Self {
        let downloads = json!({"registryMirror": format!("http://{}{path}", registry.host), "registries": entries});
        Self { config: config(&downloads), folder: tempfile::tempdir().unwrap() }
    }

    /// The archive as text, or the error.
    async fn pull(&self, tag: &str, arch: Arch, login: &str) -> Result<String, String> {
        let servers = Servers::new(self.config.downloads(), |_| Ok(login.into())).unwrap();
        let cache = Cache::at(self.folder.path().into()).unwrap();
        let pulled = pull(&format!("example.test/app:{tag}"), arch, &servers, &cache).await;
        pulled.map(|blob| std::io::read_to_string(blob.reader()).unwrap()).map_err(|error| format!("{error:#}"))
    }

    async fn assert_pulls(&self) {
        assert!(self.pull("1", Arch::Amd64, LOGIN).await.unwrap().contains(LAYER));
    }
}

#[tokio::test]
async fn a_token_that_expires_is_renewed_also_under_a_path() {
    for (path, expected) in [("", "/v2/app/"), ("/base/", "/base/v2/app/"), ("/v2/cache", "/v2/cache/app/")] {
        let registry = serve(with_tokens(""));
        Puller::through(&registry, path, json!({})).assert_pulls().await;
        let asked = format!("{expected}manifests/1?ns=example.test");
        assert!(registry.requests.lock().unwrap().iter().any(|it| it.path == asked), "{path}");
    }
}

#[tokio::test]
async fn a_login_is_used_and_never_shown() {
    let registry = serve(with_tokens(BASIC));
    let puller = Puller::through(&registry, "", json!({&registry.host: {"loginFile": "/login"}}));
    let error = puller.pull("1", Arch::Amd64, "me:wrong-password").await.unwrap_err();
    assert!(error.contains("refuses the login") && !error.contains("wrong-password"), "{error}");
    puller.assert_pulls().await;
    let error = Puller::through(&registry, "", json!({})).pull("1", Arch::Amd64, "").await.unwrap_err();
    assert!(error.contains("give it a loginFile"), "{error}");

    let basic = serve(|request| match request.authorization == BASIC {
        true => content(request),
        false => Answer(401, "www-authenticate: Basic realm=\"a\"".into(), String::new()),
    });
    Puller::through(&basic, "", json!({&basic.host: {"loginFile": "/login"}})).assert_pulls().await;
}

#[tokio::test]
async fn a_redirect_to_a_server_that_wants_a_token_is_followed_without_the_login() {
    let back = serve(with_tokens(""));
    let host = back.host.clone();
    let front = serve(move |request| match (&*request.path, request.authorization == BASIC) {
        ("/v2/", _) | (_, false) => Answer(401, "www-authenticate: Basic realm=\"a\"".into(), String::new()),
        (path, true) => Answer(307, format!("location: http://{host}/v2/moved/{}", &path[4..]), String::new()),
    });
    Puller::through(&front, "", json!({&front.host: {"loginFile": "/login"}})).assert_pulls().await;
    assert!(back.requests.lock().unwrap().iter().all(|it| it.authorization != BASIC));
}

#[tokio::test]
async fn a_busy_server_and_a_damaged_or_short_layer_are_tried_again() {
    let mut mishaps = vec![
        plain(429, "slow down"),
        plain(429, json!({"errors": [{"code": "TOOMANYREQUESTS"}]})),
        plain(503, "<html>"),
        plain(200, "another layer"),
        Answer(200, "content-length: 99".into(), "the".into()),
    ];
    let registry = serve(move |request| {
        let mishap = request.path.contains(&digest_of(LAYER)).then(|| mishaps.pop());
        mishap.flatten().unwrap_or_else(|| content(request))
    });
    Puller::through(&registry, "", json!({})).assert_pulls().await;
    let error =
        Puller::through(&serve(|_| plain(429, "")), "", json!({})).pull("1", Arch::Amd64, "").await.unwrap_err();
    assert!(error.contains("429") && error.contains("again later"), "{error}");
}

#[tokio::test]
async fn a_second_pull_asks_only_for_the_tag_and_for_what_is_damaged() {
    let registry = serve(content);
    let puller = Puller::through(&registry, "", json!({}));
    let asked =
        || std::mem::take(&mut *registry.requests.lock().unwrap()).iter().filter(|it| it.path != "/v2/").count();
    puller.assert_pulls().await;
    assert_eq!(asked(), 4);
    puller.assert_pulls().await;
    assert_eq!(asked(), 1);
    std::fs::write(puller.folder.path().join(sha256(LAYER.as_bytes())), "damaged").unwrap();
    puller.assert_pulls().await;
    assert_eq!(asked(), 2);
}

#[tokio::test]
async fn a_missing_image_and_one_for_another_processor_are_errors() {
    let puller = Puller::through(&serve(content), "", json!({}));
    for (tag, expected) in [("2", "404"), ("1", "not built for arm64"), ("single", "built for amd64")] {
        let error = puller.pull(tag, Arch::Arm64, "").await.unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_listed_registry_has_its_own_mirror_or_none_and_each_host_its_own_login() {
    let config = config(&json!({"registryMirror": "http://all.test:5000", "registries": {
        "docker.io": {"loginFile": "/hub"},
        "quay.io": {"mirror": "https://cache.test/v2/quay/"},
        "cache.test:443": {"loginFile": "/cache"},
        "all.test:5000": {"loginFile": "/all"},
        "ghcr.io": {"mirror": "https://in%40url:password@other.test"},
    }}));
    let servers = Servers::new(config.downloads(), |path| Ok(format!("{}:password", &path[1..]).into())).unwrap();
    for (registry, url, user) in [
        ("docker.io", "https://registry-1.docker.io/v2", "hub"),
        ("quay.io", "https://cache.test/v2/quay", "cache"),
        ("ghcr.io", "https://other.test/v2", "in@url"),
        ("registry.k8s.io", "http://all.test:5000/v2", "all"),
        ("all.test:5000", "http://all.test:5000/v2", "all"),
    ] {
        let server = servers.mirror_of(registry).unwrap().unwrap_or(servers.origin_of(registry).unwrap());
        assert_eq!((&*server.url(), &*server.login.unwrap().user), (url, user));
    }
    assert!(servers.origin_of("quay.io").unwrap().login.is_none());
    for content in ["", "token", ":password", "me:", r#"{"auths":{}}"#] {
        assert!(Login::parse("/login", content.as_bytes()).is_err(), "{content}");
    }
}

#[test]
fn a_name_is_completed_as_the_kubelet_does() {
    for (typed, full) in [
        ("nginx", "docker.io/library/nginx:latest"),
        ("docker.io/nginx:1", "docker.io/library/nginx:1"),
        ("flannel/flannel:v1", "docker.io/flannel/flannel:v1"),
        ("localhost:5000/a", "localhost:5000/a:latest"),
        ("quay.io/cilium/cilium:v1@sha256:00", "quay.io/cilium/cilium@sha256:00"),
    ] {
        assert_eq!(full_name(typed), full);
    }
}
