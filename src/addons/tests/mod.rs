//! Add-ons against a real API server, helm, kubectl and kubeadm. The scenarios share one server, which is slow to start.

pub mod server;

use std::{collections::BTreeMap, fs, time::Duration};

use anyhow::ensure;
use serde_json::{Value, json};
use server::Server;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use super::{apply, core_dns, is_installed};
use crate::{
    base::wait_for,
    host::{
        Host,
        process::{self, Run},
    },
    kubeadm::render::core_dns_spread,
};

const LIMIT: Duration = Duration::from_secs(120);
const CHART: &str = "{apiVersion: v2, name: greeter, version: 1.0.0}";
const TEMPLATE: &str = "apiVersion: v1\nkind: ConfigMap\nmetadata:\n  name: {{ .Release.Name }}\n\
    data:\n  values: {{ toJson .Values | quote }}\n";
const CRD: &str =
    "{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: widgets.lab.test},
  spec: {group: lab.test, scope: Namespaced, names: {kind: Widget, plural: widgets}, versions: [{name: v1, served: true,
  storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}";
const DAEMON: &str =
    "{apiVersion: apps/v1, kind: DaemonSet, metadata: {name: net}, spec: {selector: {matchLabels: {app: net}},
  template: {metadata: {labels: {app: net}}, spec: {containers: [{name: c, image: i, ports: [{containerPort: 1}]}]}}}}";
const ALL: &str = "
- name: old
  namespace: demo
  remove: {name: greeter}
- name: greeter
  namespace: demo
  helm:
    chart: /chart
    valuesFiles: /values.yaml
    values: {cluster: '${clusterName}', port: '${apiPort}', pods: '${podSubnet}', replicas: '${replicas}'}
- {name: widgets, namespace: demo, kustomize: /widgets}
- {name: net, namespace: demo, manifests: {paths: /net}}
- {name: login, namespace: demo, secret: {files: {password: /password}, variables: {path: PATH}}}
- {name: size, namespace: demo, patch: {kind: widget, name: first, type: merge, with: {spec: {nodes: '${nodes}'}}}}
- {name: roll, namespace: demo, restart: {kind: DaemonSet, name: net}}
- {name: here, namespace: demo, restart: {kind: DaemonSet, name: net, thisHost: true}}
- {name: defined, wait: {kind: CustomResourceDefinition, name: widgets.lab.test}}
- {name: healthy, wait: {url: 'https://${apiHost}:${apiPort}/livez'}}
";

#[tokio::test]
async fn add_ons_against_a_real_api_server() {
    let server = Server::start().await;
    server.write("/chart/Chart.yaml", CHART);
    server.write("/chart/templates/map.yaml", TEMPLATE);
    every_action_applies_and_a_second_run_changes_nothing(&server).await;
    a_joining_host_does_only_its_own_part(&server).await;
    a_change_or_a_repair_leads_to_one_restart(&server).await;
    a_removal_by_label_covers_all_kinds_and_nothing_else(&server).await;
    a_killed_install_does_not_block_the_next(&server).await;
    charts_come_from_archives_and_repositories(&server).await;
    a_failure_names_the_entry_and_the_object_but_no_secret(&server).await;
    core_dns_is_spread_once(&server).await;
    let newer = json!({"stringData": {"record.version": "2"}});
    server.api.merge("/api/v1/namespaces/kube-system/secrets/controlplane-agent-addons", &newer).await.unwrap();
    assert!(server.failure(ALL).await.contains("written by a newer agent"));
}

fn pod(node: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {node}, namespace: demo, labels: {{app: net}}}},
          spec: {{nodeName: {node}, terminationGracePeriodSeconds: 0, containers: [{{name: c, image: i}}]}}}}\n"
    )
}

/// The resourceVersion of everything that `ALL` touches.
async fn versions(server: &Server) -> BTreeMap<String, Value> {
    let mut versions = BTreeMap::new();
    for path in [
        "/api/v1/namespaces/demo/configmaps",
        "/api/v1/namespaces/demo/pods",
        "/api/v1/secrets",
        "/api/v1/namespaces",
        "/apis/apps/v1/daemonsets",
        "/apis/lab.test/v1/widgets",
        "/apis/apiextensions.k8s.io/v1/customresourcedefinitions",
    ] {
        for object in server.api.list::<Value>(path).await.unwrap() {
            versions.insert(
                format!("{path}/{}", object["metadata"]["name"]),
                object["metadata"]["resourceVersion"].clone(),
            );
        }
    }
    versions
}

async fn pods(server: &Server) -> Vec<Value> {
    let pods = server.api.list::<Value>("/api/v1/namespaces/demo/pods").await.unwrap();
    pods.iter().map(|pod| pod["metadata"]["name"].clone()).collect()
}

