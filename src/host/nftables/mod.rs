//! The kernel's packet filter, without the program `nft`, which many hosts lack.

pub mod forwarding;
mod rule;
mod wire;

use anyhow::Result;
use ipnet::IpNet;
use nix::libc::{NLM_F_APPEND, NLM_F_CREATE};
pub use rule::{End, Family, Match, Rule, Verdict};
pub use wire::generation;
use wire::{Attributes, Batch, Verb};

/// In one message, whose lists have at most 64 KiB.
const ELEMENTS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hook {
    /// After the address translation of Services.
    Forward,
    SourceNat,
}

/// A packet that no rule decides on is accepted. That ends only this chain, and a drop in any other still counts.
#[derive(Clone, Debug, PartialEq)]
pub struct Chain {
    pub name: &'static str,
    pub hook: Hook,
    pub rules: Vec<Rule>,
}

/// One of the agent's own. With no chains it does not exist.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub name: &'static str,
    pub family: Family,
    pub sets: Vec<Vec<IpNet>>,
    pub chains: Vec<Chain>,
}

impl Table {
    pub fn empty(name: &'static str, family: Family) -> Self {
        Self { name, family, sets: Vec::new(), chains: Vec::new() }
    }

    /// Returns its place, for [`Match::InSet`].
    pub fn add_set(&mut self, subnets: impl IntoIterator<Item = IpNet>) -> usize {
        let own = Vec::from_iter(subnets.into_iter().filter(|it| Family::of(it.addr()) == self.family));
        let set = IpNet::aggregate(&own);
        self.sets.iter().position(|known| *known == set).unwrap_or_else(|| {
            self.sets.push(set);
            self.sets.len() - 1
        })
    }

    /// Every message about a table names it first.
    fn named(&self) -> Attributes {
        Attributes::default().text(1, self.name)
    }

    /// Whether the kernel still has it, as far as the number of rules can tell.
    pub fn is_in_place(&self) -> Result<bool> {
        let rules = wire::list(Verb::GetRule, self.family as u8, &self.named())?;
        Ok(rules.len() == self.chains.iter().map(|chain| chain.rules.len()).sum::<usize>())
    }

    /// Replaces the kernel's table of this name in one step.
    pub fn put_in_place(&self) -> Result<()> {
        let mut batch = Batch::default();
        let mut add = |verb, flags, attributes: Attributes| batch.add(verb, flags, self.family as u8, &attributes);
        // Deleting one that does not exist would fail.
        add(Verb::NewTable, NLM_F_CREATE, self.named());
        add(Verb::DeleteTable, 0, self.named());
        if !self.chains.is_empty() {
            add(Verb::NewTable, NLM_F_CREATE, self.named());
        }
        for (index, subnets) in self.sets.iter().enumerate() {
            let named = self.named().text(2, &rule::set_name(index));
            add(Verb::NewSet, NLM_F_CREATE, self.set_definition(named.clone(), index));
            for part in elements(subnets).chunks(ELEMENTS) {
                add(Verb::NewElements, NLM_F_CREATE, named.clone().list(3, part.to_vec()));
            }
        }
        for chain in &self.chains {
            add(Verb::NewChain, NLM_F_CREATE, self.chain_definition(chain));
            for rule in &chain.rules {
                let attributes = self.named().text(2, chain.name).list(4, rule.expressions(self.family));
                add(Verb::NewRule, NLM_F_CREATE | NLM_F_APPEND, attributes);
            }
        }
        batch.commit()
    }

    fn set_definition(&self, named: Attributes, index: usize) -> Attributes {
        const OF_INTERVALS: u32 = 4;
        // It only tells `nft` how to print the set.
        let address_type = if self.family == Family::Ipv4 { 7 } else { 8 };
        named
            .number(3, OF_INTERVALS)
            .number(4, address_type)
            .number(5, self.family.address_bytes())
            .number(10, index as u32)
    }

    fn chain_definition(&self, chain: &Chain) -> Attributes {
        let (kind, hook, priority) = match chain.hook {
            Hook::Forward => ("filter", 2, -5_i32),
            Hook::SourceNat => ("nat", 4, 100),
        };
        let hook = Attributes::default().number(1, hook).number(2, priority.cast_unsigned());
        self.named().text(3, chain.name).nested(4, hook).text(7, kind)
    }
}

/// An interval is its first address, and the one after its last. `subnets` are in order, and none overlap.
fn elements(subnets: &[IpNet]) -> Vec<Attributes> {
    const END_OF_INTERVAL: u32 = 1;
    let element = |address: &[u8]| Attributes::default().nested(1, rule::value(address));
    let mut bounds: Vec<Vec<u8>> = Vec::new();
    for subnet in subnets {
        let first = rule::octets(subnet.network());
        // One that begins where the last has ended continues it.
        if bounds.pop_if(|end| *end == first).is_none() {
            bounds.push(first);
        }
        bounds.extend(successor(rule::octets(subnet.broadcast())));
    }
    let bound = |(index, address): (usize, &Vec<u8>)| match index % 2 {
        0 => element(address),
        _ => element(address).number(3, END_OF_INTERVAL),
    };
    bounds.iter().enumerate().map(bound).collect()
}

/// `None` for the very last address.
fn successor(mut address: Vec<u8>) -> Option<Vec<u8>> {
    let place = address.iter().rposition(|byte| *byte < u8::MAX)?;
    address[place] += 1;
    address[place + 1..].fill(0);
    Some(address)
}
