//! Tables of two moments, and what a restore from the later to the earlier says and does.

use serde_json::{Value, json};

use super::{inventory::Item, object::Object, *};
use crate::etcd::snapshot::{
    bolt_writer::Writer,
    keys::{self, KeyValue, fingerprint},
    rewrite::position,
};

/// Its key below etcd's prefix, and its fields. Its UID is its key, unless it has one.
type Stored = (String, Value);

fn object(key: &str, fields: Value) -> Stored {
    let mut object = json!({"metadata": {"uid": key}});
    json_patch::merge(&mut object, &fields);
    (key.into(), object)
}

fn plain(key: &str) -> Stored {
    object(key, json!({}))
}

fn with((key, mut object): Stored, fields: Value) -> Stored {
    json_patch::merge(&mut object, &fields);
    (key, object)
}

fn again(stored: Stored) -> Stored {
    with(stored, json!({"metadata": {"uid": "second"}}))
}

fn deleting(stored: Stored) -> Stored {
    with(stored, json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}))
}

fn owned(stored: Stored, owner: &str) -> Stored {
    with(stored, json!({"metadata": {"ownerReferences": [{"uid": owner}]}}))
}

fn edited(stored: Stored) -> Stored {
    with(stored, json!({"edited": true}))
}

/// As with KMS.
fn sealed(key: &str, content: u8) -> Stored {
    (key.into(), content.into())
}

/// `v`, for a claim in `shop`.
fn volume(policy: &str, claim: Option<&str>) -> Stored {
    let claim = claim.map(|name| json!({"namespace": "shop", "name": name, "uid": format!("{CLAIMS}/shop/{name}")}));
    object("persistentvolumes/v", json!({"spec": {"persistentVolumeReclaimPolicy": policy, "claimRef": claim}}))
}

fn claim(name: &str) -> Stored {
    object(&format!("{CLAIMS}/shop/{name}"), json!({"spec": {"volumeName": "v"}}))
}

fn job(is_finished: bool) -> Stored {
    let conditions = if is_finished { json!([{"type": "Complete", "status": "True"}]) } else { json!([]) };
    object("jobs/shop/j", json!({"status": {"conditions": conditions}}))
}

fn pod(phase: &str) -> Stored {
    object("pods/shop/p", json!({"spec": {"nodeName": "cp1"}, "status": {"phase": phase}}))
}

fn binding(role: &str, users: &[&str]) -> Stored {
    let subjects = Vec::from_iter(users.iter().map(|name| json!({"kind": "User", "name": name})));
    object("rolebindings/shop/b", json!({"roleRef": {"kind": "Role", "name": role}, "subjects": subjects}))
}

fn role(verbs: &[&str], names: &[&str]) -> Stored {
    let rule = json!({"apiGroups": [""], "resources": ["secrets"], "verbs": verbs, "resourceNames": names});
    object("roles/shop/r", json!({"rules": [rule]}))
}

fn secret(value: &str) -> Stored {
    object("secrets/shop/s", json!({"data": {"password": value}}))
}

fn service(name: &str, address: &str, port: u16) -> Stored {
    object(&format!("services/specs/{name}"), json!({"spec": {"clusterIPs": [address], "ports": [{"nodePort": port}]}}))
}

fn definition(versions: &[&str]) -> Stored {
    let versions = Vec::from_iter(versions.iter().map(|name| json!({"name": name})));
    let names = json!({"kind": "Till", "plural": "tills"});
    let spec = json!({"group": "lab.test", "scope": "Namespaced", "names": names, "versions": versions});
    object("apiextensions.k8s.io/customresourcedefinitions/tills.lab.test", json!({"spec": spec}))
}

fn till(name: &str, version: &str) -> Stored {
    object(&format!("lab.test/tills/shop/{name}"), json!({"apiVersion": format!("lab.test/{version}")}))
}