async fn values(server: &Server, namespace: &str, release: &str) -> Value {
    let map = server.get(&format!("/api/v1/namespaces/{namespace}/configmaps/{release}")).await;
    serde_json::from_str(map["data"]["values"].as_str().unwrap()).unwrap()
}

async fn statuses(server: &Server, release: &str) -> Vec<Value> {
    let secrets = server.api.list::<Value>(&format!("/api/v1/secrets?labelSelector=name%3D{release}")).await.unwrap();
    secrets.iter().map(|secret| secret["metadata"]["labels"]["status"].clone()).collect()
}

async fn every_action_applies_and_a_second_run_changes_nothing(server: &Server) {
    server.write("/values.yaml", "port: 1\nfile: '${kept}'");
    server.write("/password", "hunter2");
    server.write("/net/daemon.yaml", DAEMON);
    server.write("/net/secret.yml", "{apiVersion: v1, kind: Secret, metadata: {name: plain}, stringData: {a: b}}");
    server.write("/net/README.md", "not: a manifest");
    let inflate = "helmCharts: [{name: greeter, releaseName: inflated, valuesInline: {from: kustomize}}]";
    server.write("/widgets/kustomization.yaml", &format!("resources: [widget.yaml, crd.yaml]\n{inflate}"));
    server.write("/widgets/charts/greeter/Chart.yaml", CHART);
    server.write("/widgets/charts/greeter/values.yaml", "a: 1");
    server.write("/widgets/charts/greeter/templates/map.yaml", TEMPLATE);
    server.write(
        "/widgets/widget.yaml",
        "{apiVersion: lab.test/v1, kind: Widget, metadata: {name: first}, spec: {size: 3}}",
    );
    server.write("/widgets/crd.yaml", CRD);
    server.create("{apiVersion: v1, kind: Namespace, metadata: {name: demo}}").await;
    server.create("{apiVersion: v1, kind: Node, metadata: {name: cp1, labels: {legacy: 'true'}}}").await;
    // Helm would refuse to take this over.
    server.create("{apiVersion: v1, kind: ConfigMap, metadata: {name: greeter, namespace: demo}}").await;
    server.create(&(pod("cp1") + &pod("cp2"))).await;

    server.run(ALL).await.unwrap();
    let wanted =
        json!({"cluster": "no", "port": server.port, "pods": "10.244.0.0/16", "replicas": 1, "file": "${kept}"});
    assert_eq!(values(server, "demo", "greeter").await, wanted);
    assert_eq!(values(server, "demo", "inflated").await["from"], "kustomize");
    let widget = server.get("/apis/lab.test/v1/namespaces/demo/widgets/first").await;
    assert_eq!(widget["spec"], json!({"size": 3, "nodes": 1}));
    let secret = server.get("/api/v1/namespaces/demo/secrets/login").await;
    assert!(secret["data"]["password"] == "aHVudGVyMg==" && secret["data"]["path"].is_string());
    assert_eq!(pods(server).await, ["cp2"]);

    server.create(&pod("cp1")).await;
    let before = versions(server).await;
    // The server's bookkeeping has whole seconds, so a needless write shows only in a later one.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    server.run(ALL).await.unwrap();
    assert_eq!(versions(server).await, before);
}

async fn a_joining_host_does_only_its_own_part(server: &Server) {
    let disk = tempfile::tempdir().unwrap();
    let new = "- {name: new, manifests: {objects: [{apiVersion: v1, kind: ConfigMap, metadata: {name: new}}]}}";
    let (host, settings) = (Host::open(disk.path()).unwrap(), server.settings(&format!("{ALL}{new}"), "cp2"));
    let join = async |context: &super::Context| {
        let mut applied = Vec::new();
        for addon in &context.settings.addons {
            if !is_installed(context, addon).await.unwrap() {
                apply(context, addon).await.unwrap();
                applied.push(addon.name.clone());
            }
        }
        applied
    };
    assert_eq!(server.on(&host, &settings, join).await, ["here", "healthy", "new"]);
    assert_eq!(pods(server).await, ["cp1"]);
    assert_eq!(server.on(&host, &settings, join).await, [""; 0]);
}

async fn a_change_or_a_repair_leads_to_one_restart(server: &Server) {
    let generation =
        async || server.get("/apis/apps/v1/namespaces/demo/daemonsets/net").await["metadata"]["generation"].take();
    assert_eq!(generation().await, 2);
    server.write("/values.yaml", "");
    server.run(ALL).await.unwrap();
    assert_eq!(statuses(server, "greeter").await, ["superseded", "deployed"]);
    assert!(values(server, "demo", "greeter").await["file"].is_null());
    assert_eq!((generation().await, pods(server).await), (json!(3), vec![]));

    server.api.delete("/api/v1/namespaces/demo/secrets/login").await.unwrap();
    // As if killed before the restart.
    server.run(ALL.split("- {name: roll").next().unwrap()).await.unwrap();
    server.run(ALL).await.unwrap();
    assert_eq!(generation().await, 4);
}

