//! What `podNetwork: routed` sets in the host's kernel so that the pods' packets pass.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use ipnet::IpNet;

use super::{
    Host,
    links::Netlink,
    nftables::{Chain, End, Family, Hook, Match, Rule, Table, Verdict, forwarding},
    process::Run,
};

const NAT_TABLE: &str = "controlplane-agent";
pub const POLICY_TABLE: &str = "controlplane-agent-policies";
const COMMAND: Duration = Duration::from_secs(5);

/// Traffic that leaves the pods' network gets the host's address.
pub fn masquerading(subnet: IpNet) -> Table {
    let rule = Rule(vec![Match::In(End::Source, subnet), Match::NotIn(End::Destination, subnet)], Verdict::Masquerade);
    let chains = vec![Chain { name: "pods", hook: Hook::SourceNat, rules: vec![rule] }];
    Table { chains, ..Table::empty(NAT_TABLE, Family::of(subnet.addr())) }
}

/// As [`forwarding::allow`], for a host whose iptables do not use nf_tables.
pub async fn allow_in_legacy_iptables(host: &Host, subnets: &[IpNet]) -> Result<()> {
    for (family, name) in [(Family::Ipv4, "ip"), (Family::Ipv6, "ip6")] {
        let tables = std::fs::read_to_string(format!("/proc/net/{name}_tables_names")).unwrap_or_default();
        let programs = [format!("{name}tables-legacy"), format!("{name}tables")];
        let program = programs.iter().find(|it| host.find_program(it).is_some());
        let Some(program) = program.filter(|_| tables.lines().any(|table| table == "filter")) else { continue };
        let run = async |words: &[String]| host.command(program)?.arg("--wait").args(words).run(COMMAND).await;
        let listed = String::from_utf8(run(&["-S".into(), "FORWARD".into()]).await?)?;
        let own = Vec::from_iter(subnets.iter().copied().filter(|it| Family::of(it.addr()) == family));
        for change in legacy_changes(&listed, &own) {
            run(&change).await?;
        }
    }
    Ok(())
}

/// The arguments for iptables. `listed` is the chain as `iptables -S` prints it.
fn legacy_changes(listed: &str, subnets: &[IpNet]) -> Vec<Vec<String>> {
    let rules = Vec::from_iter(listed.lines().filter_map(|line| line.strip_prefix("-A FORWARD ")));
    let is_own = |rule: &&&str| rule.contains(forwarding::MARK);
    let is_refusal = |rule: &&str| rule.starts_with("-j DROP") || rule.starts_with("-j REJECT");
    let refusal = rules.iter().position(is_refusal);
    let subnets = if refusal.is_some() || listed.contains("-P FORWARD DROP") { subnets } else { &[] };
    let (own, reached) = (Vec::from_iter(rules.iter().filter(is_own)), &rules[..refusal.unwrap_or(rules.len())]);
    if own.len() == subnets.len() * 2 && reached.iter().filter(is_own).count() == own.len() {
        return Vec::new();
    }
    let place = reached.iter().filter(|rule| !is_own(rule)).count() + 1;
    let accept =
        |match_: String| format!("-I FORWARD {place} {match_} -m comment --comment '{}' -j ACCEPT", forwarding::MARK);
    let added = subnets.iter().flat_map(|subnet| [format!("-s {subnet}"), format!("-d {subnet}")]).map(accept);
    own.iter().map(|rule| format!("-D FORWARD {rule}")).chain(added).filter_map(|line| shlex::split(&line)).collect()
}

/// Every route and rule of the pod network.
pub async fn remove(host: &Host) -> Result<()> {
    Netlink::open()?.set_routes(&BTreeMap::new()).await?;
    for family in Family::BOTH {
        [NAT_TABLE, POLICY_TABLE].into_iter().try_for_each(|name| Table::empty(name, family).put_in_place())?;
    }
    forwarding::allow(&[])?;
    allow_in_legacy_iptables(host, &[]).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pods_rules_go_after_the_owners_and_before_a_final_refusal() {
        let own = "-A FORWARD -s 10.244.0.0/16 -m comment --comment \"controlplane-agent: pods\" -j ACCEPT\n".repeat(2);
        let (docker, reject) =
            ("-A FORWARD -j DOCKER-USER\n", "-A FORWARD -j REJECT --reject-with icmp-host-prohibited\n");
        for (listed, expected) in [
            (format!("-P FORWARD ACCEPT\n{docker}"), ""),
            (format!("-P FORWARD DROP\n{docker}"), "-I 2, -I 2"),
            (format!("-P FORWARD DROP\n{docker}{own}"), ""),
            (format!("-P FORWARD ACCEPT\n{reject}{docker}"), "-I 1, -I 1"),
            (format!("-P FORWARD DROP\n{reject}{own}"), "-D -s, -D -s, -I 1, -I 1"),
            (format!("-P FORWARD ACCEPT\n{own}"), "-D -s, -D -s"),
        ] {
            let changes = legacy_changes(&listed, &["10.244.0.0/16".parse().unwrap()]);
            let found = Vec::from_iter(changes.iter().map(|words| format!("{} {}", words[0], words[2])));
            assert_eq!(found.join(", "), expected, "{listed}");
        }
    }
}
