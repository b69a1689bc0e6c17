//! Which host is to hold a virtual IP, as etcd has it.
//!
//! That is a record. Under the alarm NOSPACE etcd writes no key, but it still deletes keys and agrees on roles. So a
//! host then adds a role that names it, and deletes the record. While there is no record, the latest role counts.

use std::net::IpAddr;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::etcd::{Store, records::Record, request::Request};

const ROLE: &str = "controlplane-agent-virtual-ip";

/// Hosts of every release compare the record byte for byte, so it can get no new field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub node: String,
    /// It asks another host to take over, and keeps the address until one has.
    pub is_leaving: bool,
    /// Makes each record differ from earlier ones.
    pub since: Timestamp,
}

impl Record for Holder {
    const KIND: &str = "virtual-ip";
}

/// Named `ROLE ADDRESS GENERATION IS_LEAVING NODE`. Of two in one generation, every host takes the same.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Role {
    generation: u64,
    is_leaving: bool,
    node: String,
}

impl Role {
    fn name(&self, address: &str) -> String {
        format!("{ROLE} {address} {} {} {}", self.generation, self.is_leaving, self.node)
    }

    fn parse(name: &str, address: &str) -> Option<Self> {
        let [ROLE, own, generation, is_leaving, node] = name.split(' ').collect::<Vec<_>>()[..] else { return None };
        let role =
            Self { generation: generation.parse().ok()?, is_leaving: is_leaving.parse().ok()?, node: node.into() };
        (own == address).then_some(role)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    Record(Holder),
    Role(Role),
}

impl Entry {
    pub fn holder(&self) -> Holder {
        match self {
            Self::Record(holder) => holder.clone(),
            Self::Role(it) => Holder { node: it.node.clone(), is_leaving: it.is_leaving, since: Timestamp::UNIX_EPOCH },
        }
    }
}

pub struct Register {
    store: Store,
    address: String,
}

impl Register {
    pub fn new(store: Store, address: IpAddr) -> Self {
        Self { store, address: address.to_string() }
    }

    pub async fn record(&self) -> Result<Option<Holder>> {
        self.store.get(&self.address).await
    }

    /// The latest comes last.
    async fn roles(&self) -> Result<Vec<Role>> {
        let mut roles =
            Vec::from_iter(self.store.roles().await?.iter().filter_map(|it| Role::parse(it, &self.address)));
        roles.sort();
        Ok(roles)
    }

    pub async fn read(&self) -> Result<Option<Entry>> {
        Ok(match self.record().await? {
            Some(holder) => Some(Entry::Record(holder)),
            None => self.roles().await?.pop().map(Entry::Role),
        })
    }

    /// Whether the entry was still `old`, and so was replaced.
    pub async fn replace(&self, old: Option<&Entry>, new: &Holder) -> Result<bool> {
        match self.write_record(old, new).await {
            Err(error) if error.to_string().contains("database space exceeded") => self.write_role(old, new).await,
            written => written,
        }
    }

    pub async fn write_record(&self, old: Option<&Entry>, new: &Holder) -> Result<bool> {
        let record = if let Some(Entry::Record(holder)) = old { Some(holder) } else { None };
        let is_written = self.store.replace(&self.address, record, new).await?;
        if is_written && matches!(old, Some(Entry::Role(_))) {
            // Roles that stay behind do not count beside a record.
            _ = self.delete_roles().await;
        }
        Ok(is_written)
    }

    async fn write_role(&self, old: Option<&Entry>, new: &Holder) -> Result<bool> {
        let earlier = self.roles().await?;
        if self.read().await?.as_ref() != old {
            return Ok(false);
        }
        let generation = earlier.last().map_or(0, |role| role.generation.saturating_add(1));
        let own = Role { generation, is_leaving: new.is_leaving, node: new.node.clone() };
        self.store.call(Request::AddRole(own.name(&self.address))).await?;
        self.store.delete::<Holder>(&self.address).await?;
        for role in earlier {
            self.store.call(Request::DeleteRole(role.name(&self.address))).await?;
        }
        Ok(self.read().await? == Some(Entry::Role(own)))
    }

    async fn delete_roles(&self) -> Result<()> {
        for role in self.roles().await? {
            self.store.call(Request::DeleteRole(role.name(&self.address))).await?;
        }
        Ok(())
    }

    /// When the address is no longer the cluster's.
    pub async fn forget(&self) -> Result<()> {
        self.delete_roles().await?;
        self.store.delete::<Holder>(&self.address).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_role_counts_only_for_its_own_address() {
        let role = Role { generation: 10, is_leaving: true, node: "cp1".into() };
        assert_eq!(Role::parse(&role.name("10.0.0.10"), "10.0.0.10"), Some(role.clone()));
        assert_eq!(Role::parse(&role.name("10.0.0.100"), "10.0.0.10"), None);
        assert_eq!(Role::parse("controlplane-agent-turn 1a2b cp1", "10.0.0.10"), None);
        assert!(Role { generation: 9, is_leaving: true, node: "cp2".into() } < role);
    }
}
