//! The host's services, under systemd or OpenRC.

use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::{File, FileLock, Host, process::Run};
use crate::config::paths;

const LIMIT: Duration = Duration::from_secs(120);
pub const KUBELET: &str = "kubelet";
const GUARD: &str = "agent-kubelet-guard";
/// A service that has not called [`feed_watchdog`] for this long is killed, and started again.
const WATCHDOG_SECONDS: u32 = 11;
const ALIVE: &str = "alive";

/// One that keeps running from boot on, under a watchdog.
pub struct Service {
    pub name: &'static str,
    pub description: String,
    pub command: Vec<String>,
    /// Lines for systemd's `[Service]`. OpenRC has nothing like them.
    pub confinement: Vec<&'static str>,
}

/// A command that runs as the host shuts down: after the kubelet has stopped, and before the services that it `needs`.
pub struct ShutdownHook {
    pub name: &'static str,
    pub command: String,
    pub needs: Vec<&'static str>,
}

impl ShutdownHook {
    fn unit(&self) -> File {
        let needs = String::from_iter(self.needs.iter().map(|name| format!(" {name}.service")));
        File::public(format!(
            "[Unit]\nDescription=Hand over before a shutdown\nAfter=network.target{needs}\nBefore={KUBELET}.service\n\n\
             [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStop=-{}\nTimeoutStopSec=90\n\n\
             [Install]\nWantedBy=multi-user.target\n",
            self.command
        ))
    }
}

/// A service may write here, however it is confined.
pub fn runtime_dir(name: &str) -> String {
    format!("/run/{name}")
}

/// For the service itself.
pub fn feed_watchdog(name: &str) -> Result<()> {
    sd_notify::notify(&[sd_notify::NotifyState::Watchdog])?;
    Ok(std::fs::write(format!("{}/{ALIVE}", runtime_dir(name)), "")?)
}

#[derive(Clone, Copy, PartialEq)]
enum Init {
    Systemd,
    OpenRc,
}

pub struct Services<'a> {
    host: &'a Host,
    init: Init,
}

impl Host {
    /// Tells the two apart as kubeadm does, by their programs.
    pub fn services(&self) -> Result<Services<'_>> {
        let init = match (self.find_program("systemctl"), self.find_program("openrc")) {
            (Some(_), _) => Init::Systemd,
            (None, Some(_)) => Init::OpenRc,
            (None, None) => bail!("the host has neither systemd nor OpenRC; is --host-root the host's root?"),
        };
        Ok(Services { host: self, init })
    }
}

