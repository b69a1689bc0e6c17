//! Programs, images and charts for hosts: from their makers, a mirror or a bundle. It runs on the operator's machine.

mod blob;
pub mod bundle;
mod packages;
pub mod registry;

pub use blob::{Blob, append};
pub use packages::{Arch, Package, Release, agent_for, masked, packages_of, pause_image};
