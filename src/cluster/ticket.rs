//! Tickets: what a host needs to join with no access to the backups.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::StatusCode;
use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

use super::{Api, Credentials, answered, records};
use crate::{
    base::clock,
    config::{Endpoint, Role, Settings, paths, yaml},
    host::{File, FileSet},
    pki,
};

const FORMAT: u32 = 1;
pub const MAX_BYTES: u64 = 64 << 10;
pub const ENDED: &str = "the ticket has expired or was revoked";

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Ticket {
    version: u32,
    /// A pasted `kubeadm join` line names neither this nor the expiry.
    pub cluster_name: Option<String>,
    pub role: Role,
    pub endpoint: String,
    pub expires: Option<Timestamp>,
    #[serde(serialize_with = "exposed")]
    pub token: SecretString,
    pub ca_pins: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "exposed_if_any")]
    pub certificate_key: Option<SecretString>,
}

fn exposed<S: Serializer>(secret: &SecretString, serializer: S) -> Result<S::Ok, S::Error> {
    secret.expose_secret().serialize(serializer)
}

fn exposed_if_any<S: Serializer>(secret: &Option<SecretString>, serializer: S) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(ExposeSecret::expose_secret).serialize(serializer)
}

/// Why a ticket admits nobody. The operations report it as a refusal.
#[derive(Debug, thiserror::Error)]
#[error("{0}; make a new one with `agent ticket` on a control-plane host")]
pub struct Invalid(String);

#[derive(Serialize, Deserialize)]
struct SealedFile {
    mode: u32,
    content: String,
}

