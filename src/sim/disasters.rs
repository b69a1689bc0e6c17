//! Seeded histories in which the repository and the cluster drift apart: rehearsals, forks, stale survivors, clocks that
//! jump, retention, and lost files. `SIM_DISASTER_SEEDS=0..5000` widens the search.

use std::cell::OnceCell;

use fastrand::Rng;

use super::{
    background::in_operation,
    explore::{search, seeds},
    history::{
        Action::{self, *},
        block_on, cluster_with, play, transcript,
    },
    losses::Loss,
    world::{
        Edit, Fault,
        Happening::{self, *},
        When, World,
    },
};

const DEFAULT_SEEDS: &str = "0..8";
const DAY: i64 = 86_400;

/// A healthy cluster, and after its members one blank host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Start {
    pub members: usize,
    pub edits: &'static [Edit],
}

pub const PLAIN: &[Edit] = &[];
pub const STREAMING: &[Edit] = &[Edit::Continuous];
const EDITS: [&[Edit]; 4] = [STREAMING, PLAIN, &[Edit::Continuous, Edit::ShortRetention], &[Edit::ShortRetention]];

impl Start {
    pub fn world(self) -> World {
        let mut world = cluster_with(self.members, self.members + 1, self.edits);
        world.machines[self.members].is_spare = true;
        // No clock of a history goes back to before the certificates were issued.
        world.skip_days(10);
        world.has_clients = true;
        block_on(async {
            world.enter();
            let warm_up = in_operation(play(&[Run(0, "backup"), Wait(15)])).await;
            warm_up.unwrap_or_else(|error| panic!("{error:#}\n{}", transcript(true)));
            World::leave()
        })
    }
}

/// Writes a history, one episode after the other.
struct Story {
    chance: Rng,
    start: Start,
    actions: Vec<Action>,
}

