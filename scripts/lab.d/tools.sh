# shellcheck shell=bash
# $LAB/tools/bin: the real programs that tests run, and the linters. Links are relative, to work at /lab/tools too.
TOOLS=$LAB/tools

lacks() {
  [[ -e $TOOLS/bin/$1 ]] && return 1
  echo "Installing $2 in $LAB" >&2
}

# expose DIR PROGRAM...: DIR is relative to tools/bin. Callers test for the last program, which is linked last.
expose() {
  local name
  for name in "${@:2}"; do ln -sf "$1/$name" "$TOOLS/bin/"; done
}

install_micromamba() {
  local url=https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64
  curl -fsSL -o "$TOOLS/micromamba" "$url"
  echo "$(curl -fsSL "$url.sha256" | cut -c1-64)  $TOOLS/micromamba" | sha256sum --check --quiet
  install "$TOOLS/micromamba" "$TOOLS/bin/"
}

# Only tests/lab/test_notify.py needs it.
cmd_alertmanager() {
  lacks prometheus-alertmanager Alertmanager || return 0
  debian trixie "$TOOLS/alertmanager" --variant=extract --include=prometheus-alertmanager
  expose ../alertmanager/usr/bin prometheus-alertmanager
}

cmd_tools() {
  mkdir -p "$TOOLS/bin"
  if ! command -v micromamba >/dev/null && lacks micromamba micromamba; then install_micromamba; fi
  has_go || install_go
  if lacks restic "a Debian root with etcd and restic"; then
    cmd_setup
    cp "$LAB"/base/usr/bin/{etcd,etcdctl,etcdutl,restic} "$TOOLS/bin/"
  fi
  if lacks kubectl "Kubernetes 1.33.4"; then
    cmd_setup kubernetes-1.33.4
    expose ../../k8s/1.33.4/bin kubeadm kubectl
  fi
  if lacks minio "Helm and MinIO"; then
    rm -rf --one-file-system "$TOOLS/conda"
    micromamba create -q -y -p "$TOOLS/conda" -c conda-forge kubernetes-helm=3.15.1 minio-server
    expose ../conda/bin helm minio
  fi
  if lacks promtool promtool; then
    debian trixie "$TOOLS/debian" --variant=extract --include=promtool
    expose ../debian/usr/bin promtool
  fi
  if [[ ! -d $TOOLS/podman ]]; then # for a host to copy into its root
    debian trixie "$TOOLS/podman.part" --variant=extract --include=podman,catatonit
    mv "$TOOLS/podman.part" "$TOOLS/podman"
  fi
  if [[ ! -d $TOOLS/openssh ]]; then # likewise
    debian trixie "$TOOLS/openssh.part" --variant=extract --include=openssh-server
    mv "$TOOLS/openssh.part" "$TOOLS/openssh"
  fi
  if ! cmp -s "$PARTS/../requirements.txt" "$TOOLS/requirements.txt"; then
    python3 -m venv "$TOOLS/venv"
    "$TOOLS/venv/bin/pip" install -q --disable-pip-version-check -r "$PARTS/../requirements.txt"
    expose ../venv/bin mypy pytest ruff
    cp "$PARTS/../requirements.txt" "$TOOLS/"
  fi
}
