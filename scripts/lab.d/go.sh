# shellcheck shell=bash
# Programs that no distribution has in the version that we need. Each folder of go/ pins one release as Go tools.

GO_MINOR=26

has_go() { [[ $(go env GOVERSION 2>/dev/null) =~ ^go1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= GO_MINOR)); }

install_go() {
  echo "Installing Go in $LAB" >&2
  rm -rf --one-file-system "$LAB/tools/go"
  micromamba create -q -y -p "$LAB/tools/go" -c conda-forge "go-nocgo=1.$GO_MINOR" >&2
  hash -r
}

is_pinned() { [[ -f $PARTS/go/$1/go.mod ]]; }

# Kubernetes reports v0.0.0 unless the linker sets its version.
kubernetes_ldflags() {
  local package major minor
  IFS=. read -r major minor _ <<<"$1"
  for package in k8s.io/component-base/version k8s.io/client-go/pkg/version; do
    echo -n " -X $package.gitVersion=v$1 -X $package.gitMajor=$major -X $package.gitMinor=$minor"
    echo -n " -X $package.gitTreeState=clean -X $package.gitCommit=lab"
  done
}

# version_ldflags NAME-VERSION: what the maker's own build sets, so that the program tells its version.
version_ldflags() {
  case $1 in
    kubernetes-*) kubernetes_ldflags "${1#*-}" ;;
    containerd-*) echo " -X github.com/containerd/containerd/v2/version.Version=v${1#*-}" ;;
    cni-*) echo " -X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion=v${1#*-}" ;;
    helm-*) echo " -X helm.sh/helm/v3/internal/version.version=v${1#*-}" ;;
  esac
}

# go_build NAME-VERSION DIR: builds the release's programs into DIR/bin.
go_build() {
  local ldflags="-s -w" part=$LAB/programs/$1.part cgo=0 tags=
  [[ -d $2 ]] && return
  is_pinned "$1" || die "'$1' is neither a release like 1.37.2 nor pinned in $PARTS/go; see docs/testing.md"
  has_go || install_go
  ldflags+=$(version_ldflags "$1")
  # runc has parts in C, and needs libseccomp. It is linked statically, as its maker's build is.
  [[ $1 != runc-* ]] || cgo=1 tags=seccomp,netgo,osusergo ldflags+=" -linkmode external -extldflags -static"
  echo "Compiling $1" >&2
  mkdir -p "$part/bin"
  # No debug information and less garbage collection make the compiler faster. Another lab's hosts come first.
  CC=gcc CGO_ENABLED=$cgo GOGC=400 nice -n 19 go -C "$PARTS/go/$1" build -mod=readonly -buildvcs=false \
    -gcflags=all=-dwarf=false -tags="$tags" -ldflags="$ldflags" -o "$part/bin/" tool
  [[ $1 != etcd-* ]] || mv "$part/bin/server" "$part/bin/etcd"
  mv "$part" "$2"
}
