# shellcheck shell=bash
# What is downloaded or built once. Each part gets its final name only when it is complete.

# debian SUITE DIR OPTION...: the keyring is named because Ubuntu's apt does not trust Debian's by itself.
debian() {
  rm -rf --one-file-system "$2"
  mmdebstrap --quiet --aptopt='Acquire::Check-Valid-Until "false"' \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${@:3}" "$1" "$2"
}

build_base() {
  local packages=(systemd systemd-sysv dbus containerd runc containernetworking-plugins etcd-server etcd-client restic
    iproute2 iptables nftables conntrack ethtool socat procps util-linux mount ca-certificates curl openssl
    busybox-static haproxy jq)
  debian trixie "$LAB/base.part" --variant=apt --include="${packages[*]}"
  cp -r "$PARTS/host/." "$LAB/base.part/"
  # Units that would touch the machine's own kernel or ports stay off.
  chroot "$LAB/base.part" systemctl --quiet --root / mask etcd haproxy nftables systemd-sysctl systemd-binfmt \
    systemd-modules-load systemd-udevd systemd-random-seed systemd-pstore systemd-journald-audit.socket getty.target \
    console-getty proc-sys-fs-binfmt_misc.automount sys-kernel-{debug,config,tracing}.mount \
    sys-fs-fuse-connections.mount fstrim.timer apt-daily.timer apt-daily-upgrade.timer
  chroot "$LAB/base.part" systemctl --quiet --root / enable kubelet
  mv "$LAB/base.part" "$LAB/base"
}

# The Konnectivity server and agent, built from Debian's source package, and a newer etcd. About 5 minutes.
build_extras() {
  debian forky "$LAB/testing.part" --variant=apt \
    --include=golang-go,golang-k8s-sigs-apiserver-network-proxy-dev,etcd-server,etcd-client
  chroot "$LAB/testing.part" sh -e <<'BUILD'
export GOPATH=/usr/share/gocode GO111MODULE=off CGO_ENABLED=0 GOCACHE=/tmp/go GOROOT=$(ls -d /usr/lib/go-1* | tail -n 1)
for part in server agent; do
  $GOROOT/bin/go build -ldflags=-s -o /proxy-$part sigs.k8s.io/apiserver-network-proxy/cmd/$part
done
BUILD
  mv "$LAB/testing.part" "$LAB/testing"
}

# Laid over the base by the test of services under OpenRC.
build_openrc() {
  debian trixie "$LAB/openrc.part" --variant=extract --include=openrc
  mv "$LAB/openrc.part" "$LAB/openrc"
}

cmd_setup() (
  mkdir -p "$LAB"/{k8s,images,tools}
  exec 8>"$LAB/setup.lock"
  flock 8
  [[ -d $LAB/base ]] || build_base
  [[ -d $LAB/openrc ]] || build_openrc
  for what; do
    [[ -f $LAB/images/$what.tar ]] && continue
    if [[ $what == extras ]]; then
      [[ -d $LAB/testing ]] || build_extras
    else
      [[ $what =~ ^1\.[0-9]+\.[0-9]+$ ]] || die "'$what' is neither a version like 1.33.4 nor 'extras'"
      rm -rf --one-file-system "$LAB/k8s/$what"
      micromamba create -q -y -p "$LAB/k8s/$what" -c conda-forge kubernetes-{server,node,client}="$what"
    fi
    python3 "$PARTS/images.py" "$LAB" "$what"
  done
)

# Kubernetes' programs as a layer of the hosts' roots: nothing is copied, and a host cannot write to the cache.
program_layer() {
  mkdir -p "$LAB/layers/$1/usr/bin"
  [[ -e $LAB/layers/$1/usr/bin/kubelet ]] || cp -lf "$LAB/k8s/$1"/bin/{kubeadm,kubectl,kubelet} "$LAB/layers/$1/usr/bin/"
}

# store VERSION[+IMAGES]...: containerd's state with those images imported, made once on a throwaway host.
store() {
  local what all
  [[ -d $LAB/stores/$1 ]] && return
  IFS=+ read -ra all <<<"$1"
  cmd_setup "${all[@]}"
  cmd_wipe store0
  new_disk store0 "${all[0]}" dual
  power_on store0
  await_boot store0
  for what in "${all[@]}"; do cmd_load store0 "$what"; done
  (cmd_exec store0 systemctl stop containerd)
  cmd_off store0
  mkdir -p "$LAB/stores"
  mv "$LAB/hosts/store0/var/lib/containerd" "$LAB/stores/$1"
  cmd_wipe store0
}

# link_store STORE HOST: blobs and layers never change, so hosts share them. The databases are each host's own.
link_store() {
  local from=$LAB/stores/$1 to=$LAB/hosts/$2/var/lib/containerd
  cp -alT "$from" "$to"
  (cd "$from" && cp --remove-destination --parents ./*/*.db "$to")
}
