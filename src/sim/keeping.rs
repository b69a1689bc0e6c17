//! `restore --keep`, killed before each of its effects.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    history::{block_on, cluster_of, run, transcript, wait},
    world::{Fault, Happening, When, with},
};
use crate::etcd::request::Stored;

const VOLUME: &str = "persistentvolumes/v";

/// Null deletes it.
fn store(key: &str, object: Value) {
    let (key, stored) = (format!("/registry/{key}"), Stored { value: object.to_string().into(), lease: 0 });
    with(|world| {
        world.clusters.get_mut(&world.current.unwrap()).unwrap().commit(|log| match object {
            Value::Null => drop(log.keys.remove(&key)),
            _ => drop(log.keys.insert(key, stored)),
        });
        world.replicate();
    });
}

fn stored(key: &str) -> Value {
    with(|world| {
        let stored = world.clusters[&world.current.unwrap()].committed.keys.get(&format!("/registry/{key}"));
        stored.map_or(Value::Null, |it| serde_json::from_slice(&it.value).unwrap())
    })
}

fn store_all(age: &str, binding: Value) {
    store("configmaps/shop/kept", json!({"data": age}));
    store("configmaps/other/undone", json!({"data": age}));
    store("rolebindings/shop/revoked", binding);
}

/// Returns whether the kill came before the end.
async fn history(effect: usize) -> Result<bool> {
    store_all("old", json!({"subjects": [{"kind": "User", "name": "intern"}]}));
    store(VOLUME, json!({"metadata": {"deletionTimestamp": "x"}, "spec": {"persistentVolumeReclaimPolicy": "Delete"}}));
    let backup = run(0, "backup --label old", None).await?.json;
    store_all("new", Value::Null);
    run(0, "backup", None).await?;
    if effect.is_multiple_of(2) {
        with(|world| world.happen(Happening::LoseDisk(0)));
    }
    let id = backup["backup"].as_str().unwrap();
    let line = format!("restore --replace --snapshot {id} --keep shop/cm/kept,shop/rolebinding/revoked");
    let mut code = run(0, &line, Some((When::Effect(effect), Fault::Kill))).await?.code;
    let is_killed = code.is_none();
    wait(2).await;
    // A plain run finishes it or refuses. It never restores that backup without what was to be kept.
    let is_begun = with(|world| world.machines[0].path(crate::node::journal::PATH).exists());
    if is_killed && is_begun {
        code = run(0, "restore", None).await?.code;
    }
    if code != Some(0) {
        let outcome = run(0, &line, None).await?;
        ensure!(outcome.code == Some(0), "the rerun fails: {}", outcome.message);
    }
    ensure!(stored("configmaps/shop/kept")["data"] == "new" && stored("configmaps/other/undone")["data"] == "old");
    ensure!(stored("rolebindings/shop/revoked").is_null());
    ensure!(stored(VOLUME)["spec"]["persistentVolumeReclaimPolicy"] == "Retain");
    Ok(is_killed)
}

#[test]
fn what_is_kept_and_protected_is_so_after_any_kill() {
    let (start, step) = (cluster_of(1, 1), if std::env::var_os("SIM_EVERY").is_some() { 1 } else { 13 });
    for effect in (1..).step_by(step) {
        let result = block_on(async {
            start.fork().enter();
            history(effect).await
        });
        if !result.unwrap_or_else(|error| panic!("effect {effect}: {error:#}\n{}", transcript(false))) {
            return assert!(effect > 20, "the restore has only {effect} effects");
        }
    }
}
