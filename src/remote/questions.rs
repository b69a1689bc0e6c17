//! What `apply` asks the agent on a host before it installs anything there.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::node::inspection::{Installation, Purpose};

/// The answer is a list of objections.
#[derive(Serialize, Deserialize)]
pub struct Inspect {
    pub config: Vec<u8>,
    pub purpose: Purpose,
    pub installation: Option<Installation>,
}

/// The answer is why the repository cannot be used, or null.
#[derive(Serialize, Deserialize)]
pub struct TryRepository {
    pub config: Vec<u8>,
    /// The files that the host still lacks, by their paths there.
    pub secrets: BTreeMap<String, Vec<u8>>,
    pub creates: bool,
    /// Then it must have no backup of this cluster's name.
    pub is_for_new_cluster: bool,
}