/// With the namespace `shop`, unless it is given.
fn inventory(objects: &[Stored]) -> Inventory {
    let item = |(key, value): &Stored| {
        let (id, digest) = (Id::parse(key).unwrap(), fingerprint(value.to_string().as_bytes()));
        let object = value.is_object().then(|| Object::new(&id, value));
        (id, Item { created: 1, stored: digest, content: digest, object }.into())
    };
    Inventory([plain("namespaces/shop")].iter().chain(objects).map(item).collect())
}

fn decided(keep: &str, then: &[Stored], now: &[Stored]) -> Result<Decided> {
    let selectors = Vec::from_iter(keep.split_whitespace().map(|text| text.parse().unwrap()));
    decide(&selectors, &inventory(then), Later { now: Some(&inventory(now)), has_gap: false })
}

fn named(findings: &[&Vec<crate::archive::undo::Finding>]) -> String {
    Vec::from_iter(findings.iter().copied().flatten().map(|it| format!("{:?} {}", it.effect, it.id.name))).join(", ")
}

fn harms(Undo { volumes, jobs, pods, access, secrets, .. }: &Undo) -> String {
    named(&[volumes, jobs, pods, access, secrets])
}

#[test]
fn the_plan_names_each_harm_and_nothing_else() {
    let status = |stored, status| with(stored, json!({"status": status}));
    let cron = |time: &str| object("cronjobs/shop/c", json!({"status": {"lastScheduleTime": time}}));
    let mirror = with(pod("Running"), json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}}));
    let account = || plain("serviceaccounts/shop/ci");
    for (then, now, expected) in [
        (vec![job(false)], vec![job(true)], "RunsAgain j"),
        (vec![job(false)], vec![], "RunsAgain j"),
        (vec![job(false)], vec![status(job(false), json!({"succeeded": 2}))], "RunsAgain j"),
        (vec![], vec![job(true)], "Forgotten j"),
        (vec![job(true)], vec![again(job(true))], "Forgotten j"),
        (vec![job(true)], vec![], ""),
        (vec![job(true)], vec![edited(job(true))], ""),
        (vec![cron("1")], vec![cron("2")], "RunsAgain c"),
        (vec![cron("1")], vec![edited(cron("1"))], ""),
        (vec![till("t", "v1")], vec![status(till("t", "v1"), json!({"state": "Succeeded"}))], "RunsAgain t"),
        (vec![till("t", "v1")], vec![status(till("t", "v1"), json!({"state": "Ready"}))], ""),
        (vec![pod("Running")], vec![pod("Succeeded")], "RunsAgain p"),
        (vec![], vec![pod("Running")], "Ends p"),
        (vec![pod("Running")], vec![again(pod("Running"))], "Ends p"),
        (vec![pod("Pending")], vec![pod("Running")], ""),
        (vec![], vec![pod("Succeeded")], ""),
        (vec![], vec![mirror], ""),
        (vec![binding("r", &["ann"])], vec![], "Returns b"),
        (vec![binding("r", &["ann", "bob"])], vec![binding("r", &["ann"])], "Returns b"),
        (vec![binding("admin", &["ann"])], vec![again(binding("view", &["ann"]))], "Returns b"),
        (vec![binding("r", &["ann"])], vec![again(binding("r", &["ann", "bob"]))], ""),
        (vec![role(&["get", "list"], &[])], vec![role(&["get"], &[])], "Returns r"),
        (vec![role(&["get"], &[])], vec![role(&["get"], &["one"])], "Returns r"),
        (vec![role(&["*"], &[])], vec![role(&["get"], &[])], "Returns r"),
        (vec![role(&["get"], &["one"])], vec![role(&["*"], &["one", "two"])], ""),
        (vec![account()], vec![again(account())], "Returns ci"),
        (vec![account()], vec![edited(account())], ""),
        (vec![secret("a")], vec![secret("b")], "Returns s"),
        (vec![secret("a")], vec![], "Returns s"),
        (vec![secret("a")], vec![edited(secret("a"))], ""),
        (vec![sealed("secrets/shop/s", 1)], vec![sealed("secrets/shop/s", 2)], "Returns s"),
        (vec![], vec![secret("a")], ""),
    ] {
        assert_eq!(harms(&decided("", &then, &now).unwrap().undo), expected, "{then:?} {now:?}");
    }
}

