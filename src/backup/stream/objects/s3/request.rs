//! The HTTP client, and the signed requests for which the S3 library has no call.

use std::{fmt, time::Duration};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, Method, StatusCode, header::CONTENT_TYPE};
use md5::{Digest, Md5};
use object_store::{
    ClientOptions,
    aws::{AwsAuthorizer, AwsCredentialProvider},
    client::{HttpClient, HttpConnector, HttpRequest},
};

use super::{proxy::Proxies, tls};
use crate::backup::environment::Environment;

const CONNECT: Duration = Duration::from_secs(3);
const RETRIES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// One pool of connections, for the bucket and for its credentials.
#[derive(Clone, Debug)]
pub struct Client(HttpClient);

impl Client {
    pub fn new(environment: &Environment) -> Result<Self> {
        let proxies = Proxies::of(environment);
        let user_agent = environment.text(&["RESTIC_HTTP_USER_AGENT"]);
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(tls::config(environment)?)
            .proxy(reqwest::Proxy::custom(move |url| proxies.for_url(url)))
            .user_agent(user_agent.as_deref().unwrap_or("controlplane-agent"))
            .connect_timeout(CONNECT)
            .http1_only();
        Ok(Self(HttpClient::new(client.build()?)))
    }
}

impl HttpConnector for Client {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(self.0.clone())
    }
}

pub struct Signer {
    pub client: Client,
    pub credentials: AwsCredentialProvider,
    pub service: &'static str,
    pub region: String,
}

impl Signer {
    /// A PUT stores `body` as a file, and a POST sends it as a form. Any answer is a success here.
    pub async fn send(&self, method: Method, url: &str, body: Vec<u8>) -> Result<Answer> {
        let mut request = http::Request::builder().method(&method).uri(url);
        if method == Method::PUT {
            request = request.header("content-md5", BASE64_STANDARD.encode(Md5::digest(&body)));
            request = request.header(CONTENT_TYPE, "application/octet-stream");
        } else if method == Method::POST {
            request = request.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
        }
        let mut request = request.body(body.into())?;
        let credential = self.credentials.get_credential().await?;
        AwsAuthorizer::new(&credential, self.service, &self.region).try_authorize(&mut request, None)?;
        for _ in 0..RETRIES {
            match self.exchange(request.clone()).await {
                Ok(answer) if !answer.status.is_server_error() => return Ok(answer),
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
        self.exchange(request).await
    }

    async fn exchange(&self, request: HttpRequest) -> Result<Answer> {
        let asked = format!("{} {}", request.method(), request.uri());
        let failed = || format!("{asked} failed");
        let (head, body) = self.client.0.execute(request).await.with_context(failed)?.into_parts();
        let text = String::from_utf8_lossy(&body.bytes().await.with_context(failed)?).into_owned();
        Ok(Answer { asked, status: head.status, headers: head.headers, text })
    }
}

pub struct Answer {
    asked: String,
    pub status: StatusCode,
    headers: HeaderMap,
    pub text: String,
}

impl Answer {
    pub fn successful(self) -> Result<Self> {
        ensure!(self.status.is_success(), "{self}");
        Ok(self)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
    }

    pub fn element(&self, name: &str) -> Option<String> {
        element(&self.text, name).map(String::from)
    }

    /// The bucket's region, if a refusal names it.
    pub fn region_hint(&self) -> Option<String> {
        self.element("Region").or_else(|| self.header("x-amz-bucket-region").map(String::from))
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} was answered with {}", self.asked, self.status)?;
        ["Code", "Message"].iter().filter_map(|name| self.element(name)).try_for_each(|text| write!(f, ": {text}"))
    }
}

/// The text of the first XML element of that name, unless it is empty.
pub fn element<'x>(xml: &'x str, name: &str) -> Option<&'x str> {
    let mut tags = xml.split('<').filter_map(|part| part.split_once('>'));
    let (_, text) = tags.find(|(tag, _)| tag.split_whitespace().next() == Some(name))?;
    Some(text.trim()).filter(|text| !text.is_empty())
}
