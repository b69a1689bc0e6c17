//! What another object has by now, and the API server would let two have. Nothing of that is handed out twice.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    Action, Item,
    json::{list, text},
    write::Writer,
};
use crate::archive::{Id, kinds::VOLUMES};

const DEFAULT_CLASS: [(&str, &str); 2] = [
    ("storageclasses", "storageclass.kubernetes.io/is-default-class"),
    ("ingressclasses", "ingressclass.kubernetes.io/is-default-class"),
];

/// Something that only one object of a kind should have.
#[derive(Debug, PartialEq)]
enum Holding {
    PodSubnet(IpNet),
    Machine(String),
    /// With the protocol and the port.
    ExternalAddress(String, String),
    BalancerAddress(String),
    /// The annotation that says so, or none for a PriorityClass.
    Default(Option<&'static str>),
    /// The class, and the host with the path.
    Route(String, String),
    Storage(String),
}

/// One that exists today.
struct Rival {
    id: Id,
    created: Option<Timestamp>,
    holdings: Vec<Holding>,
}

impl Holding {
    fn clashes_with(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::PodSubnet(one), Self::PodSubnet(other)) => one.contains(other) || other.contains(one),
            _ => self == other,
        }
    }

    /// Two objects can have it on purpose, as a canary has its route. Then they both existed at the moment.
    fn can_be_shared(&self) -> bool {
        matches!(self, Self::Route(..) | Self::Storage(_) | Self::BalancerAddress(_))
    }
}

fn holdings(id: &Id, object: &Value) -> Vec<Holding> {
    let (spec, annotations) = (&object["spec"], &object["metadata"]["annotations"]);
    match &*id.folder {
        "minions" => {
            let subnets = list(&spec["podCIDRs"]).filter_map(|it| text(it).parse().ok()).map(Holding::PodSubnet);
            subnets.chain(spec["providerID"].as_str().map(|it| Holding::Machine(it.into()))).collect()
        }
        "services/specs" => addresses(object),
        "ingress" => {
            let class = spec["ingressClassName"].as_str().unwrap_or(text(&annotations["kubernetes.io/ingress.class"]));
            let routes = |rule: &Value| {
                let route = |path: &Value| {
                    Holding::Route(class.into(), format!("{}{}", text(&rule["host"]), text(&path["path"])))
                };
                Vec::from_iter(list(&rule["http"]["paths"]).map(route))
            };
            list(&spec["rules"]).flat_map(routes).collect()
        }
        "priorityclasses" => Vec::from_iter((object["globalDefault"] == true).then_some(Holding::Default(None))),
        VOLUMES => Vec::from_iter(storage(spec).map(Holding::Storage)),
        folder => {
            let marks = DEFAULT_CLASS.iter().filter(|(kind, mark)| *kind == folder && annotations[mark] == "true");
            marks.map(|(_, mark)| Holding::Default(Some(mark))).collect()
        }
    }
}

fn addresses(service: &Value) -> Vec<Holding> {
    let spec = &service["spec"];
    let ports =
        Vec::from_iter(list(&spec["ports"]).map(|port| format!("{}/{}", port["port"], text(&port["protocol"]))));
    let on_ports = |address: &Value| {
        Vec::from_iter(ports.iter().map(|port| Holding::ExternalAddress(text(address).into(), port.clone())))
    };
    let given = list(&service["status"]["loadBalancer"]["ingress"]).filter_map(|it| it["ip"].as_str());
    let balanced =
        spec["loadBalancerIP"].as_str().into_iter().chain(given).map(|it| Holding::BalancerAddress(it.into()));
    list(&spec["externalIPs"]).flat_map(on_ports).chain(balanced).collect()
}

/// What tells one volume's storage from another's.
fn storage(spec: &Value) -> Option<String> {
    let on_node = |source: &str| Some(format!("{} on {}", spec[source]["path"].as_str()?, spec["nodeAffinity"]));
    let csi = spec["csi"]["volumeHandle"].as_str().map(|handle| format!("{handle} of {}", spec["csi"]["driver"]));
    let remote = ["nfs", "iscsi", "fc"].iter().find(|source| spec[source].is_object()).map(|it| spec[it].to_string());
    csi.or_else(|| on_node("local")).or_else(|| on_node("hostPath")).or(remote)
}

/// It comes back without what is taken, or where that is all that it stands for, not at all.
fn yield_to(item: &mut Item, stored: &Value, holding: &Holding, rival: &Id) {
    let rival = rival.arguments();
    match holding {
        Holding::PodSubnet(subnet) => {
            ["/spec/podCIDR", "/spec/podCIDRs"].into_iter().for_each(|field| item.amend(field, Value::Null));
            item.remark(&format!(
                "its pod subnet {subnet} now belongs to {rival}, so it gets another; restart the host, to end its old pods"
            ));
        }
        Holding::ExternalAddress(address, _) => {
            let others = Vec::from_iter(list(&stored["spec"]["externalIPs"]).filter(|it| text(it) != address));
            item.amend("/spec/externalIPs", if others.is_empty() { Value::Null } else { json!(others) });
            item.remark(&format!("the external IP {address} now belongs to {rival}, so it is left out"));
        }
        Holding::BalancerAddress(address) if stored["spec"]["loadBalancerIP"] == **address => {
            item.amend("/spec/loadBalancerIP", Value::Null);
            item.remark(&format!("the load balancer IP {address} now belongs to {rival}, so it gets another"));
        }
        Holding::BalancerAddress(_) => {}
        Holding::Default(mark) => {
            let annotation = mark.map(|mark| format!("/metadata/annotations/{}", mark.replace('/', "~1")));
            item.amend(&annotation.unwrap_or("/globalDefault".into()), Value::Null);
            item.remark(&format!("{rival} is the default now, and stays so"));
        }
        Holding::Machine(machine) => item.set(Action::Blocked, format!("its machine {machine} is {rival} now")),
        Holding::Route(_, route) => item.set(Action::Blocked, format!("{rival} serves {route} now; delete that first")),
        Holding::Storage(_) => item.set(Action::Blocked, format!("its storage now belongs to {rival}")),
    }
}

