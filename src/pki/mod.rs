//! Every credential of a host, under kubeadm's names. Apart from `read` and `presented`, all is a function of the
//! settings, a set of files and the time.

mod authority;
mod crypto;
pub mod csr;
mod fitness;
mod identity;
mod inspect;
mod issue;
mod kubeconfig;
mod layout;
mod leaves;
mod problem;
mod shared;
mod sign;
#[cfg(test)]
mod tests;
mod tls;
mod x509;

pub use authority::{ca_pin, check_authorities};
pub use crypto::{decrypt_stored, random_hex, seal, sha256_hex, unseal};
pub use fitness::State;
pub use identity::{Identity, api_identity, etcd_identity, is_issued_by, kubeconfig};
pub use inspect::{Report, inspect};
pub use issue::{Scope, issue, without_admin_group};
pub use layout::{consumers, is_leaf, is_shared, read};
pub use leaves::{KUBELET_CLIENT_OF_API_SERVER, unlisted_api_names};
pub use problem::Problem;
pub use shared::found;
pub use tls::{presented, served};
