//! kubeadm: its input, running its phases, and the manifests that it makes.

pub mod minor;
mod program;
pub mod render;
pub mod spelling;
pub mod static_pod;

pub use program::{Input, Kubeadm};
