//! Whether a kubelet may have the serving certificate that it asks for.
//!
//! A kubelet writes its Node's addresses itself, and every client in the cluster trusts the CA that would sign. So it
//! is not enough that a name is on the Node: it must also be nobody else's.

use std::collections::BTreeSet;

use k8s_openapi::api::{certificates::v1::CertificateSigningRequest, core::v1::Node};
use x509_parser::prelude::{FromDer, ParsedCriAttribute, ParsedExtension, X509CertificationRequest};

use super::{
    leaves::{NODE_PREFIX, NODES, aliases, api_names},
    x509::{Name, texts},
};
use crate::config::{ListedNode, Role, Settings};

pub const SIGNER: &str = "kubernetes.io/kubelet-serving";
const CONTROL_PLANE_LABEL: &str = "node-role.kubernetes.io/control-plane";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Rejection(String);

macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(Rejection(format!($($reason)+)));
        }
    };
}

pub fn judge(request: &CertificateSigningRequest, nodes: &[Node], settings: &Settings) -> Result<(), Rejection> {
    let spec = &request.spec;
    require!(spec.signer_name == SIGNER, "it is for the signer {:?}, not {SIGNER}", spec.signer_name);
    let user = spec.username.as_deref().unwrap_or_default();
    let requester = user.strip_prefix(NODE_PREFIX).unwrap_or_default();
    require!(!requester.is_empty(), "the requester {user:?} is not a node");
    require!(spec.groups.iter().flatten().any(|group| group == NODES), "the requester is not in {NODES}");

    // A kubelet asks for key encipherment only with an RSA key.
    let usages = spec.usages.iter().flatten().map(String::as_str).filter(|usage| *usage != "key encipherment");
    let for_serving = usages.collect::<BTreeSet<_>>() == ["digital signature", "server auth"].into();
    require!(for_serving, "its usages are not those of a kubelet's serving certificate");

    let claims = claims(&spec.request.0, user)?;
    let node = nodes.iter().find(|node| name_of(node) == requester);
    let own = addresses(node.ok_or_else(|| Rejection(format!("there is no Node {requester:?}")))?);
    for claim in &claims {
        if let Some(owner) = other_owner(claim, requester, nodes, settings) {
            return Err(Rejection(format!("it claims {claim}, which belongs to {owner}")));
        }
        require!(own.contains(claim), "it claims {claim}, which is not among the addresses of Node {requester}");
    }
    Ok(())
}

/// The SANs of a request that is otherwise just what a kubelet sends.
fn claims(text: &[u8], user: &str) -> Result<Vec<Name>, Rejection> {
    let unreadable = || Rejection("it is not one PEM certificate request".into());
    let [block] = <[_; 1]>::try_from(pem::parse_many(text).unwrap_or_default()).map_err(|_| unreadable())?;
    let parsed = X509CertificationRequest::from_der(block.contents()).ok();
    let (_, request) =
        parsed.filter(|(rest, _)| rest.is_empty() && block.tag() == "CERTIFICATE REQUEST").ok_or_else(unreadable)?;
    require!(request.verify_signature().is_ok(), "its signature does not verify");

    let info = &request.certification_request_info;
    let subject = &info.subject;
    let is_own_subject = texts(subject.iter_common_name()) == [user]
        && texts(subject.iter_organization()) == [NODES]
        && subject.iter_attributes().count() == 2;
    require!(is_own_subject, "its subject is {:?}, not O={NODES}, CN={user}", subject.to_string());

    let mut claims = Vec::new();
    for attribute in info.iter_attributes() {
        let ParsedCriAttribute::ExtensionRequest(requested) = attribute.parsed_attribute() else {
            return Err(Rejection(format!("it has the attribute {}, which no kubelet sends", attribute.oid)));
        };
        for extension in &requested.extensions {
            let sans = match extension.parsed_extension() {
                ParsedExtension::SubjectAlternativeName(sans) => &sans.general_names,
                ParsedExtension::BasicConstraints(it) if it.ca => return Err(Rejection("it asks to be a CA".into())),
                _ => return Err(Rejection(format!("it has the extension {}, which no kubelet sends", extension.oid))),
            };
            for san in sans {
                let claim = Name::from_san(san);
                claims.push(claim.ok_or_else(|| Rejection("it has a SAN that is no DNS name or address".into()))?);
            }
        }
    }
    require!(!claims.is_empty(), "it has no SAN");
    for claim in &claims {
        require!(is_one_host(claim), "it claims {claim}, which is not a plain host name");
    }
    Ok(claims)
}

