//! Services under the real OpenRC, in a scratch root with its own mounts and processes.

use std::{env, fs, process::Command, time::Duration};

use super::{
    File, Host,
    services::{KUBELET, Service},
};

const ROOT: &str = "OPENRC_TEST_ROOT";
/// A lab host's files with OpenRC in place of systemd, as just after a boot.
const ENTER: &str = r#"
    mount -t tmpfs scratch "$0"; cd "$0"; mkdir upper work root
    mount -t overlay scratch -o "lowerdir=$1/openrc:$1/base,upperdir=upper,workdir=work" root; cd root
    mount -t proc proc proc; mount -t tmpfs dev dev; mknod -m 666 dev/null c 1 3
    rm -f usr/bin/systemctl etc/init.d/*; mkdir -p run/openrc etc/runlevels/default; echo default >run/openrc/softlevel
    echo 'rc_cgroup_mode=none' >etc/rc.conf; chroot . openrc default
    # The shell stays, to reap the daemons.
    shift; "$@"; exit"#;

async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    for _ in 0..600 {
        if check().await {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("never saw {what}");
}

#[tokio::test]
async fn openrc_runs_pauses_and_removes_services() {
    let Ok(root) = env::var(ROOT) else {
        let (scratch, lab) = (tempfile::tempdir().unwrap(), env::var("LAB_DIR").unwrap_or("/var/tmp/cplab".into()));
        let mut command = Command::new("unshare");
        command
            .args(["--mount-proc", "--pid", "--net", "--kill-child", "bash", "-ec", ENTER])
            .arg(scratch.path())
            .arg(lab);
        command.arg(env::current_exe().unwrap()).arg("openrc_runs_pauses").env(ROOT, scratch.path().join("root"));
        let output = command.output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        return assert!(output.status.success() && said.contains("1 passed"), "{said}");
    };
    let host = Host::open(root.as_ref()).unwrap();
    let services = host.services().unwrap();
    let starts =
        || host.read("/starts").unwrap().map_or(String::new(), |file| String::from_utf8(file.content).unwrap());
    let script = "#!/bin/sh\nprintf '%s\\n' \"$1\" >>/starts\necho started\necho $$ >/pid\n\
                  while :; do : >/run/kubelet/alive; sleep 0.2; done\n";
    host.write("/program", &File { content: script.into(), mode: 0o755 }).unwrap();

    let argument = "a 'b' \"c\" $d `e` *";
    let command = vec!["/program".into(), argument.into()];
    let service = [Service { name: KUBELET, description: String::new(), command, confinement: Vec::new() }];
    assert!(services.install(&service).await.unwrap());
    assert!(!services.install(&service).await.unwrap());
    assert!(fs::symlink_metadata(format!("{root}/etc/runlevels/default/kubelet")).is_ok());
    assert!(!services.is_running(KUBELET).await.unwrap());
    for _ in 0..2 {
        services.start(KUBELET).await.unwrap();
    }
    eventually("its start", async || starts() == format!("{argument}\n")).await;
    services.restart(KUBELET).await.unwrap();
    eventually("its restart", async || starts().lines().count() == 2).await;
    eventually("its log", async || services.log(KUBELET, 1).await.is_ok_and(|log| log == "started")).await;

    // Dropping the lock is all that a killed agent does.
    for count in [3, 4] {
        let pause = services.pause_kubelet().await.unwrap();
        assert!(!services.is_running(KUBELET).await.unwrap());
        drop(pause);
        eventually("the guard to start it", async || starts().lines().count() == count).await;
    }
    eventually("it running", async || services.is_running(KUBELET).await.unwrap()).await;

    let pid = String::from_utf8(host.require("/pid").unwrap()).unwrap();
    assert!(Command::new("kill").args(["-STOP", pid.trim()]).status().unwrap().success());
    eventually("the watchdog to end the hang", async || starts().lines().count() == 5).await;

    services.uninstall(KUBELET).await.unwrap();
    assert!(host.list("/etc/runlevels/default").unwrap().is_empty() && !services.is_running(KUBELET).await.unwrap());
}