#[test]
fn a_volume_is_retained_if_the_restore_could_cost_its_data() {
    let (bound, both) = (|| volume("Delete", Some("a")), |policy, name| vec![volume(policy, Some(name)), claim(name)]);
    let owner = || plain("statefulsets/shop/db");
    let with_owner = |owner: &[Stored]| [owner, &[bound(), owned(claim("a"), "statefulsets/shop/db")]].concat();
    for (then, now, expected) in [
        (both("Delete", "a"), both("Delete", "a"), ""),
        (both("Retain", "a"), both("Delete", "a"), ""),
        (with_owner(&[owner()]), with_owner(&[owner()]), ""),
        (vec![volume("Delete", None)], vec![volume("Delete", None)], ""),
        (vec![], both("Delete", "a"), "Orphaned v"),
        (both("Delete", "a"), vec![], "Dangling v, Retained v"),
        (both("Delete", "a"), both("Retain", "a"), "Retained v"),
        (both("Recycle", "a"), both("Recycle", "b"), "Dangling v, Retained v"),
        (vec![volume("Delete", None)], both("Delete", "a"), "Retained v, Reserved v"),
        (vec![volume("Retain", None)], both("Retain", "a"), "Reserved v"),
        (vec![bound()], vec![bound()], "Retained v"),
        (vec![bound(), deleting(claim("a"))], both("Delete", "a"), "Retained v"),
        (vec![deleting(bound()), claim("a")], both("Delete", "a"), "Retained v"),
        (vec![bound(), again(claim("a"))], vec![bound(), again(claim("a"))], "Retained v"),
        (vec![bound(), claim("a"), deleting(plain("namespaces/shop"))], both("Delete", "a"), "Retained v"),
        (with_owner(&[]), with_owner(&[]), "Retained v"),
        (with_owner(&[deleting(owner())]), with_owner(&[owner()]), "Retained v"),
        (with_owner(&[owner()]), both("Delete", "a"), "Retained v"),
    ] {
        assert_eq!(harms(&decided("", &then, &now).unwrap().undo), expected, "{then:?} {now:?}");
    }
    let alone = |then: &[Stored]| decide(&[], &inventory(then), Later { now: None, has_gap: true }).unwrap();
    assert_eq!(harms(&alone(&[bound()]).undo), "Retained v");
    assert_eq!(harms(&alone(&both("Delete", "a")).undo), "");
    assert_eq!(harms(&alone(&[volume("Delete", None)]).undo), "Retained v");
    let blind = alone(&[sealed("persistentvolumes/v", 1)]);
    assert!(blind.is_blind && blind.undo.to_string().contains("Not checked: whether Kubernetes will reclaim"));
}