/// No wildcard, and no name that a client might read as an address.
fn is_one_host(claim: &Name) -> bool {
    let Name::Dns(name) = claim else { return true };
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    name.split('.').all(is_label) && !name.bytes().all(|b| b.is_ascii_digit() || b == b'.')
}

fn other_owner(claim: &Name, requester: &str, nodes: &[Node], settings: &Settings) -> Option<String> {
    if let Some(owner) = reserved_for(claim, settings) {
        return Some(owner.to_owned());
    }
    // Not even for the control-plane host itself: any bootstrap token can become any node, and the agent issues those
    // hosts' certificates without a request.
    let listed = settings.nodes.iter().filter(|node| listed_names(node, settings).contains(claim));
    let listed = listed.map(|node| (node.name.as_str(), node.role == Role::ControlPlane));
    let registered = nodes.iter().filter(|node| Name::new(name_of(node)) == *claim || addresses(node).contains(claim));
    let registered = registered.map(|node| {
        (name_of(node), node.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(CONTROL_PLANE_LABEL)))
    });
    let this = &settings.node;
    let is_this = [Name::new(&this.name), Name::ip(this.address)].contains(claim) || aliases(settings).contains(claim);
    let this = is_this.then_some((this.name.as_str(), this.role == Role::ControlPlane));
    listed.chain(registered).chain(this).find_map(|(name, is_control_plane)| match is_control_plane {
        true => Some(format!("the API server on {name}")),
        false => (name != requester).then(|| format!("the node {name}")),
    })
}

fn reserved_for(claim: &Name, settings: &Settings) -> Option<&'static str> {
    if api_names(settings).iter().any(|name| name.covers(claim)) {
        return Some("the API servers");
    }
    if settings.konnectivity.as_ref().is_some_and(|it| Name::new(&it.endpoint.host) == *claim) {
        return Some("the Konnectivity servers");
    }
    let networking = &settings.networking;
    match claim {
        Name::Ip(address) if address.is_loopback() || address.is_unspecified() => Some("loopback"),
        Name::Ip(address) => {
            networking.service_subnets.iter().any(|subnet| subnet.contains(address)).then_some("the Service subnet")
        }
        Name::Dns(name) => {
            let is_under = |domain: &str| format!(".{name}").ends_with(&format!(".{}", Name::new(domain)));
            if name.starts_with("kubernetes.") {
                Some("the API servers")
            } else if is_under("localhost") || name.starts_with("localhost.") {
                Some("loopback")
            } else {
                (is_under("svc") || is_under(&networking.dns_domain)).then_some("the cluster's Services")
            }
        }
    }
}

fn listed_names(node: &ListedNode, settings: &Settings) -> Vec<Name> {
    // The domain that completes this host's name completes the others' too.
    let domains = settings.node.dns_names.iter().filter_map(|name| Some(name.split_once('.')?.1));
    let completed = domains.map(|domain| Name::new(&format!("{}.{domain}", node.name)));
    [&node.name, &node.host, &node.etcd_host].into_iter().map(|name| Name::new(name)).chain(completed).collect()
}

fn name_of(node: &Node) -> &str {
    node.metadata.name.as_deref().unwrap_or_default()
}

fn addresses(node: &Node) -> Vec<Name> {
    let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    addresses.map(|entry| Name::new(&entry.address)).collect()
}
