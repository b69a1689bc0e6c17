//! `metrics`: the facts of `status` for Prometheus. What cannot be seen has no sample.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use http::{Response, StatusCode, header::CONTENT_TYPE};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Mutex};

use crate::{
    base::events,
    driver::Report,
    etcd::{Member, records::Failure},
    fleet::Diagnosis,
    health::{Component, Status},
    host::{
        Disk, File,
        listener::{self, Client, Connections, Slot},
        output,
    },
    node::Agent,
};

/// Anybody may scrape, so the cluster is asked no more often than this.
const FRESH: Duration = Duration::from_secs(5);
const CONNECTIONS: usize = 256;
const CONNECTION_LIMIT: Duration = Duration::from_secs(15);

pub async fn text(agent: &Agent) -> Result<String> {
    Ok(render(&Status::look(&Diagnosis::find(agent)?).await))
}

pub async fn write(agent: &Agent, path: &Path) -> Result<Report> {
    let text = text(agent).await?;
    if agent.options.dry_run {
        let summary = format!("Dry run: the metrics would go to {}.", path.display());
        return Ok(Report { dry_run: true, ..Report::idle("metrics", summary) });
    }
    output::write(path, &File::public(text))?;
    Ok(Report { changed: true, ..Report::idle("metrics", format!("The metrics are in {}.", path.display())) })
}

pub async fn serve(agent: &Agent, address: SocketAddr) -> Result<Infallible> {
    let listener = listener::listen(address).with_context(|| format!("cannot listen on {address}"))?;
    events::note(format!("serving http://{}/metrics", listener.local_addr()?));
    Ok(serve_on(&listener, async || text(agent).await).await)
}

async fn serve_on(listener: &TcpListener, measure: impl AsyncFn() -> Result<String>) -> Infallible {
    let last = Mutex::new(None::<(Instant, (StatusCode, String))>);
    let current = async || {
        let mut last = last.lock().await;
        if let Some((_, answer)) = last.as_ref().filter(|(time, _)| time.elapsed() < FRESH) {
            return answer.clone();
        }
        let answer = match measure().await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => {
                events::warn(format!("{error:#}"));
                (StatusCode::INTERNAL_SERVER_ERROR, "The agent's log says what failed.\n".into())
            }
        };
        last.insert((Instant::now(), answer)).1.clone()
    };
    let respond = async |is_metrics| {
        let (status, text) =
            if is_metrics { current().await } else { (StatusCode::NOT_FOUND, "See /metrics.\n".into()) };
        Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8").body(text)
    };
    let converse = async |Client(socket), slot: &Slot| {
        let service = service_fn(|request| {
            slot.add_progress(1);
            Box::pin(respond(request.uri().path() == "/metrics"))
        });
        let connection = http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service);
        // A client that hangs up or is slow is its own business.
        let _ = tokio::time::timeout(CONNECTION_LIMIT, connection).await;
    };
    Connections::at_most(CONNECTIONS).serve(listener, Vec::new(), converse).await
}

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

