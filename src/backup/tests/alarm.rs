//! The cluster's lock, while a real etcd has an alarm.

use std::cell::Cell;

use etcd_client::{AlarmAction, AlarmOptions, AlarmType};

use super::{cluster::Cluster, *};

const BRIEFLY: Duration = Duration::from_secs(2);

async fn set(cluster: &Cluster, action: AlarmAction, kind: AlarmType) {
    let (mut client, mut options) = (cluster.client(0).await, AlarmOptions::new());
    options.with_member(client.status().await.unwrap().header().unwrap().member_id());
    client.alarm(action, kind, Some(options)).await.unwrap();
}

#[tokio::test]
async fn hosts_take_turns_under_either_alarm() {
    let cluster = Cluster::start(3).await;
    for kind in [AlarmType::Nospace, AlarmType::Corrupt] {
        set(&cluster, AlarmAction::Activate, kind).await;
        assert!(cluster.client(0).await.lease_grant(5, None).await.is_err());
        let at_work = Cell::new(0);
        let work = async |member: usize| {
            let store = cluster.store(member % 3);
            let lock = store.lock_under_alarm(&format!("stop on cp{member}"), false, LIMIT, |_| false).await.unwrap();
            assert_eq!(at_work.replace(at_work.get() + 1), 0);
            tokio::time::sleep(Duration::from_millis(200)).await;
            lock.confirm().await.unwrap();
            at_work.set(0);
            lock.release().await;
        };
        futures::future::join_all((0..5).map(work)).await;
        assert!(cluster.client(0).await.role_list().await.unwrap().roles().is_empty());
        set(&cluster, AlarmAction::Deactivate, kind).await;
    }
}

#[tokio::test]
async fn a_turn_waits_for_the_living_and_ends_for_the_dead() {
    let cluster = Cluster::start(1).await;
    let store = cluster.store(0);
    let take = async |holder: &str, limit| store.lock_under_alarm(holder, false, limit, |_| false).await;
    let earlier = store.lock("upgrade on cp1", LIMIT, |_| false).await.unwrap();
    set(&cluster, AlarmAction::Activate, AlarmType::Nospace).await;
    assert!(take("stop on cp2", BRIEFLY).await.err().unwrap().to_string().contains("held by upgrade on cp1"));
    earlier.release().await;

    let first = take("stop on cp2", LIMIT).await.unwrap();
    assert!(take("stop on cp3", BRIEFLY).await.err().unwrap().to_string().contains("held by stop on cp2"));
    let rerun = store.lock_under_alarm("stop on cp2", false, LIMIT, |holder| holder == "stop on cp2").await.unwrap();
    assert!(first.confirm().await.is_err());
    rerun.confirm().await.unwrap();
    // As if it were killed.
    drop(rerun);
    take("stop on cp3", LIMIT).await.unwrap().confirm().await.unwrap();
}