impl Ticket {
    /// Takes a ticket, or a `kubeadm join` command as kubeadm prints it. Errors never quote it: it is a secret.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let ticket = match text.split_once("kubeadm join") {
            Some((_, arguments)) => Self::from_join_command(arguments)?,
            None => {
                let wrong = || anyhow!("it is neither the output of `agent ticket` nor a `kubeadm join` command");
                let document: Value = yaml::parse(bytes).map_err(|_| wrong())?;
                let version = document["version"].as_u64().ok_or_else(wrong)?;
                ensure!(
                    version <= FORMAT.into(),
                    "it has format {version}, and this agent knows {FORMAT}; use a newer agent"
                );
                serde_json::from_value(document).map_err(|_| wrong())?
            }
        };
        let plain = |part: &str, length| part.len() == length && part.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let whole =
            ticket.token.expose_secret().split_once('.').is_some_and(|(id, secret)| plain(id, 6) && plain(secret, 16));
        ensure!(whole, "its token is incomplete or missing; copy it again");
        ensure!(
            !ticket.ca_pins.is_empty(),
            "it has no CA pin (--discovery-token-ca-cert-hash), so anybody could pose as the cluster"
        );
        ensure!(
            ticket.role == Role::Worker || ticket.key().is_some(),
            "a control-plane ticket needs its complete certificate key (--certificate-key)"
        );
        ticket.server()?;
        Ok(ticket)
    }

    fn from_join_command(arguments: &str) -> Result<Self> {
        let mut ticket = Self {
            version: FORMAT,
            cluster_name: None,
            role: Role::Worker,
            endpoint: String::new(),
            expires: None,
            token: SecretString::default(),
            ca_pins: Vec::new(),
            certificate_key: None,
        };
        // No value has a space, a quote or a backslash in it, so line continuations need no shell to undo them.
        let mut words =
            arguments.split(|c: char| c.is_whitespace() || "\\'\"=".contains(c)).filter(|word| !word.is_empty());
        while let Some(word) = words.next() {
            let mut value = || words.next().map(String::from).with_context(|| format!("{word} has no value"));
            match word {
                "--token" | "--discovery-token" => ticket.token = value()?.into(),
                "--discovery-token-ca-cert-hash" => ticket.ca_pins.extend(value()?.split(',').map(str::to_lowercase)),
                "--certificate-key" => ticket.certificate_key = Some(value()?.into()),
                "--control-plane" => ticket.role = Role::ControlPlane,
                "--discovery-token-unsafe-skip-ca-verification" => {}
                flag if flag.starts_with("--") => {
                    bail!("the agent does not take {flag} from it; put that setting in the config")
                }
                _ if ticket.endpoint.is_empty() => ticket.endpoint = word.into(),
                _ => bail!("there is more than one `kubeadm join` command in it, or other text after it; keep one"),
            }
        }
        Ok(ticket)
    }

    pub fn server(&self) -> Result<Endpoint> {
        self.endpoint.parse().map_err(|_| anyhow!("its endpoint is not HOST:PORT"))
    }

    fn key(&self) -> Option<Vec<u8>> {
        hex::decode(self.certificate_key.as_ref()?.expose_secret()).ok().filter(|key| key.len() == 32)
    }

    fn token_id(&self) -> &str {
        self.token.expose_secret().split('.').next().unwrap_or_default()
    }

    fn secret_name(&self) -> String {
        format!("agent-ticket-{}", self.token_id())
    }

    /// Creates the token and, for a control plane, a Secret with the shared files. That Secret is sealed with a key
    /// that only the ticket has, only this token can read it, and it goes when the token does.
    pub async fn issue(api: &Api, settings: &Settings, role: Role, ttl: Duration, shared: &FileSet) -> Result<Self> {
        let ca = shared.get(&PathBuf::from(paths::CA_CERT)).context("this host has no CA certificate")?;
        let expires = Timestamp::from_second(clock::now().checked_add(ttl)?.as_second())?;
        let (id, secret) = (pki::random_hex(3), pki::random_hex(8));
        let ticket = Self {
            version: FORMAT,
            cluster_name: Some(settings.cluster_name.clone()),
            role,
            endpoint: settings.endpoint.to_string(),
            expires: Some(expires),
            token: format!("{id}.{secret}").into(),
            ca_pins: pki::ca_pins(&ca.content)?,
            certificate_key: (role == Role::ControlPlane).then(|| pki::random_hex(32).into()),
        };
        let token = json!({
            "apiVersion": "v1", "kind": "Secret", "type": "bootstrap.kubernetes.io/token",
            "metadata": {"name": format!("bootstrap-token-{id}")},
            "stringData": {
                "token-id": id, "token-secret": secret, "expiration": expires, "description": "agent ticket",
                "usage-bootstrap-authentication": "true", "usage-bootstrap-signing": "true",
                "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
            },
        });
        let token = api.create("/api/v1/namespaces/kube-system/secrets", &token).await?;
        if let Some(key) = ticket.key() {
            let encode = |file: &File| SealedFile { mode: file.mode, content: BASE64_STANDARD.encode(&file.content) };
            let files: BTreeMap<_, _> = shared.iter().map(|(path, file)| (path, encode(file))).collect();
            let sealed = BASE64_STANDARD.encode(pki::seal(&key, &serde_json::to_vec(&files)?)?);
            let (name, meta) = (ticket.secret_name(), &token["metadata"]);
            let owners = [json!({"apiVersion": "v1", "kind": "Secret", "name": meta["name"], "uid": meta["uid"]})];
            let metadata = json!({"name": name, "namespace": "kube-system", "ownerReferences": owners});
            api.apply(&json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"files": sealed}}))
                .await?;
            for object in records::reader(&name, "secrets", ("User", &format!("system:bootstrap:{id}")), &owners) {
                api.apply(&object).await?;
            }
        }
        Ok(ticket)
    }

    /// The CA that the endpoint offers, once it has matched the pin, and the token has been accepted by a server
    /// that proves to be of that CA.
    pub async fn verify(&self) -> Result<(Vec<u8>, Api)> {
        let server = self.server()?;
        let info: Option<Value> = Api::new(&server, &Credentials::Unverified).await?.get(records::CLUSTER_INFO).await?;
        let config = info
            .as_ref()
            .and_then(|info| info["data"]["kubeconfig"].as_str())
            .context("the cluster has no cluster-info")?;
        let config: Value = yaml::parse(config.as_bytes())?;
        let offered = BASE64_STANDARD
            .decode(config["clusters"][0]["cluster"]["certificate-authority-data"].as_str().unwrap_or_default())?;
        // Only the pinned certificates are trusted: an impostor could add its own to the bundle.
        let certificates = pem::parse_many(&offered)?.iter().map(pem::encode).collect::<Vec<_>>();
        let pinned = |cert: &&String| pki::ca_pin(cert.as_bytes()).is_ok_and(|pin| self.ca_pins.contains(&pin));
        let ca = certificates.iter().filter(pinned).flat_map(|cert| cert.bytes()).collect::<Vec<_>>();
        ensure!(!ca.is_empty(), Invalid(format!("the CA at {server} does not match the ticket's pin")));
        let api = Api::new(&server, &Credentials::Token { ca: &ca, token: self.token.expose_secret() }).await?;
        ensure!(admits(&api).await?, Invalid(ENDED.into()));
        Ok((ca, api))
    }

    /// The files that control-plane hosts share: from the ticket's own Secret, or from kubeadm's for a pasted command.
    pub async fn shared_files(&self, api: &Api) -> Result<FileSet> {
        let key = self.key().context("the ticket has no certificate key")?;
        let name = if self.cluster_name.is_some() { self.secret_name() } else { "kubeadm-certs".into() };
        let secret: Option<Value> = api.get(&format!("/api/v1/namespaces/kube-system/secrets/{name}")).await?;
        let secret = secret.ok_or_else(|| Invalid("the certificates uploaded for the ticket are gone".into()))?;
        let mut files = FileSet::new();
        for (entry, sealed) in secret["data"].as_object().into_iter().flatten() {
            let sealed = BASE64_STANDARD.decode(sealed.as_str().unwrap_or_default())?;
            if sealed.is_empty() || entry.starts_with("external-etcd") {
                continue;
            }
            let content =
                pki::unseal(&key, &sealed).map_err(|_| Invalid("the ticket's certificate key is wrong".into()))?;
            if entry == "files" {
                for (path, file) in serde_json::from_slice::<BTreeMap<PathBuf, SealedFile>>(&content)? {
                    files.insert(path, File { content: BASE64_STANDARD.decode(file.content)?, mode: file.mode });
                }
            } else {
                let file = if entry.ends_with(".crt") { File::public(content) } else { File::private(content) };
                files.insert(PathBuf::from(paths::PKI).join(entry.replace("etcd-", "etcd/")), file);
            }
        }
        Ok(files)
    }
}

