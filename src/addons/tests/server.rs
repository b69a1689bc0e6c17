//! A real etcd and kube-apiserver on loopback. There are no controllers, so objects stay as the tests leave them.

use std::{env, fs, net::TcpListener, path::PathBuf, time::Duration};

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::{
    addons::{self, Context},
    base::wait_for,
    cluster::{Api, Credentials},
    config::{Endpoint, Settings, yaml},
    host::{File, Host, process},
};

pub struct Server {
    pub api: Api,
    pub port: u16,
    /// Another folder than `/`, as from a container.
    pub host: Host,
    _processes: [Child; 2],
    pub folder: TempDir,
}

pub fn program(version: &str, name: &str) -> Command {
    let lab = PathBuf::from(env::var("LAB_DIR").unwrap_or("/var/tmp/cplab".into()));
    process::command(lab.join(format!("k8s/{version}/bin/{name}"))).unwrap()
}

impl Server {
    pub async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let listeners = [(); 3].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [client, peer, port] = listeners.map(|listener| listener.local_addr().unwrap().port());
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(path("sa.key"), key.serialize_pem()).unwrap();
        fs::write(path("sa.pub"), key.public_key_pem()).unwrap();
        fs::write(path("tokens"), "test,admin,1,system:masters\n").unwrap();
        let spawn = |mut command: Command, log: &str, flags: String| {
            let log = fs::File::create(path(log)).unwrap();
            command.args(flags.split_whitespace()).current_dir(folder.path()).stderr(log).spawn().unwrap()
        };
        let (client, peer) = (format!("http://127.0.0.1:{client}"), format!("http://127.0.0.1:{peer}"));
        let etcd = format!(
            "--data-dir=etcd --unsafe-no-fsync --listen-client-urls={client} --advertise-client-urls={client}
             --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
        );
        let api_server = format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
             --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens --service-account-issuer=test
             --service-account-key-file=sa.pub --service-account-signing-key-file=sa.key
             --service-cluster-ip-range=10.96.0.0/12 --disable-admission-plugins=ServiceAccount
             --authorization-mode=RBAC"
        );
        let processes = [
            spawn(process::command("etcd").unwrap(), "etcd.log", etcd),
            spawn(program("1.33.4", "kube-apiserver"), "api.log", api_server),
        ];
        let endpoint = Endpoint::new("127.0.0.1", port);
        let connect = async || {
            let credentials = Credentials::Token { ca: &fs::read(path("apiserver.crt"))?, token: "test" };
            let api = Api::new(&endpoint, &credentials).await?;
            api.ready().await?;
            api.text("/api/v1/namespaces/default").await?;
            fs::write(path("kubeconfig"), credentials.kubeconfig(&endpoint)?)?;
            Ok(api)
        };
        let api = wait_for("the API server", Duration::from_secs(180), connect).await;
        let log = || process::tail(&fs::read(path("api.log")).unwrap(), 10);
        let api = api.unwrap_or_else(|error| panic!("{error}\n{}", log()));
        for name in ["host", "scratch"] {
            fs::create_dir(path(name)).unwrap();
        }
        Self { api, port, host: Host::open(&path("host")).unwrap(), _processes: processes, folder }
    }

    pub fn write(&self, path: &str, content: &str) {
        self.host.write(path, &File::public(content)).unwrap();
    }

    /// Makes objects as somebody other than the agent would.
    pub async fn create(&self, objects: &str) {
        for object in yaml::parse_all::<Value>(objects.as_bytes()).unwrap() {
            let path = self.api.path_of(&object).await.unwrap();
            let collection = path.rsplit_once('/').unwrap().0;
            self.api.create(&format!("{collection}?fieldManager=somebody"), &object).await.unwrap();
        }
    }

    /// Null if it is not there.
    pub async fn get(&self, path: &str) -> Value {
        self.api.get(path).await.unwrap().unwrap_or_default()
    }

    pub fn settings(&self, addons: &str, node: &str) -> Settings {
        let head =
            format!("clusterName: 'no'\nendpoint: 127.0.0.1:{}\nnetworking: {{podSubnet: 10.244.0.0/16}}", self.port);
        Settings::for_tests(&format!("{head}\naddons:\n{addons}"), node)
    }

    pub async fn on<T>(&self, host: &Host, settings: &Settings, work: impl AsyncFnOnce(&Context) -> T) -> T {
        let (kubeconfig, scratch) = (self.folder.path().join("kubeconfig"), self.folder.path().join("scratch"));
        work(&Context { host, api: &self.api, kubeconfig: &kubeconfig, scratch: &scratch, settings }).await
    }

    pub async fn run(&self, list: &str) -> Result<()> {
        let apply_all = async |context: &Context| {
            for addon in &context.settings.addons {
                addons::apply(context, addon).await?;
            }
            Ok(())
        };
        self.on(&self.host, &self.settings(list, "cp1"), apply_all).await
    }

    pub async fn failure(&self, list: &str) -> String {
        format!("{:#}", self.run(list).await.unwrap_err())
    }
}