#[test]
fn keep_carries_what_is_named_what_is_its_own_and_what_it_needs() {
    let bound = || vec![volume("Delete", Some("a")), claim("a")];
    let set = json!({"spec": {"volumeClaimTemplates": [{"metadata": {"name": "data"}}]}});
    let uses =
        json!({"spec": {"volumes": [{"secret": {"secretName": "s"}}, {"persistentVolumeClaim": {"claimName": "a"}}]}});
    let user = || vec![with(pod("Running"), uses.clone()), secret("b")];
    let address = object(
        "ipaddresses/10.0.0.1",
        json!({"spec": {"parentRef": {"resource": "services", "namespace": "shop", "name": "web"}}}),
    );
    let provisioned = format!("pvc-{}", "0".repeat(36));
    for (keep, then, now, expected) in [
        ("pv/v", vec![], bound(), "Kept v, Kept a"),
        ("shop/pvc/a", vec![], bound(), "Kept v, Kept a"),
        ("ns/shop", vec![binding("r", &["ann"])], bound(), "Kept v, Kept a, StaysDeleted b"),
        ("ns/shop", bound(), vec![], "StaysDeleted v, StaysDeleted a"),
        ("ns/shop", vec![], vec![volume("Retain", Some("gone")), plain("secrets/other/s")], "Kept v"),
        ("ns/new", vec![], vec![plain("namespaces/new"), plain("secrets/new/s")], "Kept new, Kept s"),
        (
            "new/cm/a",
            vec![],
            vec![plain("namespaces/new"), plain("configmaps/new/a"), plain("secrets/new/s")],
            "Kept new, Kept a",
        ),
        (
            "shop/job/j",
            vec![job(false), owned(pod("Running"), "jobs/shop/j")],
            vec![job(true)],
            "Kept j, StaysDeleted p",
        ),
        ("shop/pod/p", vec![job(false)], vec![job(true), owned(pod("Succeeded"), "jobs/shop/j")], "Kept j, Kept p"),
        ("shop/secret/s", vec![], vec![job(true), owned(secret("a"), "jobs/shop/j")], "Kept j, Kept s"),
        ("shop/secret/s", vec![job(false)], vec![job(true), owned(secret("a"), "jobs/shop/j")], "Kept s"),
        ("shop/pod/p", vec![], [user(), bound()].concat(), "Kept v, Kept a, Kept p, Kept s"),
        ("shop/pod/p", vec![secret("a")], user(), "Kept p"),
        ("rolebindings", vec![], vec![binding("r", &["ann"]), role(&["get"], &[]), job(true)], "Kept b, Kept r"),
        (
            "shop/sts/db",
            vec![],
            vec![
                object("statefulsets/shop/db", set),
                plain(&format!("{CLAIMS}/shop/data-db-0")),
                plain(&format!("{CLAIMS}/shop/data-db-x-0")),
            ],
            "Kept data-db-0, Kept db",
        ),
        ("shop/svc/web", vec![], vec![service("shop/web", "10.0.0.1", 0), address], "Kept 10.0.0.1, Kept web"),
        (
            "shop/till/a",
            vec![],
            vec![definition(&["v1"]), till("a", "v1"), till("b", "v1")],
            "Kept tills.lab.test, Kept a",
        ),
        (
            "shop/till/a",
            vec![definition(&["v1"]), till("b", "v1")],
            vec![definition(&["v2"]), till("a", "v2"), till("b", "v2")],
            "Kept tills.lab.test, Kept a, Kept b",
        ),
        (
            "crd/tills.lab.test",
            vec![definition(&["v1"]), till("a", "v1")],
            vec![],
            "StaysDeleted tills.lab.test, StaysDeleted a",
        ),
        (
            "pv",
            vec![],
            vec![plain(&format!("{VOLUMES}/{provisioned}")), plain(&format!("longhorn.io/volumes/shop/{provisioned}"))],
            &format!("Kept {provisioned}, Kept {provisioned}"),
        ),
        ("shop/secrets/*", vec![sealed("secrets/shop/s", 1)], vec![sealed("secrets/shop/s", 2)], "Kept s"),
    ] {
        let undo = decided(keep, &then, &now).unwrap().undo;
        assert_eq!(named(&[&undo.kept]), expected, "{keep} {then:?} {now:?}");
        assert!(undo.volumes.is_empty(), "{undo}");
    }
}