/// Whether the cluster still takes the token of an `Api` from [`Ticket::verify`].
pub async fn admits(api: &Api) -> Result<bool> {
    match api.text("/api").await {
        Err(error) if answered(&error, StatusCode::UNAUTHORIZED) => Ok(false),
        other => other.map(|_| true),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const COMMAND: &str =
        "kubeadm join api:6443 --token abcdef.0123456789abcdef --discovery-token-ca-cert-hash sha256:ab";
    const VERSION_1: &str = "version: 1\nclusterName: lab\nrole: worker\nendpoint: api:6443\n\
        expires: 2026-01-01T00:00:00Z\ntoken: abcdef.0123456789abcdef\ncaPins: [sha256:ab]\n";

    #[test]
    fn a_ticket_reads_the_same_however_it_was_pasted() {
        let forms = [
            VERSION_1.into(),
            format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")),
            COMMAND.into(),
            format!("$ sudo {COMMAND} \n"),
            format!("\u{feff}{}", COMMAND.replace(" --", " \\\r\n\t--")),
            COMMAND.replace("--token ", "--token="),
        ];
        for text in forms {
            let ticket = Ticket::parse(text.as_bytes()).unwrap();
            let read =
                (ticket.endpoint.as_str(), ticket.token.expose_secret(), ticket.ca_pins[0].as_str(), ticket.role);
            assert_eq!(read, ("api:6443", "abcdef.0123456789abcdef", "sha256:ab", Role::Worker), "{text}");
        }
    }

    #[test]
    fn a_bad_ticket_names_its_fault_and_never_its_token() {
        for (text, fault) in [
            (VERSION_1.replace("version: 1", "version: 2"), "newer agent"),
            (VERSION_1.replace("token:", "token"), "neither"),
            (COMMAND.replace("-ca-cert-hash sha256:ab", "-unsafe-skip-ca-verification"), "no CA pin"),
            (format!("{COMMAND} --control-plane"), "certificate key"),
            (format!("{COMMAND}\n{COMMAND}"), "more than one"),
            (COMMAND.replace("abcdef.", "abc."), "incomplete"),
        ] {
            let error = format!("{:#}", Ticket::parse(text.as_bytes()).err().unwrap());
            assert!(error.contains(fault) && !error.contains("0123456789"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_mangled_ticket_is_whole_or_refused(pasted: bool, at in 0usize..90, cut in 0usize..9, noise: Vec<u8>) {
            let mut bytes = if pasted { COMMAND } else { VERSION_1 }.as_bytes().to_vec();
            bytes.splice(at..(at + cut).min(bytes.len()), noise);
            prop_assert!(Ticket::parse(&bytes).map_or(true, |ticket| ticket.token.expose_secret().len() == 23 && ticket.server().is_ok()));
        }
    }
}
