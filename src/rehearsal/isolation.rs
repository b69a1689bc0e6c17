//! Work in a network namespace that has only loopback: nothing in it can reach out, and nothing can reach in.
//!
//! A namespace belongs to a thread. So the work gets a thread and a runtime of its own, and every socket, thread and
//! child that it makes is inside. The namespace ends with the last of them.

use std::{
    net::IpAddr,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rtnetlink::LinkUnspec;
use tokio::sync::oneshot;

/// The kernel gives it this index in every namespace.
const LOOPBACK: u32 = 1;

/// Dropping the future stops the work where it stands, and ends its children.
pub async fn without_network<T: Send + 'static>(work: impl AsyncFnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (mut sender, receiver) = oneshot::channel();
    let thread = thread::Builder::new().name("isolated".into()).stack_size(8 << 20).spawn(move || {
        let result = run_inside(async {
            tokio::select! {
                result = Box::pin(work()) => result,
                () = sender.closed() => anyhow::bail!("nobody waits for the result"),
            }
        });
        _ = sender.send(result);
    });
    let mut running = Running { receiver, thread: Some(thread.context("cannot start a thread")?) };
    (&mut running.receiver).await.context("the isolated work has ended without a result")?
}

fn run_inside<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    unshare(CloneFlags::CLONE_NEWNET)
        .context("cannot make a network namespace; run the agent as root, and in a container as a privileged one")?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let (connection, netlink, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        let up = LinkUnspec::new_with_index(LOOPBACK).up().build();
        netlink.link().set(up).execute().await.context("cannot bring loopback up in the network namespace")?;
        work.await
    })
}

/// Inside: lets programs listen on, and reach, addresses that the host has outside.
pub async fn add_addresses(addresses: &[IpAddr]) -> Result<()> {
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    for address in addresses.iter().filter(|address| !address.is_loopback()) {
        let request = netlink.address().add(LOOPBACK, *address, if address.is_ipv4() { 32 } else { 128 });
        request.replace().execute().await.with_context(|| format!("cannot add {address} in the network namespace"))?;
    }
    Ok(())
}

struct Running<T> {
    receiver: oneshot::Receiver<T>,
    thread: Option<JoinHandle<()>>,
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.receiver.close();
        _ = self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(all(test, feature = "real-programs"))]
mod tests {
    use std::time::Duration;

    use tokio::net::{TcpListener, TcpStream};

    use super::*;
    use crate::host::process::{self, Run};

    #[tokio::test]
    async fn the_work_and_its_children_have_their_own_loopback_and_nothing_else() {
        let outside = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = outside.local_addr().unwrap();
        let result = without_network(async move || {
            assert!(TcpStream::connect(address).await.is_err());
            let _inside = TcpListener::bind(address).await?;
            TcpStream::connect(address).await?;
            process::command("cat")?.arg("/proc/self/net/dev").run(Duration::from_secs(30)).await
        });
        if !nix::unistd::geteuid().is_root() {
            return assert!(result.await.unwrap_err().to_string().contains("run the agent as root"));
        }
        let devices = String::from_utf8(result.await.unwrap()).unwrap();
        assert!(devices.contains(" lo:") && !devices.contains("eth"), "{devices}");
        TcpStream::connect(address).await.unwrap();
    }
}
