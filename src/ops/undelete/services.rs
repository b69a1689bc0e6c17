//! A Service comes back whichever of its addresses and ports the API server has given to another.

use serde_json::{Map, Value};

use super::json::text;

/// Drops from a Service the addresses and ports that the API server has complained of. Returns what they were.
pub fn give_up_taken(service: &mut Value, complaint: &str) -> Vec<String> {
    let Some(spec) = service["spec"].as_object_mut() else { return Vec::new() };
    let mut lost = Vec::new();
    if complaint.contains("spec.clusterIP") {
        lost.extend(give_up_addresses(spec, complaint).iter().map(|address| format!("the cluster IP {address}")));
    }
    if complaint.to_lowercase().replace(' ', "").contains("healthchecknodeport") {
        lost.extend(spec.remove("healthCheckNodePort").map(|port| format!("the health check port {port}")));
    } else if complaint.contains("nodePort") {
        lost.extend(give_up_ports(spec, complaint).iter().map(|port| format!("the node port {port}")));
    }
    lost
}

/// A Service can ask for its first address alone, but not for its second.
fn give_up_addresses(spec: &mut Map<String, Value>, complaint: &str) -> Vec<String> {
    let Some(first) = spec.get("clusterIP").map(text).filter(|it| *it != "None").map(String::from) else {
        return Vec::new();
    };
    let second = spec.get("clusterIPs").and_then(|it| it[1].as_str()).map(String::from);
    match second {
        Some(second) if complaint.contains(&format!("allocate IP {second}:")) => {
            spec.insert("clusterIPs".into(), [first].into());
            vec![second]
        }
        _ => {
            spec.retain(|key, _| !key.starts_with("clusterIP"));
            [first].into_iter().chain(second).collect()
        }
    }
}

/// One number can serve TCP and UDP, and the server names only one of those entries.
fn give_up_ports(spec: &mut Map<String, Value>, complaint: &str) -> Vec<u64> {
    let Some(ports) = spec.get_mut("ports").and_then(Value::as_array_mut) else { return Vec::new() };
    let numbers = || ports.iter().enumerate().filter_map(|(index, port)| Some((index, port["nodePort"].as_u64()?)));
    let named = numbers().filter(|(index, _)| complaint.contains(&format!("spec.ports[{index}].nodePort")));
    let mut lost = Vec::from_iter(named.map(|(_, number)| number));
    if lost.is_empty() {
        lost.extend(numbers().map(|(_, number)| number));
    }
    lost.sort_unstable();
    lost.dedup();
    for port in ports.iter_mut().filter_map(Value::as_object_mut) {
        port.retain(|key, value| key != "nodePort" || value.as_u64().is_none_or(|number| !lost.contains(&number)));
    }
    lost
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_service_gives_up_only_what_is_taken() {
        let ports = json!([{"nodePort": 30000}, {"nodePort": 30001}, {"nodePort": 30001, "protocol": "UDP"}]);
        let addresses = ["10.0.0.9", "fd00::9"];
        let mut service = json!({"spec": {"clusterIP": addresses[0], "clusterIPs": addresses, "ports": ports, "healthCheckNodePort": 3}});
        for (complaint, expected) in [
            ("spec.ports[1].nodePort: Invalid value", "the node port 30001"),
            ("failed to allocate requested HealthCheck NodePort 3", "the health check port 3"),
            ("spec.clusterIPs: Invalid value: failed to allocate IP fd00::9: taken", "the cluster IP fd00::9"),
            ("spec.clusterIPs: Invalid value: failed to allocate IP 10.0.0.9: taken", "the cluster IP 10.0.0.9"),
            ("spec.clusterIPs: Invalid value", ""),
            ("a webhook has denied it", ""),
        ] {
            assert_eq!(give_up_taken(&mut service, complaint).join(", "), expected, "{complaint}");
        }
        assert_eq!(service, json!({"spec": {"ports": [{"nodePort": 30000}, {}, {"protocol": "UDP"}]}}));
    }
}