async fn a_removal_by_label_covers_all_kinds_and_nothing_else(server: &Server) {
    let mut paths = Vec::new();
    for (api_version, kind, name, namespace, legacy) in [
        ("v1", "ConfigMap", "a", "default", "true"),
        ("lab.test/v1", "Widget", "b", "demo", "true"),
        ("rbac.authorization.k8s.io/v1", "ClusterRole", "system:c", "", "true"),
        ("v1", "ConfigMap", "d", "default", "false"),
    ] {
        let metadata = json!({"name": name, "namespace": namespace, "labels": {"legacy": legacy}});
        let object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
        server.create(&object.to_string()).await;
        paths.push(server.api.path_of(&object).await.unwrap());
    }
    paths.push("/api/v1/nodes/cp1".into());
    let left =
        async || futures::future::join_all(paths.iter().map(async |path| server.get(path).await.is_object())).await;
    // An aggregated API whose Service does not exist.
    server
        .create(
            "{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.down.test}, spec: {group: down.test,
              version: v1, groupPriorityMinimum: 1, versionPriority: 1, service: {name: none, namespace: demo}}}",
        )
        .await;
    let is_down = async || {
        let service = server.get("/apis/apiregistration.k8s.io/v1/apiservices/v1.down.test").await;
        ensure!(
            service["status"]["conditions"][0]["status"] == "False"
                && server.api.text("/apis/down.test/v1").await.is_err()
        );
        Ok(())
    };
    wait_for("the aggregated API to be down", LIMIT, is_down).await.unwrap();

    server.run("- {name: gone, namespace: demo, remove: {labels: {legacy: true}}}").await.unwrap();
    assert_eq!(left().await, [true, false, true, true, true]);
    server.run("- {name: gone, remove: {labels: {legacy: true}}}").await.unwrap();
    assert_eq!(left().await, [false, false, false, true, true]);
    server.run("- {name: gone, remove: {kind: NeverWas, name: d}}").await.unwrap();
    server.run("- {name: gone, remove: {kind: Secret, name: d}}").await.unwrap();
    assert_eq!(left().await, [false, false, false, true, true]);
    server.api.delete("/apis/apiregistration.k8s.io/v1/apiservices/v1.down.test").await.unwrap();
}

async fn a_killed_install_does_not_block_the_next(server: &Server) {
    // With no kubelet this hook never ends.
    let hook = "{{ if .Values.hang }}\napiVersion: v1\nkind: Pod\n\
        metadata: {name: hook, annotations: {helm.sh/hook: 'pre-install,pre-upgrade'}}\n\
        spec: {containers: [{name: c, image: i}]}\n{{ end }}";
    server.write("/chart/templates/hook.yaml", hook);
    let entry = |values: &str| format!("- {{name: killed, helm: {{chart: /chart, values: {{{values}}}}}}}");
    for pending in ["pending-install", "pending-upgrade"] {
        let is_pending = async || {
            ensure!(statuses(server, "killed").await.contains(&json!(pending)));
            Ok(())
        };
        let hanging = entry("hang: true");
        tokio::select! {
            result = server.run(&hanging) => panic!("helm ended: {result:?}"),
            result = wait_for(pending, LIMIT, is_pending) => result.unwrap(),
        }
        // Another host cannot know that this helm is dead.
        let other = server.settings(&entry(""), "cp2");
        let attempt = server.on(&server.host, &other, async |context| apply(context, &other.addons[0]).await);
        assert!(tokio::time::timeout(Duration::from_secs(1), attempt).await.is_err());
        assert!(statuses(server, "killed").await.contains(&json!(pending)));

        server.run(&entry("")).await.unwrap();
        assert_eq!(statuses(server, "killed").await, ["deployed"]);
    }
}

async fn charts_come_from_archives_and_repositories(server: &Server) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let root = server.host.root().to_owned();
    for arguments in [&["package", "chart", "-d", "repo"][..], &["repo", "index", "repo"]] {
        let mut helm = process::command("helm").unwrap();
        helm.args(arguments).current_dir(&root).env("HOME", &root).run(LIMIT).await.unwrap();
    }
    let repository = tokio::spawn(async move {
        loop {
            let mut stream = BufReader::new(listener.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).await.unwrap() > 0 {}
            let file = fs::read(root.join("repo").join(&head.split(' ').nth(1).unwrap()[1..])).unwrap();
            stream.write_all(&[b"HTTP/1.0 200 OK\r\n\r\n", &file[..]].concat()).await.unwrap();
        }
    });
    let list = format!(
        "- {{name: packed, helm: {{chart: /repo/greeter-1.0.0.tgz}}}}
- {{name: served, namespace: made, helm: {{chart: greeter, repository: '{url}', version: 1.0.0, release: far}}}}"
    );
    server.run(&list).await.unwrap();
    // A second run needs no network.
    repository.abort();
    server.run(&list).await.unwrap();
    assert_eq!([statuses(server, "packed").await, statuses(server, "far").await], [["deployed"], ["deployed"]]);
}

