//! Tells the config's receivers of each fault, of its end, and of each repair. It needs no quorum and no API server.
//!
//! One control-plane host is the sender, for as long as the others hear it at its status port. They copy its open alerts, so
//! that the next sender neither repeats one nor leaves one open. Each host tells of its own repairs.

mod alerts;
mod board;
mod delivery;
mod watcher;

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

pub use self::board::Board;
use self::{
    alerts::Event,
    delivery::{Outbox, Receiver},
    watcher::Watcher,
};
use super::support::Trouble;
use crate::{
    base::{clock, versioned},
    config::Role,
    fleet::{Diagnosis, Session, peers},
    health::Status,
    host::{File, Host},
    node::{Agent, repairs::Repairs, running},
};

const INTERVAL: Duration = Duration::from_secs(4);
const PATH: &str = "/var/lib/controlplane-agent/notifications.json";
const FORMAT: u32 = 1;

/// What outlasts a restart. With a full disk it is only in memory, and that must stop no alert.
#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "camelCase")]
struct State {
    version: u32,
    board: Board,
    outbox: Outbox,
    /// The last repair that was told of.
    last_repair: Option<jiff::Timestamp>,
}

pub struct Notifier(RefCell<State>);

impl Notifier {
    pub fn load(host: &Host) -> Self {
        let stored = host.read(PATH).ok().flatten().and_then(|file| versioned::read(PATH, &file.content, FORMAT).ok());
        let mut state =
            stored.unwrap_or(State { version: FORMAT, last_repair: Some(clock::now()), ..State::default() });
        state.board.step_down();
        Self(state.into())
    }

    pub fn board(&self) -> Board {
        self.0.borrow().board.clone()
    }

    fn save(&self, host: &Host) {
        _ = serde_json::to_vec(&*self.0.borrow()).map(|json| host.write(PATH, &File::private(json)));
    }

    /// A receiver that hangs delays neither the looks nor another receiver.
    pub async fn serve(&self, agent: &Agent, session: Session) -> Infallible {
        let receivers = Receiver::all(&session.settings);
        self.0.borrow_mut().outbox.keep_only(&receivers);
        let watcher = RefCell::new(Watcher::default());
        let deliveries = receivers.iter().map(|receiver| self.deliver(agent, receiver, &watcher));
        let watching = async {
            let mut trouble = Trouble::default();
            loop {
                sleep(INTERVAL).await;
                trouble.report("cannot look for faults", Box::pin(self.round(agent, &receivers, &watcher)).await);
                self.save(&agent.host);
            }
        };
        tokio::join!(watching, join_all(deliveries), Watcher::look_in_full(&watcher, agent, || self.board().is_sender))
            .0
    }

    async fn round(&self, agent: &Agent, receivers: &[Receiver], watcher: &RefCell<Watcher>) -> Result<()> {
        let diagnosis = Diagnosis::find(agent)?;
        let session = &diagnosis.session;
        self.tell_repairs(session, receivers)?;
        if session.settings.node.role == Role::Worker {
            return Ok(());
        }
        let is_member = running::is_started(&agent.host)? || running::is_parked(&agent.host)?;
        let is_able = is_member && !session.is_fenced()?;
        let others =
            join_all(session.other_hosts().iter().map(|host| session.ask_peer::<Board>(host, peers::ALERTS))).await;
        let others = Vec::from_iter(others.into_iter().flatten());
        self.0.borrow_mut().board.agree(&session.settings.node.name, is_able, &others);
        if !self.board().is_sender {
            watcher.replace(Watcher::default());
            return Ok(());
        }
        let status = Status::glance(&diagnosis).await;
        let state = &mut *self.0.borrow_mut();
        for event in watcher.borrow_mut().observe(&status, &session.settings, &mut state.board.open) {
            state.outbox.add(receivers, &event);
        }
        Ok(())
    }

    fn tell_repairs(&self, session: &Session, receivers: &[Receiver]) -> Result<()> {
        let (repairs, state) = (Repairs::load(session.host())?, &mut *self.0.borrow_mut());
        for attempt in &repairs.attempts {
            if let Some(event) =
                Event::of_repair(&session.settings, attempt).filter(|_| Some(attempt.time) > state.last_repair)
            {
                state.outbox.add(receivers, &event);
                state.last_repair = Some(attempt.time);
            }
        }
        Ok(())
    }

    async fn deliver(&self, agent: &Agent, receiver: &Receiver, watcher: &RefCell<Watcher>) -> Infallible {
        let (mut trouble, mut last_repeat) = (Trouble::default(), None::<Instant>);
        loop {
            let (next, board) = (self.0.borrow().outbox.next(receiver), self.board());
            let repeats = board.is_sender && last_repeat.is_none_or(|it| it.elapsed() >= delivery::REPEAT);
            let sent = match next {
                Some(event) => receiver.tell(&event).await.map(|()| self.0.borrow_mut().outbox.remove_next(receiver)),
                None if repeats && receiver.has_reminder(&board, watcher.borrow().is_all_well()) => {
                    receiver.remind(&board).await.map(|()| last_repeat = Some(Instant::now()))
                }
                None => {
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            self.save(&agent.host);
            let has_failed = sent.is_err();
            trouble.report(&format!("cannot notify {}", receiver.title()), sent);
            if has_failed {
                sleep(delivery::RETRY).await;
            }
        }
    }
}
