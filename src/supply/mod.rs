//! Programs, images and charts for hosts: from their makers, a mirror or a bundle. It runs on the operator's machine.

mod blob;
pub mod bundle;
mod cache;
pub mod config_files;
mod images;
mod packages;
pub mod registry;
pub mod route;
pub mod versions;

pub use blob::{Blob, append};
pub use cache::Cache;
pub use images::{is_for_workers, kubeadm_images, pause_image};
pub use packages::{Arch, Package, Release, agent_for, masked, packages_of};
