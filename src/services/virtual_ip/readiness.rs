//! Whether an API server serves, watched closely enough to move an address by it.

use std::{cell::Cell, convert::Infallible, net::SocketAddr, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    time::{Instant, sleep, timeout},
};

use crate::{
    cluster::{Api, complaint_in},
    host::links,
};

/// For how long the address must not have answered.
pub const SILENCE: Duration = Duration::from_secs(2);
/// For the answers to a stopping server's last requests.
const LAST_ANSWERS: Duration = Duration::from_millis(200);
/// For another host to take the address, before this host's API server needs its port again.
const TAKE_OVER: Duration = Duration::from_millis(800);

/// A slow answer counts as neither serving nor refusing.
pub struct Readiness {
    began: Instant,
    served: Cell<Option<Instant>>,
    has_refused: Cell<bool>,
    is_draining: Cell<bool>,
}

impl Readiness {
    pub fn unknown() -> Self {
        Self { began: Instant::now(), served: None.into(), has_refused: false.into(), is_draining: false.into() }
    }

    pub fn note_serving(&self) {
        self.served.set(Some(Instant::now()));
        self.has_refused.set(false);
    }

    pub fn has_served_within(&self, time: Duration) -> bool {
        self.served.get().is_some_and(|served| served.elapsed() < time)
    }

    pub fn is_ready(&self) -> bool {
        !self.has_refused.get() && self.has_served_within(SILENCE * 2)
    }

    pub fn silence(&self) -> Duration {
        self.served.get().unwrap_or(self.began).elapsed()
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.get()
    }

    /// A server that only drains counts as serving for that long: moving the address would break its connections.
    /// `port` is where this host's own server is reached by the virtual IP.
    pub async fn watch(&self, api: &Api, pause: Duration, drain: Duration, port: Option<SocketAddr>) -> Infallible {
        let mut was_ready = Instant::now();
        loop {
            match timeout(SILENCE / 2, api.ready()).await {
                Ok(Ok(())) => {
                    was_ready = Instant::now();
                    self.note_serving();
                }
                Ok(Err(error)) if only_drains(&error) && was_ready.elapsed() < drain + SILENCE => {
                    self.served.set(Some(Instant::now()));
                    if let Some(port) = port {
                        self.follow_drain(port, drain).await;
                    }
                }
                Ok(Err(_)) => self.has_refused.set(true),
                Err(_) => {}
            }
            sleep(pause).await;
        }
    }

    /// A stopping server tells its clients to reconnect as it closes its port. The address moves just after that.
    async fn follow_drain(&self, server: SocketAddr, drain: Duration) {
        let (began, mut port) = (Instant::now(), None);
        self.is_draining.set(true);
        while port.is_none() && links::holds(server.ip()) && began.elapsed() < drain + SILENCE {
            self.note_serving();
            sleep(Duration::from_millis(1)).await;
            port = take_port(server).await.ok();
        }
        if port.is_some() {
            sleep(LAST_ANSWERS).await;
        }
        self.has_refused.set(true);
        sleep(TAKE_OVER).await;
        self.is_draining.set(false);
    }
}

fn only_drains(error: &anyhow::Error) -> bool {
    complaint_in(error).is_some_and(|it| it.starts_with("[-]shutdown ") && it.matches("[-]").count() == 1)
}

/// Fails while the API server listens. Afterwards new connections get no answer instead of a refusal, so that their
/// next SYN reaches the next holder.
async fn take_port(server: SocketAddr) -> std::io::Result<(TcpListener, TcpStream)> {
    let socket = if server.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(server)?;
    // One connection fills this queue.
    let listener = socket.listen(0)?;
    Ok((listener, timeout(LAST_ANSWERS, TcpStream::connect(server)).await??))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_port_is_taken_only_after_its_server_and_then_refuses_nobody() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = listener.local_addr().unwrap();
        assert!(take_port(server).await.is_err());
        drop(listener);
        let _port = take_port(server).await.unwrap();
        assert!(timeout(LAST_ANSWERS, TcpStream::connect(server)).await.is_err());
    }
}
