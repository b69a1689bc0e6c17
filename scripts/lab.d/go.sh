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
    kubernetes-* | e2e-*) kubernetes_ldflags "${1#*-}" ;;
    containerd-*) echo " -X github.com/containerd/containerd/v2/version.Version=v${1#*-}" ;;
    cni-*) echo " -X github.com/containernetworking/plugins/pkg/utils/buildversion.BuildVersion=v${1#*-}" ;;
    helm-*) echo " -X helm.sh/helm/v3/internal/version.version=v${1#*-}" ;;
  esac
}

# manifests_of NAME-VERSION: each MODULE:FOLDER that has its maker's CRDs, RBAC and Deployments.
manifests_of() {
  case $1 in
    flux-*) echo github.com/fluxcd/{source,kustomize}-controller:config ;;
    local-path-*) echo github.com/rancher/local-path-provisioner:deploy ;;
    cert-manager-*) echo github.com/cert-manager/cert-manager:deploy/crds ;;
    flannel-*) echo github.com/flannel-io/flannel:chart/kube-flannel ;;
    e2e-*) echo k8s.io/kubernetes:test/images/agnhost/porter ;; # for the certificate in agnhost's image
  esac
}

# copy_manifests NAME-VERSION DIR
copy_manifests() {
  local entry module source
  for entry in $(manifests_of "$1"); do
    module=${entry%:*}
    source=$(go -C "$PARTS/go/$1" mod download -json "$module" | sed -n 's/^\t"Dir": "\(.*\)",$/\1/p')
    mkdir -p "$2/manifests"
    cp -rT --no-preserve=mode "${source:?}/${entry#*:}" "$2/manifests/${module##*/}"
  done
}

# build_suites NAME-VERSION DIR LDFLAGS: Kubernetes' own tests. They mostly wait, so only what they share with
# Kubernetes is optimised, and that comes out of Go's cache.
build_suites() {
  CGO_ENABLED=0 GOGC=400 nice -n 19 go -C "$PARTS/go/$1" test -c -vet=off -mod=readonly -buildvcs=false \
    -gcflags=all=-dwarf=false -gcflags='k8s.io/kubernetes/test/...=-dwarf=false -N -l' -ldflags="$3" -o "$2/" \
    k8s.io/kubernetes/test/{e2e,e2e_kubeadm}
}

# go_build NAME-VERSION DIR: builds the release's programs into DIR/bin, and puts its manifests into DIR/manifests.
go_build() {
  local ldflags="-s -w" part=$LAB/programs/$1.part cgo=0 tags='' gcflags=-dwarf=false
  [[ -d $2 ]] && return
  is_pinned "$1" || die "'$1' is neither a release like 1.37.2 nor pinned in $PARTS/go; see docs/testing.md"
  has_go || install_go
  ldflags+=$(version_ldflags "$1")
  # runc and flannel have parts in C, and runc needs libseccomp. They are linked statically, as their makers' builds are.
  [[ $1 != runc-* ]] || cgo=1 tags=seccomp,netgo,osusergo ldflags+=" -linkmode external -extldflags -static"
  [[ $1 != flannel-* ]] || cgo=1 tags=netgo,osusergo ldflags+=" -linkmode external -extldflags -static"
  # These are large, and need not be fast.
  [[ $1 != flux-* && $1 != flannel-* ]] || gcflags+=" -N -l"
  echo "Compiling $1" >&2
  mkdir -p "$part/bin"
  # No debug information and less garbage collection make the compiler faster. Another lab's hosts come first.
  if grep -q ^tool "$PARTS/go/$1/go.mod"; then
    CC=gcc CGO_ENABLED=$cgo GOGC=400 nice -n 19 go -C "$PARTS/go/$1" build -mod=readonly -buildvcs=false \
      -gcflags="all=$gcflags" -tags="$tags" -ldflags="$ldflags" -o "$part/bin/" tool
  fi
  [[ $1 != e2e-* ]] || build_suites "$1" "$part/bin" "$ldflags"
  copy_manifests "$1" "$part"
  [[ $1 != etcd-* ]] || mv "$part/bin/server" "$part/bin/etcd"
  mv "$part" "$2"
}