impl Story {
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.chance.usize(..options.len())]
    }

    fn member(&mut self) -> usize {
        self.chance.usize(..self.start.members)
    }

    fn spare(&self) -> usize {
        self.start.members
    }

    fn perhaps(&mut self, action: Action) {
        self.actions.extend(self.chance.bool().then_some(action));
    }

    fn pause(&mut self) {
        let seconds = self.pick(&[1, 2, 3, 5, 12]);
        self.actions.push(Wait(seconds));
    }

    fn on_every_member(&mut self, happening: fn(usize) -> Happening) {
        self.actions.extend((0..self.start.members).map(|member| Happen(happening(member))));
    }

    /// The operator takes a refusal, or does what it names. Now and then the first try is killed.
    fn attempt(&mut self, machine: usize, line: &'static str) {
        if self.chance.u8(..8) == 0 {
            self.actions.push(Disturbed(machine, line, When::Effect(self.chance.usize(1..70)), Fault::Kill));
            self.pause();
        }
        self.actions.push(if self.chance.bool() { Insist(machine, line) } else { Run(machine, line) });
    }

    fn rehearsal(&mut self) {
        let (spare, line) = (self.spare(), self.pick(&["restore", "restore --take-over", "restore --rehearse"]));
        self.actions.extend([Happen(LoseDisk(spare)), Happen(Apart(spare)), Run(spare, line)]);
        self.pause();
        self.perhaps(Run(spare, "backup"));
        let end = self.pick(&[Happen(LoseDisk(spare)), Happen(LoseDisk(spare)), Run(spare, "reset"), Wait(1)]);
        self.actions.push(end);
    }

    /// The hosts are taken for lost, the cluster is restored elsewhere, and they come back.
    fn fork(&mut self) {
        let (spare, member) = (self.spare(), self.member());
        self.on_every_member(Off);
        self.actions.push(Happen(LoseDisk(spare)));
        self.perhaps(Happen(Apart(spare)));
        self.attempt(spare, "restore");
        self.pause();
        self.on_every_member(On);
        self.pause();
        self.perhaps(Run(member, "backup"));
        self.perhaps(Run(spare, "backup"));
        self.perhaps(Run(spare, "status"));
    }

    /// One host is off while the cluster goes on without it, and then it is the only one left.
    fn stale_survivor(&mut self) {
        let stale = self.member();
        let other = (stale + 1) % self.start.members.max(2);
        self.actions.push(Happen(Off(stale)));
        if self.start.members == 1 {
            self.attempt(other, "restore");
        }
        self.pause();
        self.perhaps(Run(other, "backup"));
        let end = self.pick::<fn(usize) -> Happening>(&[LoseDisk, LoseDisk, Off]);
        self.actions.extend((0..=self.spare()).filter(|host| *host != stale).map(|host| Happen(end(host))));
        self.actions.push(Happen(On(stale)));
        self.perhaps(Run(stale, "stop --lose-quorum"));
        self.attempt(stale, "etcd recover");
    }

    fn clock_jump(&mut self) {
        let machine = if self.chance.u8(..5) == 0 { self.spare() } else { self.member() };
        let seconds = self.pick(&[8, 20, 90, 3600, 4 * DAY]) * self.pick(&[-1, 1]);
        self.actions.push(Happen(SetClock(machine, seconds)));
        self.pause();
        self.perhaps(Run(machine, "backup"));
        self.perhaps(Happen(SetClock(machine, 0)));
    }

    fn retention(&mut self) {
        for _ in 0..self.chance.usize(1..4) {
            let machine = if self.chance.u8(..4) == 0 { self.spare() } else { self.member() };
            self.actions.push(Run(machine, "backup"));
            self.pause();
        }
    }

    fn loss(&mut self) {
        use Loss::*;
        let (member, count) = (self.member(), self.chance.usize(1..6));
        let losses = [
            Repository,
            Contents,
            Backups,
            NewestBackup,
            Segments,
            NewestStream,
            Segment(count),
            NewestSegments(count),
        ];
        let loss = self.pick(if self.start.edits.contains(&Edit::Continuous) { &losses } else { &losses[..4] });
        self.actions.push(Happen(Lose(loss)));
        if loss == Repository {
            self.pause();
            self.perhaps(Run(member, "backup init"));
        }
    }

    fn upset(&mut self) {
        let (member, spare) = (self.member(), self.spare());
        let settle = Run(self.pick(&[member, member, spare]), "backup settle");
        let happenings = [Reboot(member), RepositoryDown, Compaction, Recovery, NoSpace(member), Corruption(member)];
        let happening = Happen(self.pick(&happenings));
        let action = self.pick(&[settle, happening, happening]);
        self.actions.push(action);
    }

    fn lose_every_host(&mut self) {
        self.actions.extend((0..=self.spare()).map(|host| Happen(LoseDisk(host))));
    }

    /// No streamer is left to repair it.
    fn disaster_without_the_stream(&mut self) {
        let machine = self.member();
        self.lose_every_host();
        self.actions.extend([Happen(Lose(Loss::Segments)), Run(machine, "restore")]);
    }

    /// The moment that is asked for is likely to occur twice in the stream.
    fn disaster_after_clocks_went_back(&mut self) {
        let (machine, percent) = (self.member(), self.chance.usize(30..80));
        self.actions.push(Wait(12));
        self.on_every_member(|member| SetClock(member, -10));
        self.actions.push(Wait(12));
        self.lose_every_host();
        self.actions.push(RestoreMoment(machine, percent));
    }

    fn disaster(&mut self) {
        let (machine, percent) = (self.member(), self.chance.usize(..100));
        self.lose_every_host();
        match self.start.edits.contains(&Edit::Continuous) && self.chance.bool() {
            true => self.actions.push(RestoreMoment(machine, percent)),
            false => self.attempt(machine, "restore"),
        }
    }

    fn episode(&mut self) {
        match self.chance.u8(..16) {
            0..2 => self.rehearsal(),
            2..4 => self.fork(),
            4..6 => self.stale_survivor(),
            6..9 => self.clock_jump(),
            9 => self.retention(),
            10..13 => self.loss(),
            13..15 => self.upset(),
            _ => self.disaster(),
        }
        if self.chance.u8(..3) > 0 {
            self.pause();
        }
        let member = self.member();
        self.actions.push(Run(member, "status"));
    }

    fn of(seed: usize) -> Self {
        let mut chance = Rng::with_seed(seed as u64);
        let start = Start { members: if chance.u8(..5) == 0 { 3 } else { 1 }, edits: EDITS[seed % EDITS.len()] };
        let mut story = Self { chance, start, actions: Vec::new() };
        for _ in 0..story.chance.usize(1..4) {
            story.episode();
        }
        match story.chance.u8(..8) {
            0 if start.edits.contains(&Edit::Continuous) => story.disaster_without_the_stream(),
            1 if start.edits.contains(&Edit::Continuous) => story.disaster_after_clocks_went_back(),
            0..4 => story.disaster(),
            _ => {}
        }
        story
    }
}

#[test]
fn healthy_means_restorable_and_nothing_is_buried() {
    /// Each is built when a history first needs it.
    type Worlds = Vec<(Start, OnceCell<World>)>;
    let starts = [1, 3].into_iter().flat_map(|members| EDITS.map(|edits| Start { members, edits }));
    fn case(worlds: &Worlds, seed: usize) -> Option<(&World, Vec<Action>)> {
        let Story { start, actions, .. } = Story::of(seed);
        let (_, world) = worlds.iter().find(|(own, _)| *own == start)?;
        Some((world.get_or_init(|| start.world()), actions))
    }
    let worlds = || starts.clone().map(|start| (start, OnceCell::new())).collect();
    search("disaster", worlds, case, seeds("SIM_DISASTER_SEEDS", DEFAULT_SEEDS));
}
