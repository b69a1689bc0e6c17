//! kubeadm: its input, running its phases, and the manifests that it makes.

pub mod flag_history;
pub mod minor;
mod program;
pub mod render;
pub mod spelling;
pub mod static_pod;
pub mod unknown_keys;

pub use program::{Input, Kubeadm, SYSTEM_VERIFICATION};
