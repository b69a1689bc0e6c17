//! Every credential of a host, under kubeadm's names. Apart from `read`, `tls` and the one-time key, all is a function of the
//! settings, a set of files and the time.

mod authority;
mod crypto;
pub mod csr;
mod edit_stored;
mod encoding;
mod encryption;
mod extend;
mod fitness;
mod identity;
mod inspect;
mod issue;
mod kubeconfig;
mod layout;
mod leaves;
mod lineage;
mod new_keys;
mod node_trust;
mod one_time_key;
mod phases;
mod probes;
mod problem;
mod shared;
mod sign;
#[cfg(test)]
mod tests;
mod tls;
mod tokens;
mod x509;

pub use authority::{ca_pin, ca_pins, check_authorities, share_a_ca, signing_certificate};
pub use crypto::{decrypt_stored, encryption_keys, random, random_hex, seal, sha256_hex, unseal};
pub use edit_stored::{edit_stored, has_kms_of};
pub use encoding::decode_base64;
pub use encryption::is_stored_in_clear;
pub use extend::{Extended, authorities, extend_authorities, later_authorities};
pub use fitness::State;
pub use identity::{
    Identity, Issued, api_identity, etcd_identity, is_current_kubeconfig, is_issued_by, kubeconfig, node_name,
    status_identity,
};
pub use inspect::{Report, inspect};
pub use issue::{Scope, issue, without_admin_group};
pub use layout::{consumers, is_leaf, is_shared, read};
pub use leaves::{API_SERVER_CERT, ETCD_PEER_CERT, ETCD_SERVER_CERT, KUBELET_CLIENT_OF_API_SERVER, unlisted_names};
pub use lineage::{Key, KeySet, Lineage, Phase, Rotation, Sides};
pub use node_trust::{NodeTrust, Renewal};
pub use one_time_key::{OneTimeKey, seal_to};
pub use phases::{Edits, edited, keys_for_older_data};
pub use probes::{PROBE_USER, Probe};
pub use problem::Problem;
pub use shared::{fingerprints, found, sealing_key};
pub use tls::{KUBELET_PORT, acceptor, accepts_client, presented, served};
pub use tokens::{key_id_of_token, key_ids_in};
