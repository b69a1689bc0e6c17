//! The fake etcd: a majority of voters that are in touch commits, and every member in touch has what was committed.

use std::{path::Path, rc::Rc, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{
    disk,
    world::{Edit, Log, Peer, Raft, World},
};
use crate::{
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint, Version},
    etcd::{
        Member, MemberStatus,
        data::{self, Data, Owner},
        lock,
        members::{quorum, url_host},
        request::{Condition, Reply, Request, Stored},
        snapshot,
        survey::Sighting,
    },
    kubeadm::static_pod::{ETCD, StaticPod},
};

impl Raft {
    pub fn commit(&mut self, change: impl FnOnce(&mut Log)) {
        let log = Rc::make_mut(&mut self.committed);
        log.revision += 1;
        change(log);
        if !self.history.is_empty() {
            self.history.insert(log.revision, self.committed.clone());
        }
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.committed.peers.iter().filter(|peer| !peer.is_learner)
    }

    pub fn end_lease(&mut self, lease: i64) -> bool {
        self.commit(|log| log.keys.retain(|_, stored| stored.lease != lease));
        self.leases.remove(&lease).is_some()
    }

    pub fn lock_lease(&self) -> Option<i64> {
        self.committed.keys.get(lock::KEY).map(|stored| stored.lease)
    }
}

impl World {
    pub fn is_stalled(&self, machine: usize) -> bool {
        self.now() < self.machines[machine].stalled_until
    }

    /// The members of a cluster that can talk to each other. A host that is cut off can only be a cluster of one.
    pub fn in_touch(&self, cluster: u64) -> Vec<u64> {
        let voters = Vec::from_iter(self.clusters[&cluster].voters());
        let is_alone = |member| matches!(voters[..], [only] if only.id == member);
        let is_split = self
            .machines
            .iter()
            .any(|it| it.is_isolated() && it.member.is_some_and(|own| own.cluster == cluster && is_alone(own.member)));
        let members = self.machines.iter().enumerate().filter_map(|(index, machine)| {
            let own = machine.member.filter(|own| own.cluster == cluster && !self.is_stalled(index))?;
            (is_alone(own.member) || !(machine.is_isolated() || is_split)).then_some(own.member)
        });
        members.collect()
    }

    /// Elects, replicates, and ends leases.
    pub fn replicate(&mut self) {
        let now = self.now();
        for id in Vec::from_iter(self.clusters.keys().copied()) {
            let (in_touch, raft) = (self.in_touch(id), self.clusters.get_mut(&id).unwrap());
            let present = Vec::from_iter(raft.voters().map(|peer| peer.id).filter(|id| in_touch.contains(id)));
            if present.len() < quorum(raft.voters().count()) {
                raft.leader = None;
                continue;
            }
            if raft.leader.is_none_or(|leader| !present.contains(&leader)) {
                raft.leader = Some(present[0]);
                raft.leases
                    .values_mut()
                    .for_each(|(seconds, end)| *end = now + Duration::from_secs(seconds.unsigned_abs()));
            }
            let expired = raft.leases.iter().filter(|(_, (_, end))| *end < now && !raft.committed.is_corrupt());
            for lease in Vec::from_iter(expired.map(|(lease, _)| *lease)) {
                raft.end_lease(lease);
            }
            let (members, removed): (Vec<u64>, Vec<u64>) =
                in_touch.iter().partition(|id| raft.committed.peers.iter().any(|peer| peer.id == **id));
            raft.copies.extend(members.into_iter().map(|member| (member, raft.committed.clone())));
            if !std::mem::replace(&mut raft.has_served, true) {
                self.note_new_cluster(id);
            }
            for machine in 0..self.machines.len() {
                if self.machines[machine].member.is_some_and(|own| removed.contains(&own.member)) {
                    self.end_pod(machine, ETCD);
                }
            }
        }
    }

    /// The cluster of that host's member, if it completes a linearizable read.
    pub fn serving(&self, machine: usize) -> Option<u64> {
        let own = self.machines[machine].member?;
        let raft = &self.clusters[&own.cluster];
        let is_voter = raft.voters().any(|peer| peer.id == own.member);
        (raft.leader.is_some() && is_voter && self.in_touch(own.cluster).contains(&own.member)).then_some(own.cluster)
    }

    pub fn copy_of(&self, owner: Owner) -> Rc<Log> {
        self.clusters[&owner.cluster].copies[&owner.member].clone()
    }

    /// Writes the data of a new cluster of one.
    pub fn found(&mut self, data_dir: &Path, name: &str, address: &str, from: Option<Log>) -> Owner {
        let owner = Owner { cluster: self.new_id(), member: self.new_id() };
        let peers = vec![Peer { id: owner.member, name: name.into(), address: address.into(), is_learner: false }];
        let (restored_write, log) = (from.as_ref().map(Log::last_write), Log { peers, ..from.unwrap_or_default() });
        disk::write_member(data_dir, owner, log.revision);
        let leases = log.keys.values().filter(|it| it.lease != 0).map(|it| (it.lease, (15, self.now()))).collect();
        let committed = Rc::new(log);
        let copies = [(owner.member, committed.clone())].into();
        self.clusters.insert(owner.cluster, Raft { committed, copies, leases, restored_write, ..Raft::default() });
        self.keep_history();
        owner
    }

