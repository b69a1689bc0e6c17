//! Letting the pods' packets through other programs' chains, such as those of Docker, ufw and `iptables`.
//!
//! A drop in any chain is final, so the agent's own table cannot do this. Its rules go after the owner's, just before
//! whatever refuses the rest.

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::libc::{NLM_F_APPEND, NLM_F_CREATE};

use super::{
    End, Family, Match, Rule, Verdict,
    wire::{self, Attributes, Batch, Verb},
};

/// The comment of each rule that the agent adds.
pub const MARK: &str = "controlplane-agent: pods";
const BOTH_FAMILIES: u8 = 1;
const DROP: u32 = 0;
/// firewalld decides by zones, and writes its table again at each reload.
const FIREWALLD: &str = "firewalld";

struct ForeignChain {
    family: u8,
    table: String,
    name: String,
    drops_by_default: bool,
}

/// What a rule does with every packet that reaches it.
enum Outcome {
    Refuses,
    JumpsTo(String),
    Other,
}

fn comment() -> Vec<u8> {
    [&[0, MARK.len() as u8 + 1], MARK.as_bytes(), &[0]].concat()
}

/// `iptables-restore` keeps the comment, and may store it elsewhere in the rule.
fn is_own(rule: &Attributes) -> bool {
    let has_mark = |bytes: &[u8]| bytes.windows(MARK.len()).any(|it| it == MARK.as_bytes());
    [4, 7].into_iter().filter_map(|number| rule.get(number)).any(has_mark)
}

fn outcome(rule: &Attributes) -> Outcome {
    for expression in rule.get_nested(4).items() {
        let data = expression.get_nested(2);
        let verdict = data.get_nested(2).get_nested(2);
        match (&*expression.get_text(1), &*data.get_text(1)) {
            ("counter" | "log", _) | ("match", "comment") => {}
            ("reject", _) | ("target", "REJECT") => return Outcome::Refuses,
            ("immediate", _) if verdict.get_number(1) == Some(DROP) => return Outcome::Refuses,
            ("immediate", _) if verdict.get(2).is_some() => return Outcome::JumpsTo(verdict.get_text(2)),
            _ => break,
        }
    }
    Outcome::Other
}

impl ForeignChain {
    fn all() -> Result<Vec<Self>> {
        const FORWARD: u32 = 2;
        let families = [BOTH_FAMILIES, Family::Ipv4 as u8, Family::Ipv6 as u8];
        let mut found = Vec::new();
        for (family, chain) in wire::list(Verb::GetChain, 0, &Attributes::default())? {
            let table = chain.get_text(1);
            let is_foreign = table != FIREWALLD && !table.starts_with("controlplane-agent");
            if is_foreign && families.contains(&family) && chain.get_nested(4).get_number(1) == Some(FORWARD) {
                let drops_by_default = chain.get_number(5) == Some(DROP);
                found.push(Self { family, table, name: chain.get_text(3), drops_by_default });
            }
        }
        Ok(found)
    }

    fn place(&self, chain: &str) -> Attributes {
        Attributes::default().text(1, &self.table).text(2, chain)
    }

    fn rules_of(&self, chain: &str) -> Result<Vec<Attributes>> {
        Ok(wire::list(Verb::GetRule, self.family, &self.place(chain))?.into_iter().map(|(_, rule)| rule).collect())
    }

    /// The place of the first rule that refuses all that is left, itself or at the end of the chain that it jumps to.
    fn final_refusal(&self, rules: &[Attributes]) -> Result<Option<usize>> {
        for (index, rule) in rules.iter().enumerate() {
            let outcome = match outcome(rule) {
                Outcome::JumpsTo(chain) => self.rules_of(&chain)?.last().map_or(Outcome::Other, outcome),
                other => other,
            };
            if matches!(outcome, Outcome::Refuses) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn wanted(&self, subnets: &[IpNet]) -> Vec<(Family, Rule)> {
        let mut rules = Vec::new();
        for subnet in subnets {
            let family = Family::of(subnet.addr());
            let scope = (self.family == BOTH_FAMILIES).then_some(Match::Family(family));
            if scope.is_some() || self.family == family as u8 {
                let matches = |end| scope.clone().into_iter().chain([Match::In(end, *subnet)]).collect();
                rules.extend([End::Source, End::Destination].map(|end| (family, Rule(matches(end), Verdict::Accept))));
            }
        }
        rules
    }

    fn allow(&self, subnets: &[IpNet]) -> Result<()> {
        let rules = self.rules_of(&self.name)?;
        let refusal = self.final_refusal(&rules)?;
        let wanted = if self.drops_by_default || refusal.is_some() { self.wanted(subnets) } else { Vec::new() };
        let own = Vec::from_iter(rules.iter().filter(|rule| is_own(rule)));
        let in_effect = rules[..refusal.unwrap_or(rules.len())].iter().filter(|rule| is_own(rule)).count();
        if own.len() == wanted.len() && in_effect == wanted.len() {
            return Ok(());
        }
        let (mut batch, handle) = (Batch::default(), |rule: &Attributes| rule.get(3).unwrap_or_default().to_vec());
        for rule in own {
            batch.add(Verb::DeleteRule, 0, self.family, &self.place(&self.name).bytes(3, &handle(rule)));
        }
        for (family, rule) in wanted {
            let new = self.place(&self.name).list(4, rule.expressions(family)).bytes(7, &comment());
            match refusal {
                Some(index) => {
                    batch.add(Verb::NewRule, NLM_F_CREATE, self.family, &new.bytes(6, &handle(&rules[index])))
                }
                None => batch.add(Verb::NewRule, NLM_F_CREATE | NLM_F_APPEND, self.family, &new),
            }
        }
        batch.commit()
    }
}

/// With no subnets, it removes the agent's rules.
pub fn allow(subnets: &[IpNet]) -> Result<()> {
    for chain in ForeignChain::all()? {
        let failed = || format!("cannot change the chain {} of the table {}", chain.name, chain.table);
        chain.allow(subnets).with_context(failed)?;
    }
    Ok(())
}
