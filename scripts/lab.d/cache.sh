# shellcheck shell=bash
# shellcheck disable=SC2153 # scripts/lab sets PARTS
# What is downloaded or built once. Each part gets its final name only when it is complete.

# debian SUITE DIR OPTION...: the keyring is named because Ubuntu's apt does not trust Debian's by itself.
debian() {
  rm -rf --one-file-system "$2"
  mmdebstrap --quiet --aptopt='Acquire::Check-Valid-Until "false"' \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg "${@:3}" "$1" "$2"
}

# Units that would touch the machine's own kernel or ports stay off.
mask_units() {
  chroot "$1" systemctl --quiet --root / mask etcd haproxy nftables systemd-sysctl systemd-binfmt \
    systemd-modules-load systemd-udevd systemd-random-seed systemd-pstore systemd-journald-audit.socket getty.target \
    console-getty proc-sys-fs-binfmt_misc.automount sys-kernel-{debug,config,tracing}.mount \
    sys-fs-fuse-connections.mount fstrim.timer apt-daily.timer apt-daily-upgrade.timer
}

# install_bare bare|bare-12: what `agent apply` starts from, as Debian 13 or 12.
install_bare() {
  local suite=trixie
  [[ $1 == bare ]] || suite=bookworm
  [[ -d $LAB/$1 ]] && return
  debian "$suite" "$LAB/$1.part" --variant=apt --include=systemd,systemd-sysv,dbus,openssh-server,sudo
  mask_units "$LAB/$1.part"
  mkdir -p "$LAB/layers/$1"
  mv "$LAB/$1.part" "$LAB/$1"
}

build_base() {
  local packages=(systemd systemd-sysv dbus containerd runc containernetworking-plugins etcd-server etcd-client restic
    iproute2 iptables nftables conntrack ethtool socat procps util-linux mount ca-certificates curl openssl
    busybox-static haproxy jq)
  debian trixie "$LAB/base.part" --variant=apt --include="${packages[*]}"
  cp -r "$PARTS/host/." "$LAB/base.part/"
  mask_units "$LAB/base.part"
  chroot "$LAB/base.part" systemctl --quiet --root / enable kubelet
  mv "$LAB/base.part" "$LAB/base"
}

# containerd 2 and the newest restic, for hosts to run in place of Debian 13's.
build_testing() {
  debian forky "$LAB/testing.part" --variant=extract --include=containerd,runc,restic
  mkdir -p "$LAB/programs/testing.part/bin"
  cp "$LAB"/testing.part/usr/bin/{containerd,containerd-shim-runc-v2,ctr,runc,restic} "$LAB/programs/testing.part/bin/"
  rm -rf --one-file-system "$LAB/testing.part"
  mv "$LAB/programs/testing.part" "$LAB/programs/testing"
}

# install_restic VERSION: from Debian testing, since restic is not served as a Go module.
install_restic() {
  local to=$LAB/programs/restic-$1
  [[ -d $to ]] && return
  locked testing install_part testing
  [[ $("$LAB/programs/testing/bin/restic" version) == "restic $1 "* ]] || die "Debian testing's restic is not $1"
  mkdir -p "$to.part/bin"
  cp -lf "$LAB/programs/testing/bin/restic" "$to.part/bin/"
  mv "$to.part" "$to"
}

# Debian's containerd with its own config and unit, for a bare host to copy.
build_packaged() {
  debian trixie "$LAB/packaged.part" --variant=extract --include=containerd,runc
  mv "$LAB/packaged.part" "$LAB/programs/packaged"
}

# Laid over the base by the test of services under OpenRC.
build_openrc() {
  debian trixie "$LAB/openrc.part" --variant=extract --include=openrc
  mv "$LAB/openrc.part" "$LAB/openrc"
}

# For the images of Kubernetes' own tests, and for Flux's git server.
build_utilities() {
  debian trixie "$LAB/utilities.part" --variant=apt --include=bind9-dnsutils,curl,iproute2,netcat-openbsd,nginx,git,age
  mv "$LAB/utilities.part" "$LAB/programs/utilities"
}

# install_conda NAME-VERSION PACKAGE: for static programs, which can be moved.
install_conda() {
  local to=$LAB/programs/$1
  [[ -d $to ]] && return
  rm -rf --one-file-system "$to.part"
  micromamba create -q -y -p "$to.part" -c conda-forge "$2=${1##*-}" >&2
  mv "$to.part" "$to"
}

# conda-forge has builds up to 1.34, and newer releases are compiled.
install_kubernetes() {
  local to=$LAB/k8s/$1
  [[ -e $to/bin/kubelet && -e $to/bin/kube-apiserver ]] && return
  rm -rf --one-file-system "$to"
  if is_pinned "kubernetes-$1"; then
    go_build "kubernetes-$1" "$to"
  else
    micromamba create -q -y -p "$to" -c conda-forge kubernetes-{server,node,client}="$1" >&2 ||
      die "Kubernetes $1 is neither in conda-forge nor pinned in $PARTS/go"
  fi
}