    pub fn keep_history(&mut self) {
        let is_watched = self.edits.contains(&Edit::Continuous);
        for raft in self.clusters.values_mut().filter(|raft| is_watched && raft.history.is_empty()) {
            raft.compacted = raft.committed.revision + 1;
            raft.history.insert(raft.committed.revision, raft.committed.clone());
        }
    }

    /// What etcd does as its container starts. `None` if it exits.
    pub fn start_member(&mut self, index: usize, pod: &StaticPod) -> Option<Owner> {
        let (machine, dir) = (self.machines[index].clone(), Path::new(pod.flag("data-dir")?));
        let name = pod.flag("name")?;
        match data::inspect(&machine.host, dir).unwrap() {
            Data::Of(owner) => snapshot::revision(machine.path(data::database(dir))).ok().map(|_| owner),
            Data::Partial => None,
            Data::None if pod.flag("initial-cluster-state") != Some("existing") => {
                Some(self.found(&machine.path(dir), name, &machine.address, None))
            }
            Data::None => {
                let is_expected = |peer: &Peer| peer.address == machine.address && peer.name.is_empty();
                let mut quorate =
                    self.clusters.iter_mut().filter(|(_, raft)| raft.leader.is_some() && !machine.is_isolated());
                let (cluster, raft) = quorate.find(|(_, raft)| raft.committed.peers.iter().any(is_expected))?;
                let member = raft.committed.peers.iter().find(|peer| is_expected(peer))?.id;
                raft.commit(|log| {
                    log.peers.iter_mut().filter(|it| it.id == member).for_each(|it| it.name = name.into())
                });
                raft.copies.insert(member, raft.committed.clone());
                let owner = Owner { cluster: *cluster, member };
                disk::write_member(&machine.path(dir), owner, raft.committed.revision);
                Some(owner)
            }
        }
    }

    pub fn sighting(&self, machine: usize, url: &str) -> Option<Sighting> {
        let own = self.machines[machine].member?;
        let (log, serving) = (self.copy_of(own), self.serving(machine).is_some());
        let member = |peer: &Peer| Member {
            id: peer.id,
            name: peer.name.clone(),
            peer_urls: vec![Endpoint::new(&peer.address, ETCD_PEER_PORT).url()],
            client_urls: Vec::from_iter(
                (!peer.name.is_empty()).then(|| Endpoint::new(&peer.address, ETCD_CLIENT_PORT).url()),
            ),
            learner: peer.is_learner,
            status: None,
        };
        let status = MemberStatus {
            url: url.into(),
            serving,
            leader: serving && self.clusters[&own.cluster].leader == Some(own.member),
            version: Version::new(3, 5, 16),
            storage_version: None,
            revision: log.revision,
            raft_index: log.revision.unsigned_abs(),
            size: self.clusters[&own.cluster].size_of(own.member),
            size_in_use: 1 << 20,
            alarms: log.alarm_texts(),
        };
        let itself = member(log.peers.iter().find(|peer| peer.id == own.member)?);
        let roster = log.peers.iter().filter(|_| !itself.learner).map(member).collect();
        let member = Member { name: String::new(), peer_urls: Vec::new(), status: Some(status), ..itself };
        Some(Sighting { cluster: own.cluster, member, roster })
    }