fn clashes<'a>(own: &'a [Holding], rivals: &'a [Rival], moment: Timestamp) -> Vec<(&'a Holding, &'a Id)> {
    let is_newer = |rival: &Rival| rival.created.is_none_or(|created| created.as_second() >= moment.as_second());
    let holder = |holding: &Holding| {
        let mut rivals = rivals.iter().filter(|rival| !holding.can_be_shared() || is_newer(rival));
        rivals.find(|rival| rival.holdings.iter().any(|theirs| theirs.clashes_with(holding)))
    };
    own.iter().filter_map(|holding| Some((holding, &holder(holding)?.id))).collect()
}

/// All of that item's kind, but not those that are among the items.
async fn rivals(writer: &Writer, item: &Item, own: &BTreeSet<Id>) -> Result<Vec<Rival>> {
    let rival = |object: Value| {
        let metadata = &object["metadata"];
        let id = Id::new(&item.id.folder, text(&metadata["namespace"]), text(&metadata["name"]));
        Rival { created: text(&metadata["creationTimestamp"]).parse().ok(), holdings: holdings(&id, &object), id }
    };
    let everywhere = Id::new(&item.id.folder, "", "").collection(&item.outline.api_version);
    let mut rivals = writer.live.api.list_parts(&everywhere, rival).await?;
    rivals.retain(|rival| !own.contains(&rival.id));
    Ok(rivals)
}

pub async fn plan(writer: &Writer, items: &mut [Item], moment: Timestamp) -> Result<()> {
    let kinds =
        ["minions", "services/specs", "ingress", "priorityclasses", "storageclasses", "ingressclasses", VOLUMES];
    let (own, mut by_kind) = (BTreeSet::from_iter(items.iter().map(|item| item.id.clone())), HashMap::new());
    let is_open =
        |item: &Item| matches!(item.action, Action::Create | Action::Overwrite) && kinds.contains(&&*item.id.folder);
    for item in items.iter_mut().filter(|item| is_open(item)) {
        let holdings = holdings(&item.id, &writer.stored(item).await?);
        if holdings.is_empty() {
            continue;
        }
        if !by_kind.contains_key(&item.id.folder) {
            by_kind.insert(item.id.folder.clone(), rivals(writer, item, &own).await?);
        }
        for (holding, rival) in clashes(&holdings, &by_kind[&item.id.folder], moment) {
            let stored = writer.stored(item).await?;
            yield_to(item, &stored, holding, rival);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_rival_has_is_given_up_or_blocks() {
        let node = |subnet: &str| json!({"spec": {"podCIDR": subnet, "podCIDRs": [subnet]}});
        let service = |port: u16| json!({"spec": {"externalIPs": ["192.0.2.1"], "ports": [{"port": port}]}});
        let balanced = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.2"}]}}});
        let ingress = json!({"spec": {"rules": [{"host": "shop.test", "http": {"paths": [{"path": "/"}]}}]}});
        let volume = |handle: &str| json!({"spec": {"csi": {"driver": "d", "volumeHandle": handle}}});
        let default = json!({"metadata": {"annotations": {DEFAULT_CLASS[0].1: "true", "a": "b"}}});
        let (older, newer, blocked) = (100, 300, Value::Null);
        for (folder, own, theirs, created, expected) in [
            ("minions", node("10.0.1.0/24"), node("10.0.0.0/23"), older, json!({"spec": {}})),
            ("minions", node("10.0.1.0/24"), node("10.0.2.0/24"), newer, node("10.0.1.0/24")),
            ("services/specs", service(80), service(80), older, json!({"spec": {"ports": [{"port": 80}]}})),
            ("services/specs", service(80), service(443), newer, service(80)),
            ("services/specs", json!({"spec": {"loadBalancerIP": "192.0.2.2"}}), balanced, newer, json!({"spec": {}})),
            ("ingress", ingress.clone(), ingress.clone(), newer, blocked.clone()),
            ("ingress", ingress.clone(), ingress.clone(), older, ingress.clone()),
            (VOLUMES, volume("a"), volume("a"), newer, blocked.clone()),
            (VOLUMES, volume("a"), volume("b"), newer, volume("a")),
            (
                "storageclasses",
                default.clone(),
                default.clone(),
                older,
                json!({"metadata": {"annotations": {"a": "b"}}}),
            ),
            ("priorityclasses", json!({"globalDefault": true}), json!({"globalDefault": true}), older, json!({})),
        ] {
            let (id, second) = (Id::new(folder, "", "rival"), |second| Timestamp::from_second(second).unwrap());
            let rivals = [Rival { holdings: holdings(&id, &theirs), created: Some(second(created)), id }];
            let mut item = Item::new(Id::new(folder, "", "own"), &own);
            for (holding, rival) in clashes(&holdings(&item.id, &own), &rivals, second(200)) {
                yield_to(&mut item, &own, holding, rival);
            }
            let found = if item.action == Action::Blocked { blocked.clone() } else { item.amended(own.clone()) };
            assert_eq!(found, expected, "{own}");
            assert_eq!(item.reason.contains("rival"), found != own, "{own}");
        }
    }
}
