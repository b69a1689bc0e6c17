//! Keeps the node's packet filter as the pod network needs it, whatever else changes or flushes it.

use anyhow::Result;
use ipnet::IpNet;

use crate::host::nftables::{self, Table, forwarding};

/// The tables that this process has put in place, and the kernel's generation when they were last seen to be there.
#[derive(Default)]
pub struct OwnTables {
    tables: Vec<Table>,
    generation: Option<u32>,
}

impl OwnTables {
    pub fn ensure(&mut self, wanted: &[Table]) -> Result<()> {
        let generation = Some(nftables::generation()?);
        for table in wanted {
            if !self.tables.contains(table) || (generation != self.generation && !table.is_in_place()?) {
                table.put_in_place()?;
            }
        }
        if self.tables != wanted {
            self.tables = wanted.into();
        }
        self.generation = generation;
        Ok(())
    }
}

/// The kernel's generation when other programs' chains were last seen to let the pods through.
#[derive(Default)]
pub struct ForeignChains(Option<u32>);

impl ForeignChains {
    pub fn ensure(&mut self, subnets: &[IpNet]) -> Result<()> {
        let generation = Some(nftables::generation()?);
        if generation != self.0 {
            forwarding::allow(subnets)?;
            self.0 = generation;
        }
        Ok(())
    }
}
