//! Which hosts a run reboots, and in which order.

use super::Request;
use crate::{
    base::{Refusal, refuse, refuse_unless},
    node::maintenance::End,
    remote::questions::Readiness,
};

pub struct Candidate {
    pub name: String,
    pub is_control_plane: bool,
    pub readiness: Readiness,
}

pub struct Plan {
    /// Of the candidates.
    pub order: Vec<usize>,
    /// An earlier run with the same options has not finished.
    pub continues: bool,
}

pub fn plan(hosts: &[Candidate], control_planes: usize, request: &Request) -> Result<Plan, Refusal> {
    let id = Some(request.id());
    let is_rebooting = |host: &Candidate| host.readiness.end == Some(End::AfterReboot);
    let continues = hosts.iter().any(|host| host.readiness.due_for == id);
    // A host that `agent reboot` has left in maintenance is its to finish, also with a corrected command.
    if let Some(host) =
        hosts.iter().find(|it| it.readiness.end == Some(End::ByCommand) && it.readiness.due_for.is_none())
    {
        refuse!("{0} is in maintenance; run `agent maintenance end` on {0}, or leave it out with --skip", host.name);
    }
    let is_due = |host: &Candidate| match continues {
        _ if host.readiness.end.is_some() => true,
        true => host.readiness.due_for == id,
        false => !request.only_if_required || request.command.is_some() || host.readiness.is_reboot_required,
    };
    let mut order = Vec::from_iter((0..hosts.len()).filter(|index| is_due(&hosts[*index])));
    // With the leader last, the leadership moves only once. A request can fail each time.
    let rank = |host: &Candidate| (host.readiness.end.is_none(), !host.is_control_plane, host.readiness.leads_etcd);
    order.sort_by_key(|index| rank(&hosts[*index]));
    let stops_member = order.iter().any(|index| hosts[*index].is_control_plane && !is_rebooting(&hosts[*index]));
    refuse_unless!(
        !stops_member || control_planes >= 3 || request.accepts_lost_quorum,
        "with fewer than three control-plane hosts, the API is down while one of them reboots; pass --lose-quorum"
    );
    Ok(Plan { order, continues })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a host with its signs: `!` needs a reboot, `*` is due, `+` is rebooting, `=` is in maintenance, `^` leads.
    fn outcome(hosts: &str, only_if_required: bool, command: Option<&str>) -> String {
        let request = Request {
            selection: Default::default(),
            command: command.map(String::from),
            only_if_required,
            accepts_lost_quorum: false,
            timeout: Default::default(),
            can_ask: false,
        };
        let host = |word: &str| {
            let name = word.trim_end_matches(['!', '*', '+', '=', '^']).to_owned();
            let readiness = Readiness {
                cluster: None,
                node: name.clone(),
                end: word.contains('+').then_some(End::AfterReboot).or(word.contains('=').then_some(End::ByCommand)),
                has_rebooted: false,
                leads_etcd: word.contains('^'),
                is_reboot_required: word.contains('!'),
                due_for: word.contains('*').then(|| request.id()),
            };
            Candidate { is_control_plane: name.starts_with('c'), name, readiness }
        };
        let hosts = Vec::from_iter(hosts.split(' ').map(host));
        match plan(&hosts, hosts.iter().filter(|it| it.is_control_plane).count(), &request) {
            Ok(plan) => Vec::from_iter(plan.order.iter().map(|index| hosts[*index].name.as_str())).join(" "),
            Err(refusal) => refusal.to_string().split("--").last().unwrap().into(),
        }
    }

    #[test]
    fn a_host_that_is_down_comes_first_and_none_is_done_twice() {
        for (hosts, only_if_required, command, expected) in [
            ("w1 c1 c2 c3", false, None, "c1 c2 c3 w1"),
            ("w1 c1^ c2 c3", false, None, "c2 c3 c1 w1"),
            ("w1! c1 c2! c3", true, None, "c2 w1"),
            ("w1 c1 c2 c3", true, None, ""),
            ("w1 c1 c2 c3", true, Some("upgrade"), "c1 c2 c3 w1"),
            ("w1* c1 c2* c3+", false, None, "c3 c2 w1"),
            ("w1* c1 c2 c3=*", false, Some("upgrade"), "c3 w1"),
            ("w1= c1 c2 c3", false, None, "skip"),
            ("w1 c1", false, None, "lose-quorum"),
            ("w1! c1", true, None, "w1"),
        ] {
            assert_eq!(outcome(hosts, only_if_required, command), expected, "{hosts}");
        }
    }
}