    /// A request to a member that serves.
    pub fn serve(&mut self, Owner { cluster, member }: Owner, request: &Request) -> Result<Reply> {
        let (now, new_id, in_touch) = (self.now(), self.new_id(), self.in_touch(cluster));
        let raft = self.clusters.get_mut(&cluster).unwrap();
        raft.admit(request)?;
        let log = raft.committed.clone();
        let peer = |id: &u64| log.peers.iter().find(|peer| peer.id == *id).context("etcdserver: member not found");
        let active = |except: u64| {
            log.peers.iter().filter(|it| !it.is_learner && it.id != except && in_touch.contains(&it.id)).count()
        };
        match request {
            Request::Get(key) => return Ok(Reply::Value(log.keys.get(key).cloned())),
            Request::List(prefix) => {
                let found = log.keys.iter().filter(|(key, _)| key.starts_with(prefix));
                return Ok(Reply::Values(found.map(|(_, stored)| stored.value.clone()).collect()));
            }
            Request::Page { from, end, limit } => {
                let found = log.keys.range(from.clone()..end.clone()).take(*limit as usize);
                return Ok(Reply::Page(found.map(|(key, stored)| (key.clone(), stored.value.clone())).collect()));
            }
            Request::Put { key, stored, only_if } => {
                let holds = match only_if {
                    None => true,
                    Some(Condition::Absent) => !log.keys.contains_key(key),
                    Some(Condition::Holds(value)) => log.keys.get(key).is_some_and(|it: &Stored| it.value == *value),
                    Some(Condition::Leased { key, lease }) => {
                        log.keys.get(key).is_some_and(|it: &Stored| it.lease == *lease)
                    }
                };
                if !holds {
                    return Ok(Reply::Rejected);
                }
                ensure!(
                    stored.lease == 0 || raft.leases.contains_key(&stored.lease),
                    "etcdserver: requested lease not found"
                );
                raft.commit(|log| drop(log.keys.insert(key.clone(), stored.clone())));
            }
            Request::Delete(key) => raft.commit(|log| drop(log.keys.remove(key))),
            Request::DeletePrefix(prefix) => raft.commit(|log| log.keys.retain(|key, _| !key.starts_with(prefix))),
            Request::GrantLease { seconds } => {
                raft.leases.insert(new_id.cast_signed(), (*seconds, now + Duration::from_secs(seconds.unsigned_abs())));
                return Ok(Reply::Lease(new_id.cast_signed()));
            }
            Request::RenewLease(lease) => match raft.leases.get_mut(lease) {
                Some((seconds, end)) => *end = now + Duration::from_secs(seconds.unsigned_abs()),
                None => return Ok(Reply::Rejected),
            },
            Request::RevokeLease(lease) => ensure!(raft.end_lease(*lease), "etcdserver: requested lease not found"),
            Request::AddLearner { peer_url } => {
                let address = url_host(peer_url).context("etcdserver: given member URLs are invalid")?;
                ensure!(active(0) == raft.voters().count(), "etcdserver: unhealthy cluster");
                ensure!(log.peers.iter().all(|it| it.address != address), "etcdserver: Peer URLs already exists");
                ensure!(log.peers.iter().all(|it| !it.is_learner), "etcdserver: too many learner members in cluster");
                raft.commit(|log| log.peers.push(Peer { id: new_id, name: String::new(), address, is_learner: true }));
            }
            Request::Promote(id) => {
                ensure!(
                    peer(id)?.is_learner && in_touch.contains(id),
                    "etcdserver: can only promote a learner member which is in sync with leader"
                );
                raft.commit(|log| log.peers.iter_mut().filter(|it| it.id == *id).for_each(|it| it.is_learner = false));
            }
            Request::RemoveMember(id) => {
                let rest = raft.voters().filter(|it| it.id != *id).count();
                let is_learner = peer(id)?.is_learner;
                ensure!(
                    is_learner || rest > 0,
                    "etcdserver: re-configuration failed due to not enough started members"
                );
                ensure!(is_learner || active(*id) >= quorum(rest), "etcdserver: unhealthy cluster");
                raft.commit(|log| log.peers.retain(|it| it.id != *id));
            }
            Request::MoveLeader(id) => {
                ensure!(!peer(id)?.is_learner && in_touch.contains(id), "etcdserver: bad leader transferee");
                raft.leader = Some(*id);
            }
            Request::Compact(revision) => raft.compacted = raft.compacted.max(*revision),
            Request::Defragment => raft.defragment(member),
            Request::Hash(_) => {
                let hash = if raft.altered.contains(&member) { member as u32 } else { 0 };
                return Ok(Reply::Hash { hash, compacted: raft.compacted });
            }
            Request::Disarm(alarm) => raft.disarm(alarm),
            Request::AddRole(name) => drop(raft.roles.insert(name.clone())),
            Request::DeleteRole(name) => drop(raft.roles.remove(name)),
            Request::ListRoles => return Ok(Reply::Roles(raft.roles.iter().cloned().collect())),
        }
        self.replicate();
        Ok(Reply::Done)
    }

    /// `etcdutl snapshot restore`.
    pub fn unpack(&mut self, run: usize, words: &[String]) -> Result<()> {
        let flag = |name: &str| words.iter().find_map(|word| word.strip_prefix(name));
        let mut log = disk::read_snapshot(words.last().context("no snapshot")?.as_ref())?;
        let beginning = self.judge_beginning(run, log.last_write());
        if self.runs[run].is_rehearsal() {
            // Its servers have no network, so they are no part of the world. It must show the data of a real restore.
            disk::write_member(words[3].as_ref(), Owner::default(), log.revision);
            beginning.broken_rule.into_iter().for_each(|broken| self.violate(broken));
            return Ok(());
        }
        log.revision += flag("--bump-revision=").map_or(Ok(0), str::parse)?;
        let address = flag("--initial-advertise-peer-urls=").and_then(url_host).context("no peer URL")?;
        let owner = self.found(words[3].as_ref(), flag("--name=").context("no name")?, &address, Some(log));
        self.clusters.get_mut(&owner.cluster).unwrap().beginning = beginning;
        Ok(())
    }
}
