# shellcheck shell=sh
# Prints a host's facts, one to a line. It changes nothing, and needs no agent there.
# Arguments: the container runtime's socket, etcd's data folder, and files of which to say whether they exist,
# and their checksums.
socket=$1 data=$2 state=/var/lib/controlplane-agent
shift 2
echo "time $(date +%s)"
echo "arch $(uname -m)"
file() { [ ! -f "$2" ] || echo "$1 $(base64 <"$2" | tr -d '\n')"; }
file config /etc/kubernetes/agent.yaml
file applied /etc/kubernetes/agent/applied.yaml
file ca /etc/kubernetes/pki/ca.crt
file journal $state/journal.json
file receipts $state/packages.json
for name in etcd kube-apiserver kube-controller-manager kube-scheduler; do
  file manifest /etc/kubernetes/manifests.stopped/$name.yaml
  file manifest /etc/kubernetes/manifests/$name.yaml
done
for name in containerd ctr runc crun kubeadm kubelet kubectl restic etcdutl helm; do
  path=$(command -v $name) && echo "program $name $path"
done
for folder in /opt/cni/bin /usr/lib/cni /usr/libexec/cni; do
  [ ! -x $folder/host-local ] || [ ! -x $folder/ptp ] || [ ! -x $folder/portmap ] ||
    echo "program host-local $folder/host-local"
done
echo "kubelet $(kubelet --version 2>/dev/null)"
echo "kubeadm $(kubeadm version -o short 2>/dev/null)"
[ -w /usr/local/bin ] || echo "read-only /usr/local/bin"
for path in /usr/local/bin/agent /opt/bin/agent /usr/bin/agent; do
  [ ! -f $path ] || echo "agent $(sha256sum $path)"
done
for path in "$socket" "$data/member" /run/systemd/system /etc/containerd/config.toml /etc/kubernetes/kubelet.conf \
  /etc/kubernetes/manifests/kube-apiserver.yaml /etc/kubernetes/manifests/etcd.yaml \
  /etc/kubernetes/manifests.stopped/etcd.yaml $state/host.json $state/delivered $state/rehearsal $state/runtime-rollback \
  $state/maintenance.json "$state"/bundled/* "$@"; do
  [ ! -e "$path" ] || echo "exists $path"
done
for path; do
  [ ! -f "$path" ] || echo "checksum $(sha256sum <"$path" | cut -d' ' -f1) $path"
done
turn=/run/controlplane-agent/apply
[ ! -f $turn ] || flock -ns $turn true || echo "applier $(cat $turn)"
{
  systemctl show -p Id -p ActiveState -p UnitFileState kubelet.service containerd.service agent-up.service agent-renew.timer \
    agent-backup.timer agent-drill.timer agent-serve.service agent-streamer.service agent-balancer.service \
    agent-virtual-ip.service agent-pod-network.service 2>/dev/null
  echo
} | while IFS='=' read -r key value; do
  case $key in
    Id) id=$value ;;
    ActiveState) active=$value ;;
    UnitFileState) enabled=$value ;;
    *) echo "state $id $active $enabled" ;;
  esac
done
for path in /etc/systemd/system/* /usr/lib/systemd/system/* /lib/systemd/system/*; do
  case ${path##*/} in agent-* | kubelet.service | containerd.service) echo "unit ${path##*/}" ;; esac
done
systemctl list-units --plain --no-legend --state=active,activating 'agent-job-*' firewalld.service ufw.service 2>/dev/null |
  while read -r unit _; do echo "active $unit"; done
ufw status 2>/dev/null | grep -q 'Status: active' && echo "firewall ufw"
nft list chains 2>/dev/null | grep -qE 'hook input .*policy drop' && echo "firewall nftables"
iptables -S 2>/dev/null | grep -qE '^-P INPUT DROP' && echo "firewall iptables"
[ ! -S "$socket" ] || ctr --address "$socket" version 2>/dev/null | sed -n '/^Server/,$s/ *Version: */runtime /p'
[ ! -S "$socket" ] || ctr --address "$socket" -n k8s.io images ls -q 2>/dev/null | sed 's/^/image /'
true