async fn a_failure_names_the_entry_and_the_object_but_no_secret(server: &Server) {
    server.write("/refusing/Chart.yaml", CHART);
    server.write("/refusing/templates/no.yaml", "{{ fail (print \"too weak: \" .Values.password) }}");
    let object = |kind: &str, rest: &str| {
        format!("manifests: {{objects: [{{apiVersion: v1, kind: {kind}, metadata: {{name: x}}, {rest}}}]}}")
    };
    for (action, wanted) in [
        (object("ConfigMap", "data: {a b: c}"), "cannot apply ConfigMap default/x: "),
        (object("ConfigMap", "dtaa: {}"), "cannot apply ConfigMap default/x: "),
        (object("Secret", "stringData: {a: [hunter2]}"), "Secret default/x"),
        (object("Gadget", "a: b"), "Gadget x; last seen: the cluster has no kind Gadget in v1"),
        ("manifests: {paths: /nowhere}".into(), "/nowhere does not exist on the host"),
        ("manifests: {paths: /widgets/kustomization.yaml}".into(), "name its folder with `kustomize`"),
        ("kustomize: /net".into(), "cannot build the Kustomization /net"),
        ("helm: {chart: /refusing, values: {password: hunter2}}".into(), "too weak: (hidden)"),
        ("secret: {variables: {a: NEVER_SET}}".into(), "Secret bad, key a: the variable NEVER_SET"),
        ("patch: {kind: ConfigMap, name: x, with: {}}".into(), "patch ConfigMap default/x"),
        ("namespace: demo, patch: {kind: Secret, name: login, with: {data: {a: hunter2}}}".into(), "Secret demo/login"),
        ("namespace: demo, patch: {kind: Widget, name: first, with: {}}".into(), "set `type: merge`"),
        ("restart: {kind: Deployment, name: x}".into(), "Deployment default/x does not exist"),
        ("namespace: demo, wait: {kind: DaemonSet, name: net}".into(), "DaemonSet demo/net; last seen: its controller"),
    ] {
        // Only a wait is meant to run out.
        let timeout = if wanted.contains("last seen") || action.contains("with: {}") { "3s" } else { "2m" };
        let error = server.failure(&format!("- {{name: bad, timeout: {timeout}, {action}}}")).await;
        assert!(error.starts_with("add-on bad: ") && error.contains(wanted) && !error.contains("hunter2"), "{error}");
    }
}

async fn core_dns_is_spread_once(server: &Server) {
    const PATH: &str = "/apis/apps/v1/namespaces/kube-system/deployments/coredns";
    let settings = server.settings("", "cp1");
    let patches = server.folder.path().join("patches");
    fs::create_dir(&patches).unwrap();
    let config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\npatches: {directory: patches}
localAPIEndpoint: {advertiseAddress: 192.0.2.10}\nnodeRegistration: {criSocket: 'unix:///none'}\n---
apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v1.33.4";
    fs::write(server.folder.path().join("kubeadm.yaml"), config).unwrap();
    for is_patched in [false, true] {
        if is_patched {
            fs::write(patches.join("corednsdeployment+strategic.json"), core_dns_spread().to_string()).unwrap();
        }
        let mut kubeadm = server::program("1.33.4", "kubeadm");
        kubeadm.args(["init", "phase", "addon", "coredns", "--config=kubeadm.yaml", "--print-manifest"]);
        let printed = String::from_utf8(kubeadm.current_dir(server.folder.path()).run(LIMIT).await.unwrap()).unwrap();
        let deployment = printed.split("---").find(|document| document.contains("kind: Deployment")).unwrap();
        server.api.delete(PATH).await.unwrap();
        server.create(deployment).await;
        let made = server.get(PATH).await;

        core_dns::spread(&server.api, &settings).await.unwrap();
        let spread = server.get(PATH).await;
        assert_eq!(spread["spec"]["template"] == made["spec"]["template"], is_patched);
        assert_eq!(spread["spec"]["template"]["spec"]["topologySpreadConstraints"][0]["maxSkew"], 1);
        assert_eq!(spread["spec"]["replicas"], 1 + u64::from(is_patched));
        core_dns::spread(&server.api, &settings).await.unwrap();
        assert_eq!(server.get(PATH).await, spread);
        server.create(&format!("{{apiVersion: v1, kind: Node, metadata: {{name: next-{is_patched}}}}}")).await;
    }
}
