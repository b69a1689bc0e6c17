//! The host's etcd data: making room for it, and making it from a snapshot.

use std::path::PathBuf;

use crate::{
    backup::SNAPSHOT_FILE,
    base::{clock, events},
    driver::{Recovery, Step, Work},
    etcd::{
        data::{self, Dirs, member_dir},
        snapshot::{self, Restore},
    },
    fleet::Session,
    node::Milestone,
};

/// Inside the data folder, so that one rename puts it in place.
fn unpacked(session: &Session) -> PathBuf {
    session.settings.etcd.data_dir.join("restoring")
}

/// The manifest insists on this folder, so that etcd never starts empty on a host whose volume is missing.
pub fn prepare_data() -> Step {
    Step::new("prepare-data", "make etcd's folder", Recovery::Keep, async move |Work { session, .. }| {
        let (host, dirs) = (session.host(), Dirs::from(&session.settings.etcd));
        data::remove_leftover_log(host, dirs)?;
        host.make_private_dir(member_dir(dirs.data)).map(drop)
    })
}

pub fn set_data_aside() -> Step {
    Step::new("set-data-aside", "set the old etcd data aside", Recovery::Keep, async move |Work { session, .. }| {
        if let Some(aside) = data::set_aside(session.host(), (&session.settings.etcd).into())? {
            events::note(format!("the old data is kept in {}", aside.display()));
        }
        Ok(())
    })
    .marking(Milestone::SettingDataAside)
}

pub fn unpack_snapshot(highest_revision: i64) -> Step {
    Step::new("unpack-snapshot", "turn the snapshot into a new cluster's data", Recovery::Harmless, async move |work| {
        let (session, file) = (&work.session, work.staging.path().join(SNAPSHOT_FILE));
        data::remove_leftover_log(session.host(), (&session.settings.etcd).into())?;
        session.host().remove(unpacked(session))?;
        let restore = Restore {
            snapshot: &file,
            data_dir: &session.host().make_private_dir(unpacked(session))?,
            name: &session.settings.node.etcd_name,
            peer_url: &session.settings.etcd_peer_url(),
            bump: snapshot::bump(snapshot::revision(&file)?, highest_revision, clock::now()),
            may_move: true,
        };
        snapshot::restore(&restore).await.inspect_err(|_| drop(session.host().remove(unpacked(session))))
    })
}

pub fn place_data() -> Step {
    Step::new("place-data", "put that data in place", Recovery::NoReturn, async move |Work { session, .. }| {
        data::place(session.host(), (&session.settings.etcd).into(), &unpacked(session))
    })
    .marking(Milestone::PlacingData)
}
