"""The kinds of repository that the agent streams to. Each gives a location, and a function that prepares a host."""

from harness.paths import SHARE

VARIABLES = "/lab/share/backup.env"


def folder(_lab):
    return {}, lambda _host: None


def s3(lab):
    repository, variables = lab.minio()
    (SHARE / "backup.env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    return {"repository": f"{repository}/a prefix", "environmentFile": VARIABLES}, lambda _host: None


def batched(lab):
    """S3 with the credentials in a profile, which only restic reads."""
    repository, variables = lab.minio()
    profile = "".join(f"{name.lower()} = {value}\n" for name, value in variables.items())
    (SHARE / "aws-credentials").write_text(f"[default]\n{profile}")
    (SHARE / "backup.env").write_text("AWS_SHARED_CREDENTIALS_FILE=/lab/share/aws-credentials\n")
    return {"repository": f"{repository}/batched", "environmentFile": VARIABLES}, lambda _host: None


def sftp(lab):
    def install(host):
        host.sh("cp -a --update=none /lab/tools/openssh/usr/. /usr/; mkdir -p -m 700 /root/.ssh")

    [server] = lab.up("w9", agent=None)
    install(server)
    server.sh("""
        useradd --system sshd; mkdir -p /run/sshd /etc/ssh; ssh-keygen -q -t ed25519 -N '' -f /lab/share/ssh-key
        cp /lab/share/ssh-key.pub /root/.ssh/authorized_keys
        /usr/sbin/sshd -f /dev/null -h /lab/share/ssh-key -o 'Subsystem sftp internal-sftp'""")

    def prepare(host):
        install(host)
        host.sh(f"""cp /lab/share/ssh-key /root/.ssh/id_ed25519
            echo "{server.address} $(cat /lab/share/ssh-key.pub)" >/root/.ssh/known_hosts""")

    return {"repository": f"sftp:root@{server.address}:/var/backups/kubernetes"}, prepare
