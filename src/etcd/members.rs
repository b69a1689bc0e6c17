//! A cluster as it was seen at one moment, and the arithmetic of quorum.

use std::collections::BTreeSet;

use crate::config::Version;

#[derive(Clone, Debug)]
pub struct Cluster {
    pub id: u64,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub id: u64,
    /// Empty until the member has started once.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub learner: bool,
    /// `None` when it did not answer.
    pub status: Option<MemberStatus>,
}

/// What a member says of itself.
#[derive(Clone, Debug)]
pub struct MemberStatus {
    /// Where it answered.
    pub url: String,
    /// It completed a linearizable read, so it is current and in touch with a quorum.
    pub serving: bool,
    pub leader: bool,
    pub version: Version,
    /// From 3.6: the minor that its data has been raised to, once every member ran that one.
    pub storage_version: Option<Version>,
    pub revision: i64,
    pub raft_index: u64,
    pub size: u64,
    pub size_in_use: u64,
    pub alarms: Vec<String>,
}

/// While one is raised, etcd grants no lease and takes no write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Alarm {
    /// It may have been removed since. 0 if etcd could not tell which member is corrupt.
    pub member: u64,
    /// CORRUPT, or else NOSPACE.
    pub is_corruption: bool,
}

impl Alarm {
    /// As in `memberID:1 alarm:NOSPACE`. An ID of 0 is left out.
    fn parse(text: &str) -> Self {
        let member = text.split_whitespace().find_map(|word| word.strip_prefix("memberID:")?.parse().ok());
        Self { member: member.unwrap_or(0), is_corruption: !text.contains("NOSPACE") }
    }
}

pub fn quorum(voters: usize) -> usize {
    voters / 2 + 1
}

impl Member {
    pub fn is_serving(&self) -> bool {
        !self.learner && self.status.as_ref().is_some_and(|status| status.serving)
    }

    pub fn is_leader(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.leader)
    }

    /// Its name, or for a member that never started its peer URL.
    pub fn label(&self) -> &str {
        if self.name.is_empty() { self.peer_urls.first().map_or("?", String::as_str) } else { &self.name }
    }

    /// Exactly, never by prefix: `cp1` is not `cp10`.
    pub fn matches(&self, name: &str, peer_url: &str) -> bool {
        self.name == name || self.peer_urls.iter().any(|url| url == peer_url)
    }

    /// The hosts in its peer URLs.
    pub fn hosts(&self) -> Vec<String> {
        self.peer_urls.iter().filter_map(|url| url_host(url)).collect()
    }
}

pub fn url_host(url: &str) -> Option<String> {
    Some(url.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned())
}

impl Cluster {
    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| !member.learner)
    }

    pub fn serving(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_serving())
    }

    pub fn statuses(&self) -> impl Iterator<Item = &MemberStatus> {
        self.members.iter().filter_map(|member| member.status.as_ref())
    }

    pub fn member(&self, id: u64) -> Option<&Member> {
        self.members.iter().find(|member| member.id == id)
    }

    /// One linearizable read proves it, however few members this host can reach.
    pub fn has_quorum(&self) -> bool {
        self.serving().next().is_some()
    }

    pub fn revision(&self) -> i64 {
        self.statuses().map(|status| status.revision).max().unwrap_or(0)
    }

    /// Every member reports the alarms of all.
    pub fn alarms(&self) -> BTreeSet<Alarm> {
        self.statuses().flat_map(|status| &status.alarms).map(|text| Alarm::parse(text)).collect()
    }

    pub fn has_alarm(&self) -> bool {
        !self.alarms().is_empty()
    }

    pub fn is_out_of_space(&self) -> bool {
        self.alarms().iter().any(|alarm| !alarm.is_corruption)
    }

    pub fn has_corruption(&self) -> bool {
        self.alarms().iter().any(|alarm| alarm.is_corruption)
    }

    pub fn is_corrupt(&self, member: u64) -> bool {
        self.alarms().contains(&Alarm { member, is_corruption: true })
    }

    pub fn largest_database(&self) -> u64 {
        self.statuses().map(|status| status.size).max().unwrap_or(0)
    }

    /// Whether a database has more than four fifths of the quota.
    pub fn is_near(&self, quota: u64) -> bool {
        self.largest_database() > quota / 5 * 4
    }

    /// The labels of the members that answer, for a message.
    pub fn answering(&self) -> String {
        Vec::from_iter(self.members.iter().filter(|member| member.status.is_some()).map(Member::label)).join(", ")
    }

    /// The labels of the members that do not serve.
    pub fn unhealthy_members(&self) -> Vec<String> {
        self.members.iter().filter(|member| !member.is_serving()).map(|member| member.label().to_owned()).collect()
    }

    fn serving_without(&self, id: u64) -> usize {
        self.serving().filter(|member| member.id != id).count()
    }

    /// Whether a quorum is seen to serve with this member down but still counted.
    pub fn survives_stopping(&self, id: u64) -> bool {
        self.serving_without(id) >= quorum(self.voters().count())
    }

    /// Whether the cluster that would result has a quorum that is seen to serve.
    pub fn survives_removing(&self, id: u64) -> bool {
        self.serving_without(id) >= quorum(self.voters().filter(|member| member.id != id).count())
    }

    /// The most current other member, to hand the leadership to.
    pub fn successor(&self, id: u64) -> Option<&Member> {
        let rank = |member: &&Member| member.status.as_ref().map(|status| (status.version, status.raft_index));
        self.serving().filter(|member| member.id != id).max_by_key(rank)
    }
}

#[cfg(test)]
impl Cluster {
    /// One letter a member, named `cp1` on: `L`eader, `s`erving, `a`nswering without quorum, `d`ead,
    /// `y` a syncing learner, `x` a dead learner.
    pub fn sketch(states: &str) -> Self {
        let member = |(state, n): (char, u64)| Member {
            id: n,
            name: format!("cp{n}"),
            peer_urls: vec![format!("https://10.0.0.{n}:2380")],
            client_urls: vec![format!("https://10.0.0.{n}:2379")],
            learner: "xy".contains(state),
            status: "Lsay".contains(state).then(|| MemberStatus {
                url: format!("https://10.0.0.{n}:2379"),
                serving: "Ls".contains(state),
                leader: state == 'L',
                version: Version::new(3, 5, 16),
                storage_version: None,
                revision: 100,
                raft_index: 100,
                size: 0,
                size_in_use: 0,
                alarms: Vec::new(),
            }),
        };
        Self { id: 1, members: states.chars().zip(1..).map(member).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stopping_and_removing_the_first_member_are_judged_by_what_is_left() {
        for (states, stop, remove) in [
            ("L", false, false),
            ("Ls", false, true),
            ("Lss", true, true),
            ("Lsd", false, false),
            ("dLs", true, true),
            ("Lsy", false, true),
            ("Lssd", false, true),
            ("Lssdd", false, false),
            ("xL", true, true),
            ("daa", false, false),
        ] {
            let cluster = Cluster::sketch(states);
            assert_eq!((cluster.survives_stopping(1), cluster.survives_removing(1)), (stop, remove), "{states}");
        }
    }

    #[test]
    fn members_match_exactly() {
        let cluster = Cluster::sketch("Lsssssssss");
        let matching: Vec<_> = cluster.members.iter().filter(|m| m.matches("cp1", "https://10.0.0.1:2380")).collect();
        assert_eq!(matching.len(), 1);
    }
}
