//! kubeadm

pub mod minor;
pub mod render;
