//! The way in for `debug-shell`: two ports on the host's loopback that lead into the namespace. Nothing leads out.
//!
//! The first shell starts the servers. Later ones use them too, and the first one's agent stays until they have ended.

use std::{
    convert::Infallible,
    fs,
    net::{Ipv4Addr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{net::TcpStream, sync::oneshot, time::sleep};

use super::{
    isolation::without_network,
    servers::{Ports, Servers},
};
use crate::{
    base::{Hopeless, events, signals, simulated, wait_for},
    cluster::Credentials,
    config::Endpoint,
    host::{File, FileLock, Host},
    node::rehearsal::{DIR, Rehearsal},
};

const KUBECONFIG: &str = "kubeconfig";
/// It has etcd's port on the host, once both servers are ready.
const PORT: &str = "etcd-port";
/// Each shell that uses another's servers holds a shared lock on this file.
const GUESTS: &str = "guests";
const START_LIMIT: Duration = Duration::from_secs(600);

pub struct Access {
    pub kubeconfig: PathBuf,
    pub etcd_url: String,
    /// It is its own CA.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

enum Turn {
    First(FileLock),
    Guest { _lock: fs::File, access: Access },
}

/// Runs `work` while the servers run, or with the reason why they do not.
pub async fn with_access<T>(host: &Host, work: impl AsyncFnOnce(Result<Access>) -> Result<T>) -> Result<T> {
    let turn = unless_stopped(wait_for("the rehearsal's servers", START_LIMIT, async || take_turn(host).await)).await?;
    let _lock = match turn {
        Ok(Turn::First(lock)) => lock,
        Ok(Turn::Guest { _lock, access }) => return work(Ok(access)).await,
        Err(error) => return work(Err(error)).await,
    };
    let (ready, is_ready) = oneshot::channel();
    let mut serving = Box::pin(serve(host, ready));
    let started = unless_stopped(async {
        tokio::select! {
            Err(error) = &mut serving => Err(error),
            Ok(()) = is_ready => access(host).await,
        }
    });
    // The servers have a thread of their own, and run for as long as `serving` exists.
    let result = work(started.await?).await?;
    let _alone = unless_stopped(await_guests(host)).await?;
    drop(serving);
    Ok(result)
}

async fn unless_stopped<T>(work: impl Future<Output = T>) -> Result<T> {
    tokio::select! {
        done = work => Ok(done),
        stopped = signals::termination() => Err(stopped),
    }
}

async fn take_turn(host: &Host) -> Result<Turn> {
    if !matches!(Rehearsal::load(host), Ok(Some(_))) {
        return Err(Hopeless("the rehearsal has not finished; see `agent status`".into()).into());
    }
    if let Some(lock) = host.try_lock(DIR)? {
        host.remove(format!("{DIR}/{PORT}"))?;
        return Ok(Turn::First(lock));
    }
    let lock = guests(host)?;
    lock.try_lock_shared().context("another shell is stopping them")?;
    Ok(Turn::Guest { _lock: lock, access: access(host).await.context("another shell is starting them")? })
}

fn guests(host: &Host) -> Result<fs::File> {
    Ok(fs::OpenOptions::new().create(true).append(true).open(host.locate(DIR)?.join(GUESTS))?)
}

/// While the returned file is open, no new guest comes.
async fn await_guests(host: &Host) -> Result<fs::File> {
    let lock = guests(host)?;
    let is_used = || matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
    if is_used() {
        events::note("another shell still uses the rehearsal's servers; they stop when it ends");
    }
    while is_used() {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(lock)
}

async fn access(host: &Host) -> Result<Access> {
    let dir = host.locate(DIR)?;
    let port: u16 = fs::read_to_string(dir.join(PORT))?.parse()?;
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    Ok(Access {
        kubeconfig: dir.join(KUBECONFIG),
        etcd_url: Endpoint::new(Ipv4Addr::LOCALHOST, port).url(),
        certificate: dir.join("tls.crt"),
        key: dir.join("tls.key"),
    })
}

async fn serve(host: &Host, ready: oneshot::Sender<()>) -> Result<Infallible> {
    let servers = Servers::find(host)?;
    simulated!(serve_rehearsal());
    // A socket stays in the namespace in which it was made.
    let listen = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot find a free loopback port");
    let (to_etcd, to_api) = (listen()?, listen()?);
    // The same numbers inside, so that the URL that etcd advertises is right on the host too.
    let ports = Ports { etcd: to_etcd.local_addr()?.port(), api: to_api.local_addr()?.port() };
    events::note("starting the rehearsal's etcd and API server");
    without_network(async move || {
        let (etcd, _) = servers.start_etcd(ports).await?;
        let server = servers.start_api(ports, &etcd).await?;
        wait_for("the rehearsal's API server", START_LIMIT, async || server.api.text("/readyz").await).await?;
        let endpoint = Endpoint::new(Ipv4Addr::LOCALHOST, ports.api);
        let folder = Host::open(&servers.dir)?;
        folder.write(KUBECONFIG, &File::private(Credentials::Certificate(&etcd.identity).kubeconfig(&endpoint)?))?;
        folder.write(PORT, &File::private(ports.etcd.to_string()))?;
        _ = ready.send(());
        tokio::select! {
            result = pass_on(to_etcd) => result,
            result = pass_on(to_api) => result,
        }
    })
    .await
}

/// Connects each client of the host to the same port in the namespace.
async fn pass_on(outside: TcpListener) -> Result<Infallible> {
    outside.set_nonblocking(true)?;
    let (address, outside) = (outside.local_addr()?, tokio::net::TcpListener::from_std(outside)?);
    loop {
        let Ok((mut client, _)) = outside.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            let mut server = TcpStream::connect(address).await?;
            [&client, &server].into_iter().try_for_each(|stream| stream.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
    }
}