# parts_of NAME: a release stands for its Kubernetes, with the etcd and the CoreDNS that its kubeadm asks for.
parts_of() {
  local images part
  case $1 in
    extras) echo konnectivity-0.36.0 etcd-3.5.32 ;;
    e2e-*) echo utilities "$1" ;;
    1.*.*)
      install_kubernetes "$1"
      echo "kubernetes-$1"
      images=$("$LAB/k8s/$1/bin/kubeadm" config images list --kubernetes-version "v$1")
      sed -nE 's,.*/(etcd|coredns):v?([0-9.]+).*,\1-\2,p' <<<"$images" | while read -r part; do
        if is_pinned "$part"; then echo "$part"; else echo "lab: $part is not pinned, so $1 goes without it" >&2; fi
      done
      ;;
    *) echo "$1" ;;
  esac
}

has_images() { [[ $1 =~ ^(kubernetes|etcd|coredns|konnectivity|flux|local-path|e2e|flannel)- ]]; }

install_part() {
  case $1 in
    bare | bare-12) install_bare "$1" ;;
    packaged) [[ -d $LAB/programs/packaged ]] || build_packaged ;;
    restic-*) install_restic "${1#*-}" ;;
    testing) [[ -d $LAB/programs/testing ]] || build_testing ;;
    kubernetes-1.*.*) install_kubernetes "${1#*-}" ;;
    utilities) [[ -d $LAB/programs/utilities ]] || build_utilities ;;
    helm-4.*) install_conda "$1" kubernetes-helm ;;
    sops-*) install_conda "$1" go-sops ;;
    *) go_build "$1" "$LAB/programs/$1" ;;
  esac
  if has_images "$1" && [[ ! -f $LAB/images/$1.tar ]]; then python3 "$PARTS/images.py" "$LAB" "$1"; fi
}

# Hosts of the releases that are compiled get today's container runtime and restic.
needs_testing() { is_pinned "kubernetes-${1#kubernetes-}"; }

# locked PART COMMAND...: each part has its own lock, so that hosts can start while another part compiles.
locked() (
  mkdir -p "$LAB/locks"
  exec 8>"$LAB/locks/${1#kubernetes-}"
  flock 8
  "${@:2}"
)

install_roots() {
  [[ -d $LAB/base ]] || build_base
  [[ -d $LAB/openrc ]] || build_openrc
}

cmd_setup() (
  mkdir -p "$LAB"/{k8s,images,programs,tools}
  locked roots install_roots
  for name; do
    parts=$(locked "$name" parts_of "$name")
    if needs_testing "$name"; then parts+=" testing"; fi
    for part in $parts; do locked "$part" install_part "$part"; done
  done
)

# program_layer NAME[+NAME]...: prints the name of a layer for the hosts' roots, with the programs of the first NAME.
# Nothing is copied, and a host cannot write to the cache.
program_layer() {
  local first=${1%%+*} parts layer
  parts=$(parts_of "$first" | grep -v ^coredns | xargs)
  if needs_testing "$first" || [[ +$1+ == *+testing+* ]]; then parts+=" testing"; fi
  layer=$LAB/layers/${parts// /+}
  locked layers link_layer "$layer" "$parts"
  echo "${layer##*/}"
}

# link_layer DIR 'PART...'
link_layer() {
  local part
  [[ -d $1 ]] && return
  mkdir -p "$1.part/usr/bin"
  for part in $2; do
    case $part in
      kubernetes-*) cp -lf "$LAB/k8s/${part#*-}"/bin/{kubeadm,kubectl,kubelet} "$1.part/usr/bin/" ;;
      *) cp -lf "$LAB/programs/$part"/bin/* "$1.part/usr/bin/" ;;
    esac
  done
  mv "$1.part" "$1"
}

# store NAME[+NAME]...: containerd's state with those images imported, made once on a throwaway host.
store() {
  local name names
  [[ -d $LAB/image-stores/$1 ]] && return
  IFS=+ read -ra names <<<"$1"
  cmd_setup "${names[@]}"
  cmd_wipe store0
  new_disk store0 "$1" dual
  power_on store0
  await_boot store0
  for name in "${names[@]}"; do cmd_load store0 "$name"; done
  (cmd_exec store0 systemctl stop containerd)
  cmd_off store0
  mkdir -p "$LAB/image-stores"
  mv "$STATE/hosts/store0/var/lib/containerd" "$LAB/image-stores/$1"
  cmd_wipe store0
}

# link_store STORE HOST: blobs and layers never change, so hosts share them. The databases are each host's own.
link_store() {
  local from=$LAB/image-stores/$1 to=$STATE/hosts/$2/var/lib/containerd
  cp -alT "$from" "$to"
  (cd "$from" && cp --remove-destination --parents ./*/*.db "$to")
}
