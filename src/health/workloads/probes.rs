//! Packets that are sent as a pod on this host would send them, or else as the host.

use std::{
    fs::File,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, TYPE};
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpSocket, UdpSocket},
    time::timeout,
};

use super::pods::PodFacts;
use crate::{base::within, fleet::Session, pki};

/// Long enough for one packet to be sent again.
const CONNECT: Duration = Duration::from_millis(1500);
const DNS_ANSWER: Duration = Duration::from_millis(700);
const DNS_TRIES: usize = 3;
/// Nothing listens there, so a pod's kernel answers and its programs notice nothing.
const DISCARD_PORT: u16 = 9;

pub struct Source {
    /// For messages.
    pub name: String,
    network_namespace: Option<File>,
}

impl Source {
    pub fn host(session: &Session) -> Self {
        Self { name: session.settings.node.name.clone(), network_namespace: None }
    }

    pub async fn pod(session: &Session, pod: &PodFacts) -> Result<Self> {
        let namespace = session.runtime().await?.network_namespace(&pod.uid).await?;
        let source = Self {
            name: format!("the pod {pod} on {}", session.settings.node.name),
            network_namespace: Some(namespace),
        };
        // Its status may be older than its sandbox.
        let own = *pod.addresses.first().context("it has no address")?;
        source.socket(own, Type::DGRAM)?.bind(&SocketAddr::new(own, 0).into())?;
        Ok(source)
    }

    /// A socket stays in the namespace of the thread that has made it.
    fn socket(&self, toward: IpAddr, kind: Type) -> Result<Socket> {
        let open = || Socket::new(Domain::for_address((toward, 0).into()), kind.nonblocking(), None);
        let Some(namespace) = &self.network_namespace else { return Ok(open()?) };
        let enter_and_open = || setns(namespace, CloneFlags::CLONE_NEWNET).map_err(Into::into).and_then(|()| open());
        Ok(std::thread::scope(|scope| scope.spawn(enter_and_open).join())
            .ok()
            .context("cannot enter the pod's network")??)
    }

    pub async fn connect(&self, server: SocketAddr) -> Result<()> {
        let socket = TcpSocket::from_std_stream(self.socket(server.ip(), Type::STREAM)?.into());
        within(CONNECT, socket.connect(server)).await.map(drop)
    }

    /// A refusal has made the way there and back.
    pub async fn reach(&self, pod: IpAddr) -> Result<()> {
        let is_refusal = |it: &std::io::Error| it.kind() == ErrorKind::ConnectionRefused;
        match self.connect((pod, DISCARD_PORT).into()).await {
            Err(error) if error.downcast_ref().is_some_and(is_refusal) => Ok(()),
            other => other,
        }
    }

    /// Each try has a port of its own, so that a Service may pass it to another server.
    pub async fn resolve(&self, server: IpAddr, name: &str, expected: IpAddr) -> Result<()> {
        let mut query = Packet::new_query(u16::from_ne_bytes(pki::random(2)[..].try_into()?));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        let kind = if expected.is_ipv4() { TYPE::A } else { TYPE::AAAA };
        query.questions.push(Question::new(Name::new(name)?, kind.into(), CLASS::IN.into(), false));
        let mut reply = [0; 1500];
        for _ in 0..DNS_TRIES {
            let socket = UdpSocket::from_std(self.socket(server, Type::DGRAM)?.into())?;
            socket.connect((server, 53)).await?;
            socket.send(&query.build_bytes_vec()?).await?;
            if let Ok(length) = timeout(DNS_ANSWER, socket.recv(&mut reply)).await {
                let reply = Packet::parse(&reply[..length?])?;
                ensure!(!reply.answers.is_empty(), "it has no address for {name} ({:?})", reply.rcode());
                return Ok(());
            }
        }
        bail!("no answer")
    }
}