#[test]
fn keep_refuses_what_it_cannot_do() {
    let web = |namespace: &str, address, port| vec![service(&format!("{namespace}/web"), address, port)];
    for (keep, then, now, expected) in [
        ("shop", vec![], vec![], "no kind is called `shop`"),
        ("ns/shpo", vec![], vec![], "names no object"),
        ("job/j", vec![], vec![job(true)], "give the namespace"),
        ("ns/shop", web("old", "10.0.0.1", 0), web("shop", "10.0.0.1", 0), "`--keep old/service/web`"),
        ("ns/shop", web("old", "10.0.0.1", 30000), web("shop", "10.0.0.2", 30000), "the node port 30000"),
        ("ns/shop", vec![], vec![sealed("persistentvolumes/v", 1)], "cannot be read"),
    ] {
        let error = decided(keep, &then, &now).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert!(decided("ns/shop old/service/web", &web("old", "10.0.0.1", 0), &web("shop", "10.0.0.1", 0)).is_ok());
    assert!(decided("ns/shop", &web("old", "None", 0), &web("shop", "None", 0)).is_ok());
}

#[test]
fn a_selector_is_read_as_it_is_written() {
    for (text, expected) in [
        ("Namespace/shop", Some("namespace/shop")),
        (" shop/job/a:b ", Some("shop/job/a:b")),
        ("shop/jobs/*", Some("shop/jobs/*")),
        ("jobs/*", Some("jobs")),
        ("", None),
        ("job/", None),
        ("a/b/c/d", None),
        ("app=web", None),
    ] {
        assert_eq!(text.parse::<Selector>().ok().map(|it| it.to_string()).as_deref(), expected, "{text}");
    }
}

/// The rule of Kubernetes' volume controller, on what the snapshot holds afterwards.
#[test]
fn whatever_is_kept_no_volume_is_left_to_be_reclaimed() {
    let (dir, host_dir) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let opener = Opener::new(&Host::open(host_dir.path()).unwrap(), &Default::default()).unwrap();
    let values = |name: &str, objects: &[Stored]| {
        let snapshot = dir.path().join(name);
        let mut writer = Writer::create(&snapshot, 512).unwrap();
        for (index, (key, value)) in objects.iter().chain(&[plain("namespaces/shop")]).rev().enumerate() {
            let (key, value) = (format!("/registry/{key}").into(), value.to_string().into());
            let stored = KeyValue { key, value, version: 1, ..KeyValue::default() };
            writer.put(&position(9, 9 - index), prost::Message::encode_to_vec(&stored)).unwrap();
        }
        ["key", "meta", "lease"].iter().for_each(|name| writer.end_bucket(name.as_bytes()).unwrap());
        writer.finish().unwrap();
        Values { snapshot, changes: BTreeMap::new(), opener: opener.clone() }
    };
    let (mut chance, mut amended) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..400 {
        let mut moment = || {
            let volume =
                volume(["Delete", "Retain"][chance.usize(..2)], [None, Some("a"), Some("b")][chance.usize(..3)]);
            let a = [claim("a"), again(claim("a")), deleting(claim("a"))][chance.usize(..3)].clone();
            Vec::from_iter([volume, a, claim("b")].into_iter().filter(|_| chance.u8(..4) > 0))
        };
        let (then, now) = (moment(), moment());
        let keep = ["", "pv/v", "shop/pvc/a", "shop/pvc/b", "ns/shop"][chance.usize(..5)];
        let Ok(decided) = decided(keep, &then, &now) else { continue };
        let (restored, last) = (values("then", &then), values("now", &now));
        let changes = amend::changes(&decided, &restored, Some(&last), None).unwrap();
        amended += usize::from(!changes.is_empty());
        amend::write(&restored.snapshot, changes, 20).unwrap();
        let mut result = BTreeMap::<String, Value>::new();
        let add =
            |it: KeyValue| Ok(result.insert(String::from_utf8(it.key)?, serde_json::from_slice(&it.value)?).is_none());
        keys::current(&restored.snapshot, add).unwrap();
        assert_eq!(result.len(), decided.restored.0.len());
        let Some(spec) = result.get("/registry/persistentvolumes/v").map(|it| &it["spec"]) else { continue };
        let is_held = result
            .values()
            .map(|it| &it["metadata"])
            .any(|it| it["uid"] == spec["claimRef"]["uid"] && it["deletionTimestamp"].is_null());
        let is_safe = spec["persistentVolumeReclaimPolicy"] == "Retain" || spec["claimRef"]["uid"].is_null() || is_held;
        assert!(is_safe, "{keep} {then:?} {now:?}");
    }
    assert!(amended > 100);
}