fn render(status: &Status) -> String {
    let Status { facts, faults, unchecked, .. } = status;
    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: BTreeMap<String, i64>| {
        let name = format!("controlplane_agent_{name}");
        if !samples.is_empty() {
            text += &format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
        }
        text.extend(samples.iter().map(|(labels, value)| format!("{name}{labels} {value}\n")));
    };
    let one = |value: Option<i64>| value.map(|value| (String::new(), value)).into_iter().collect();
    let (records, cluster) = (facts.records.as_ref(), facts.cluster());
    let by_member = |value: fn(&Member) -> Option<i64>| {
        let members = cluster.into_iter().flat_map(|cluster| &cluster.members);
        members.filter_map(|m| Some((format!("{{{}}}", label("member", m.label())), value(m)?))).collect()
    };

    let backup = records.and_then(|records| Some(records.backup.as_ref()?.time.as_second()));
    gauge("last_backup_timestamp_seconds", "When the cluster's last good backup was taken.", one(backup));
    let drill = records.and_then(|records| Some(records.drill.as_ref()?.time.as_second()));
    gauge("last_drill_timestamp_seconds", "When a backup was last proven to restore.", one(drill));

    let has_failed = |failure: Option<&Failure>| one(records.map(|_| failure.is_some().into()));
    gauge("last_backup_failed", "Whether the last try to take a backup failed.", has_failed(facts.failed_backup()));
    gauge("last_drill_failed", "Whether the last drill failed.", has_failed(facts.failed_drill()));
    gauge(
        "repository_opens",
        "Whether this host can open the repository.",
        one(facts.repository.opens().map(Into::into)),
    );

    let help = "Whether a blank host would restore this cluster from the repository, within the bound.";
    gauge("restorable", help, one(facts.is_restorable().map(Into::into)));
    let reached = facts.restorable.as_ref().and_then(|it| it.reached.as_ref()).map(|it| it.moment.time.as_second());
    gauge("restorable_timestamp_seconds", "The moment that a blank host would restore.", one(reached));

    let (streaming, progress) = (facts.streaming(), facts.streaming().and_then(|it| it.progress.as_ref()));
    let is_restorable = streaming.map(|it| it.streamer.is_some() && progress.is_some_and(|it| it.has_base));
    gauge("stream_active", "Whether a host streams the backup, and it has a base.", one(is_restorable.map(Into::into)));
    let lag = streaming.and_then(|it| it.lag_seconds(facts.now)).map(|seconds| seconds.round() as i64);
    gauge("stream_lag_seconds", "How many seconds of writes may be missing from the repository.", one(lag));
    let bound = progress.and_then(|it| it.bound_seconds.try_into().ok());
    gauge("stream_bound_seconds", "The lag that is normal for this repository.", one(bound));

    let peers =
        facts.peers.iter().map(|it| (&it.name, &it.components[..], it.report.as_ref().map_or(&[][..], |it| &it.disks)));
    let hosts = Vec::from_iter(peers.chain([(&facts.node, &facts.components[..], &facts.disks[..])]));
    let labels = |node: &str, name, value: &str| format!("{{{},{}}}", label("node", node), label(name, value));
    let by_component = |value: fn(&Component) -> Option<i64>| {
        let each = hosts.iter().flat_map(|(node, components, _)| components.iter().map(move |it| (node, it)));
        each.filter_map(|(node, it)| Some((labels(node, "component", &it.name), value(it)?))).collect()
    };
    gauge(
        "component_healthy",
        "Whether it runs and passes its probe.",
        by_component(|it| it.health.is_healthy().map(Into::into)),
    );
    gauge(
        "component_restarts",
        "How often the kubelet has restarted it.",
        by_component(|it| it.restarts.map(Into::into)),
    );
    let parts = facts.parts.iter().map(|it| (labels(&facts.node, "service", it.part.service()), it.runs.into()));
    gauge("service_running", "Whether that service of the agent runs and does not hang.", parts.collect());
    let help = "Whether pods reach each other, Services and DNS.";
    gauge("workloads_work", help, one(status.workloads_work().map(Into::into)));
    let by_disk = |value: fn(&Disk) -> Option<u64>| {
        let each = hosts.iter().flat_map(|(node, _, disks)| disks.iter().map(move |it| (node, it)));
        each.filter_map(|(node, it)| {
            Some((labels(node, "path", &it.path.to_string_lossy()), value(it)?.try_into().ok()?))
        })
        .collect()
    };
    gauge("disk_free_bytes", "The free space on the disk that holds the path.", by_disk(|it| Some(it.free_bytes)));
    gauge("disk_free_inodes", "Its free inodes.", by_disk(|it| (it.inodes > 0).then_some(it.free_inodes)));

    let mut expiries = BTreeMap::new();
    for (report, end) in facts.certificates.iter().filter_map(|report| Some((report, report.expires?.as_second()))) {
        let labels = format!("{{{},ca=\"{}\"}}", label("path", &report.path.to_string_lossy()), report.is_ca);
        expiries.entry(labels).and_modify(|first| *first = end.min(*first)).or_insert(end);
    }
    gauge("certificate_expiry_timestamp_seconds", "When the first certificate in a file expires.", expiries);

    let asked = facts.survey.is_some();
    let quorum = asked.then(|| cluster.is_some_and(|cluster| cluster.has_quorum()).into());
    gauge("etcd_has_quorum", "Whether etcd serves a linearizable read to this host.", one(quorum));
    gauge("etcd_member_serving", "Whether the member votes and serves.", by_member(|m| Some(m.is_serving().into())));
    let sizes = by_member(|member| member.status.as_ref()?.size.try_into().ok());
    gauge("etcd_db_size_bytes", "The size of the member's database file.", sizes);
    let quota = facts.quota.filter(|_| asked).and_then(|quota| quota.try_into().ok());
    gauge("etcd_quota_bytes", "The size at which this host's member takes no more writes.", one(quota));
    // Every member reports the alarms of all.
    let alarms = cluster.and_then(|cluster| cluster.statuses().map(|status| status.alarms.len() as i64).max());
    gauge("etcd_alarms", "How many alarms etcd has raised.", one(alarms));
    gauge("faults", "How many faults `agent status` finds on this host.", one(Some(faults.len() as i64)));
    let mut kinds = BTreeMap::new();
    faults.iter().for_each(|fault| *kinds.entry(format!("{{{}}}", label("kind", &fault.kind))).or_default() += 1);
    gauge("faults_of_kind", "How many of them are of that kind.", kinds);
    gauge("unchecked", "How many things `agent status` could not check.", one(Some(unchecked.len() as i64)));
    text
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::{
        etcd::{Cluster, Survey},
        health::Facts,
    };

    fn samples(facts: Facts) -> Vec<String> {
        let text = render(&Status::of(facts));
        text.lines().filter_map(|line| line.strip_prefix("controlplane_agent_")).map(String::from).collect()
    }

    /// With a dead member, a drill, a bundle of two CAs and a path that needs escaping.
    fn eventful() -> Facts {
        let mut facts = Facts::healthy();
        facts.survey = Some(Survey { clusters: vec![Cluster::sketch("Lsd")], ..Survey::default() });
        let records = facts.records.as_mut().unwrap();
        records.drill = records.backup.clone();
        facts.certificates.push(crate::pki::Report { expires: Some(facts.now), ..facts.certificates[0].clone() });
        facts.certificates[1].path = "/a\"b\\c\n".into();
        facts
    }

    #[test]
    fn every_fact_has_one_sample() {
        let expected = [
            "last_backup_timestamp_seconds 1800000000",
            "last_drill_timestamp_seconds 1800000000",
            "last_backup_failed 0",
            "last_drill_failed 0",
            "repository_opens 1",
            "restorable 1",
            r#"component_healthy{node="cp1",component="kubelet"} 1"#,
            r#"certificate_expiry_timestamp_seconds{path="/a\"b\\c\n",ca="false"} 1825920000"#,
            r#"certificate_expiry_timestamp_seconds{path="/etc/kubernetes/pki/ca.crt",ca="true"} 1800000000"#,
            "etcd_has_quorum 1",
            r#"etcd_member_serving{member="cp1"} 1"#,
            r#"etcd_member_serving{member="cp2"} 1"#,
            r#"etcd_member_serving{member="cp3"} 0"#,
            r#"etcd_db_size_bytes{member="cp1"} 0"#,
            r#"etcd_db_size_bytes{member="cp2"} 0"#,
            "etcd_quota_bytes 1000",
            "etcd_alarms 0",
            "faults 1",
            r#"faults_of_kind{kind="member"} 1"#,
            "unchecked 0",
        ];
        assert_eq!(samples(eventful()), expected);
    }

    #[test]
    fn what_is_unknown_has_no_sample_and_silence_is_no_quorum() {
        assert_eq!(samples(Facts::default()), ["faults 1", r#"faults_of_kind{kind="blank"} 1"#, "unchecked 0"]);
        let silent = Facts { survey: Some(Survey::default()), ..Facts::default() };
        assert_eq!(samples(silent)[..2], ["etcd_has_quorum 0", "faults 2"]);
    }

    #[tokio::test]
    async fn the_server_answers_beside_an_idle_client_and_keeps_errors_to_its_log() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connect = async || tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (measured, failing) = (Cell::new(0), Cell::new(false));
        let measure = async || {
            measured.set(measured.get() + 1);
            anyhow::ensure!(!failing.get(), "hunter2");
            Ok("up 1\n".to_owned())
        };
        for (path, fails, status, body) in [
            ("/metrics?a=b", false, "200", "up 1\n"),
            ("/", false, "404", "metrics.\n"),
            ("/metrics", true, "500", "failed.\n"),
        ] {
            failing.set(fails);
            let get = async {
                let (_idle, mut socket, mut answer) = (connect().await, connect().await, String::new());
                socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes()).await.unwrap();
                socket.read_to_string(&mut answer).await.unwrap();
                answer
            };
            let answer =
                tokio::select! { answer = get => answer, never = serve_on(&listener, &measure) => match never {} };
            assert!(answer.starts_with(&format!("HTTP/1.1 {status}")) && answer.ends_with(body), "{answer}");
        }
        assert_eq!(measured.get(), 2);
    }

    #[cfg(feature = "real-programs")]
    #[test]
    fn promtool_accepts_the_metrics() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), render(&Status::of(eventful()))).unwrap();
        let mut promtool = std::process::Command::new("promtool");
        let output = promtool.args(["check", "metrics"]).stdin(file.reopen().unwrap()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}