impl Services<'_> {
    fn command(&self, program: &str, args: &[&str]) -> Result<tokio::process::Command> {
        let mut command = self.host.command(program)?;
        // From a container systemctl would otherwise ignore the request, and exit 0.
        command.args(args).env("SYSTEMD_IGNORE_CHROOT", "1");
        Ok(command)
    }

    async fn run(&self, program: &str, args: &[&str]) -> Result<()> {
        self.command(program, args)?.run(LIMIT).await.map(drop).with_context(|| format!("{program} {}", args.join(" ")))
    }

    async fn control(&self, verb: &str, name: &str) -> Result<()> {
        match self.init {
            Init::Systemd => self.run("systemctl", &[verb, name]).await,
            Init::OpenRc => self.run("rc-service", &[name, verb]).await,
        }
    }

    pub async fn start(&self, name: &str) -> Result<()> {
        self.control("start", name).await
    }

    pub async fn stop(&self, name: &str) -> Result<()> {
        self.control("stop", name).await
    }

    pub async fn restart(&self, name: &str) -> Result<()> {
        self.control("restart", name).await
    }

    /// With SIGKILL. Its supervisor starts it again.
    pub async fn kill(&self, name: &str) -> Result<()> {
        match self.init {
            Init::Systemd => self.run("systemctl", &["kill", "--signal=KILL", name]).await,
            Init::OpenRc => self.run("supervise-daemon", &[name, "--signal", "KILL"]).await,
        }
    }

    /// After a definition has changed. OpenRC reads them anew each time.
    pub async fn reload(&self) -> Result<()> {
        if self.init == Init::Systemd { self.run("systemctl", &["daemon-reload"]).await } else { Ok(()) }
    }

    /// Starts it at boot.
    pub async fn enable(&self, name: &str) -> Result<()> {
        match self.init {
            Init::Systemd => self.run("systemctl", &["enable", "--no-reload", name]).await,
            Init::OpenRc => self.run("rc-update", &["add", name, "default"]).await,
        }
    }

    pub async fn is_running(&self, name: &str) -> Result<bool> {
        let mut command = match self.init {
            Init::Systemd => self.command("systemctl", &["is-active", name])?,
            Init::OpenRc => self.command("rc-service", &[name, "status"])?,
        };
        Ok(command.capture(LIMIT).await?.status.success())
    }

    /// Whether the running service has a proxy in its environment.
    pub async fn has_proxy(&self, name: &str) -> Result<bool> {
        let printed = self.command("systemctl", &["show", "--property=MainPID", "--value", name])?.run(LIMIT).await?;
        let environment = self.host.read(format!("/proc/{}/environ", String::from_utf8(printed)?.trim()))?;
        let text = environment.map(|file| String::from_utf8_lossy(&file.content).to_uppercase()).unwrap_or_default();
        Ok(text.split('\0').any(|variable| variable.starts_with("HTTP_PROXY=") || variable.starts_with("HTTPS_PROXY=")))
    }

    /// The service's last log lines.
    pub async fn log(&self, name: &str, lines: usize) -> Result<String> {
        let text = match self.init {
            Init::Systemd => {
                let args = ["--no-pager", "--output=cat", "--unit", name, "--lines", &lines.to_string()];
                self.command("journalctl", &args)?.run(Duration::from_secs(10)).await?
            }
            Init::OpenRc => self.host.read_end(openrc_log(name))?,
        };
        Ok(super::process::tail(&text, lines))
    }

    fn definition(&self, name: &str) -> String {
        match self.init {
            Init::Systemd => format!("/etc/systemd/system/{name}.service"),
            Init::OpenRc => format!("/etc/init.d/{name}"),
        }
    }

    pub fn is_installed(&self, name: &str) -> Result<bool> {
        self.host.exists(self.definition(name))
    }

    /// The command that starts it, for a message.
    pub fn start_command(&self, name: &str) -> String {
        match self.init {
            Init::Systemd => format!("systemctl start {name}"),
            Init::OpenRc => format!("rc-service {name} start"),
        }
    }

    fn file_of(&self, service: &Service) -> Result<File> {
        match self.init {
            Init::Systemd => Ok(systemd_unit(service)),
            Init::OpenRc => openrc_service(service),
        }
    }

    pub fn is_defined_as(&self, service: &Service) -> Result<bool> {
        Ok(self.host.read(self.definition(service.name))? == Some(self.file_of(service)?))
    }

    /// Defines and enables the services. It starts none. Returns whether a definition changed.
    pub async fn install(&self, services: &[Service]) -> Result<bool> {
        let mut changed = false;
        for service in services {
            if self.init == Init::OpenRc {
                self.host.make_private_dir(format!("/var/log/{}", service.name))?;
            }
            changed |= self.host.write(self.definition(service.name), &self.file_of(service)?)?;
        }
        // Also for a new file: systemd may remember one that was removed.
        if changed {
            self.reload().await?;
        }
        for service in services {
            self.enable(service.name).await?;
        }
        Ok(changed)
    }

    pub async fn uninstall(&self, name: &str) -> Result<()> {
        if !self.host.exists(self.definition(name))? {
            return Ok(());
        }
        self.stop(name).await?;
        match self.init {
            Init::Systemd => self.run("systemctl", &["disable", name]).await?,
            Init::OpenRc => self.host.remove(format!("/etc/runlevels/default/{name}"))?,
        }
        self.host.remove(self.definition(name))
    }

    /// In some seconds, so that the caller can end first.
    pub async fn reboot_soon(&self) -> Result<()> {
        match self.init {
            Init::Systemd => {
                let timer = ["--collect", "--on-active=2s", "--timer-property=AccuracySec=100ms"];
                self.run("systemd-run", &[&timer[..], &["systemctl", "reboot"]].concat()).await
            }
            Init::OpenRc => self.run("reboot", &[]).await,
        }
    }

    pub async fn is_shutting_down(&self) -> Result<bool> {
        Ok(self.command("systemctl", &["is-system-running"])?.capture(LIMIT).await?.stdout.starts_with(b"stopping"))
    }

    /// The words that run a command outside the caller's own service, so that it outlasts a restart of that.
    pub fn outside_own_service(&self, unit: &str) -> Vec<String> {
        match self.init {
            Init::Systemd => ["systemd-run", "--quiet", "--collect", "--wait", "--unit", unit].map(String::from).into(),
            Init::OpenRc => Vec::new(),
        }
    }

    /// Whether [`Self::set_shutdown_hook`] has nothing to do.
    pub async fn has_shutdown_hook(&self, hook: &ShutdownHook) -> Result<bool> {
        let is_defined = self.host.read(self.definition(hook.name))? == Some(hook.unit());
        Ok(self.init != Init::Systemd || (is_defined && self.is_running(hook.name).await?))
    }

    /// OpenRC gets none.
    pub async fn set_shutdown_hook(&self, hook: &ShutdownHook) -> Result<()> {
        if self.init == Init::Systemd {
            if self.host.write(self.definition(hook.name), &hook.unit())? {
                self.reload().await?;
            }
            self.enable(hook.name).await?;
            self.start(hook.name).await?;
        }
        Ok(())
    }

    /// Stops the kubelet until the returned lock is dropped, or the agent dies: a service of the host waits on that
    /// lock and then starts it. Without a kubelet nothing could restart the agent's own pod.
    pub async fn pause_kubelet(&self) -> Result<FileLock> {
        let guard = format!("{}/kubelet-guard", paths::STATE);
        // A guard of an earlier pause may hold the lock for as long as the kubelet takes to start.
        let mut tries = 0;
        let lock = loop {
            match self.host.try_lock(&guard)? {
                Some(lock) => break lock,
                None if tries < 300 => tries += 1,
                None => bail!("{guard} stays locked; look for a process of the service {GUARD}"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        };
        match self.init {
            Init::Systemd => {
                let unit = format!("--unit={GUARD}-{}", jiff::Timestamp::now().as_millisecond());
                self.run("systemd-run", &["--collect", &unit, "flock", &guard, "systemctl", "start", KUBELET]).await?;
            }
            Init::OpenRc => {
                self.host.find_program("flock").context("the host has no flock; install it there")?;
                // The kubelet's supervisor would inherit the lock and keep it, and BusyBox's flock has no `--close`.
                let script = r#"exec 9<"$0"; flock 9 && rc-service "$1" start 9<&-; exit"#;
                let command = ["/bin/sh", "-c", script, &guard, KUBELET];
                let background = format!("command_background=true\npidfile=/run/{GUARD}.pid");
                self.host.write(self.definition(GUARD), &openrc_script(&command, &background)?)?;
                self.control("zap", GUARD).await?;
                self.start(GUARD).await?;
            }
        }
        self.stop(KUBELET).await?;
        Ok(lock)
    }
}

fn systemd_unit(Service { name, description, command, confinement }: &Service) -> File {
    let command = Vec::from_iter(command.iter().map(|word| systemd_word(word))).join(" ");
    let confinement = String::from_iter(confinement.iter().map(|line| format!("{line}\n")));
    File::public(format!(
        "[Unit]\nDescription={description}\nAfter=network.target\nStartLimitIntervalSec=0\n\n\
         [Service]\nExecStart={command}\nRestart=always\nRestartSec=500ms\nTimeoutStopSec=10\n\
         WatchdogSec={WATCHDOG_SECONDS}\nWatchdogSignal=SIGKILL\nRuntimeDirectory={name}\nNoNewPrivileges=true\n\
         {confinement}\n[Install]\nWantedBy=multi-user.target\n"
    ))
}

/// The health check deletes a file, and fails if the service has not made it again since the last check.
fn openrc_service(Service { name, command, .. }: &Service) -> Result<File> {
    let (log, dir, seconds) = (openrc_log(name), runtime_dir(name), WATCHDOG_SECONDS / 2);
    let options = format!(
        "supervisor=supervise-daemon\nrespawn_delay=1\nrespawn_max=0\nretry=TERM/2/KILL/5\n\
         output_log={log}\nerror_log={log}\nhealthcheck_timer={seconds}\nhealthcheck() {{ rm {dir}/{ALIVE}; }}\n\
         start_pre() {{ mkdir -p {dir}; }}\nstop_post() {{ rm -rf {dir}; }}"
    );
    openrc_script(&Vec::from_iter(command.iter().map(String::as_str)), &options)
}

fn systemd_word(word: &str) -> String {
    format!("\"{}\"", word.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%").replace('$', "$$"))
}

/// Where Alpine's kubelet logs, and so the agent's own services too.
fn openrc_log(name: &str) -> String {
    format!("/var/log/{name}/{name}.log")
}

fn openrc_script(command: &[&str], options: &str) -> Result<File> {
    let (program, args) = command.split_first().context("a service needs a command")?;
    // OpenRC evaluates command_args once more.
    let args = shlex::try_join(args.iter().copied())?;
    let (program, args) = (shlex::try_quote(program)?, shlex::try_quote(&args)?);
    let script = format!("#!/sbin/openrc-run\ncommand={program}\ncommand_args={args}\n{options}\n");
    Ok(File { content: script.into(), mode: 0o755 })
}
