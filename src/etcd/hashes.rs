//! Whether the members have the same data. etcd's own check would raise CORRUPT, which stops the whole cluster.

use futures::future::join_all;
use itertools::Itertools;

use super::{
    Cluster, Etcd, Member,
    request::{Reply, Request},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Comparison {
    /// Their hashes cannot be compared now.
    #[default]
    Unknown,
    Same,
    /// This member differs from the others, which agree and are at least two.
    OneDiffers(u64),
    /// Nothing shows that one member alone is wrong.
    Split,
}

#[derive(Clone, Copy)]
struct Hash {
    member: u64,
    value: u32,
    compacted: i64,
}

impl Etcd {
    /// Among the members that serve. etcd's versions do not all hash the same keys.
    pub async fn compare(&self, cluster: &Cluster) -> Comparison {
        let statuses = || cluster.serving().filter_map(|member| member.status.as_ref());
        let Some(revision) = statuses().map(|it| it.revision).min() else { return Comparison::Unknown };
        if !statuses().map(|it| it.version).all_equal() {
            return Comparison::Unknown;
        }
        if statuses().count() == 1 {
            return Comparison::Same;
        }
        let hash = async |member: &Member| match self.call(&member.status.as_ref()?.url, &Request::Hash(revision)).await
        {
            Ok(Reply::Hash { hash, compacted }) => Some(Hash { member: member.id, value: hash, compacted }),
            _ => None,
        };
        let hashes: Option<Vec<_>> = join_all(cluster.serving().map(hash)).await.into_iter().collect();
        hashes.map_or(Comparison::Unknown, |hashes| judge(&hashes))
    }
}

fn judge(hashes: &[Hash]) -> Comparison {
    if !hashes.iter().map(|it| it.compacted).all_equal() {
        return Comparison::Unknown;
    }
    let groups = hashes.iter().into_group_map_by(|it| it.value).into_values().sorted_by_key(Vec::len).collect_vec();
    match &groups[..] {
        [_] => Comparison::Same,
        [odd, others] if odd.len() == 1 && others.len() > 1 => Comparison::OneDiffers(odd[0].member),
        _ => Comparison::Split,
    }
}

#[cfg(test)]
mod tests {
    use super::{Comparison::*, *};

    #[test]
    fn only_one_member_against_all_others_is_named() {
        // A letter is a hash, and a capital one is of another compaction.
        for (letters, expected) in [
            ("aaa", Same),
            ("aba", OneDiffers(2)),
            ("ab", Split),
            ("abc", Split),
            ("aaabb", Split),
            ("aaabc", Split),
            ("aaB", Unknown),
        ] {
            let hash = |(letter, member): (char, u64)| Hash {
                member,
                value: letter.into(),
                compacted: letter.is_uppercase().into(),
            };
            assert_eq!(judge(&letters.chars().zip(1..).map(hash).collect_vec()), expected, "{letters}");
        }
    }
}
