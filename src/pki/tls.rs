//! Which certificate a server should show, which it does, and which clients it accepts.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        WantsClientCert,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};
use secrecy::ExposeSecret;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client::TlsStream};

use super::{
    Identity,
    layout::{API_SERVER, ETCD, KONNECTIVITY, KUBELET, content},
    leaves::{API_SERVER_CERT, ETCD_PEER_CERT, ETCD_SERVER_CERT, leaves},
    x509::Chain,
};
use crate::{
    base::simulated,
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint, Settings, paths},
    host::FileSet,
};

pub const KUBELET_PORT: u16 = 10250;
const PATIENCE: Duration = Duration::from_secs(5);

/// For each serving certificate in the set that the agent issues: who serves it, where, and its DER.
pub fn served(settings: &Settings, files: &FileSet) -> Vec<(&'static str, Endpoint, Vec<u8>)> {
    let mut servers = vec![
        (ETCD, ETCD_SERVER_CERT, ETCD_CLIENT_PORT),
        (ETCD, ETCD_PEER_CERT, ETCD_PEER_PORT),
        (API_SERVER, API_SERVER_CERT, settings.api_server.port),
        (KUBELET, paths::KUBELET_SERVING_CERT, KUBELET_PORT),
    ];
    servers.extend(settings.konnectivity.as_ref().map(|it| (KONNECTIVITY, paths::KONNECTIVITY_CERT, it.endpoint.port)));
    let leaves = leaves(settings);
    let issued = servers.into_iter().filter(|(_, path, _)| leaves.iter().any(|leaf| leaf.is(path)));
    issued
        .filter_map(|(consumer, path, port)| {
            let chain = Chain::parse(content(files, path)?).ok()?;
            Some((consumer, Endpoint::new(settings.node.address, port), chain.first().der.clone()))
        })
        .collect()
}

/// A server that talks only to clients with a certificate of its own CA.
pub fn acceptor(own: &Identity) -> Result<TlsAcceptor> {
    let (provider, mut roots) = (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&own.ca).flatten());
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
    let chain = CertificateDer::pem_slice_iter(&own.cert).collect::<Result<_, _>>()?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(own.key.expose_secret().as_bytes())?)?;
    Ok(Arc::new(config).into())
}

/// The DER of the certificate that a server shows, trusted or not. Nothing is sent over the connection.
pub async fn presented(endpoint: &Endpoint) -> Result<Vec<u8>> {
    simulated!(presented(endpoint).await);
    let (builder, witness) = trusting_anybody()?;
    let handshake = connect(endpoint, builder.with_no_client_auth());
    let outcome = timeout(PATIENCE, handshake).await.with_context(|| format!("{endpoint} does not answer"))?;
    // A server that wants a client certificate ends the handshake, but only after showing its own.
    match (witness.seen.get(), outcome) {
        (Some(der), _) => Ok(der.clone()),
        (None, Err(error)) => Err(error).with_context(|| format!("no TLS handshake with {endpoint}")),
        (None, Ok(_)) => Err(anyhow!("{endpoint} showed no certificate")),
    }
}

/// Whether a server that demands a client certificate takes this one. Only its alert counts as a refusal.
pub async fn accepts_client(endpoint: &Endpoint, client: &Identity) -> Result<bool> {
    simulated!(accepts_client(endpoint, &client.cert).await);
    let chain = CertificateDer::pem_slice_iter(&client.cert).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(client.key.expose_secret().as_bytes())?;
    let config = trusting_anybody()?.0.with_client_auth_cert(chain, key)?;
    let exchange = async {
        let mut stream = connect(endpoint, config).await?;
        // In TLS 1.3 the alert comes after the handshake, and the connection may be closed by now.
        _ = stream.write_all(b"GET /version HTTP/1.0\r\n\r\n").await;
        stream.read_u8().await
    };
    match timeout(PATIENCE, exchange).await.with_context(|| format!("{endpoint} does not answer"))? {
        Ok(_) => Ok(true),
        Err(error) if is_refusal(&error) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("{endpoint} has neither accepted nor refused")),
    }
}

fn is_refusal(error: &io::Error) -> bool {
    use rustls::AlertDescription::*;
    matches!(
        error.get_ref().and_then(|cause| cause.downcast_ref()),
        Some(rustls::Error::AlertReceived(
            UnknownCA | BadCertificate | CertificateUnknown | CertificateExpired | DecryptError
        ))
    )
}

fn trusting_anybody() -> Result<(ConfigBuilder<ClientConfig, WantsClientCert>, Arc<Witness>)> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let witness = Arc::new(Witness { seen: OnceLock::new(), algorithms: provider.signature_verification_algorithms });
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    Ok((builder.dangerous().with_custom_certificate_verifier(witness.clone()), witness))
}

async fn connect(endpoint: &Endpoint, config: ClientConfig) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(endpoint.host.clone()).map_err(io::Error::other)?;
    let stream = TcpStream::connect((endpoint.host.as_str(), endpoint.port)).await?;
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

#[derive(Debug)]
struct Witness {
    seen: OnceLock<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Witness {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        _intermediates: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.seen.get_or_init(|| leaf.to_vec());
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
