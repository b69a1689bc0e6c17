# shellcheck shell=bash
# A bridge in a namespace of its own, with no way out.
NET=10.77.0. NET6=fd77::

number() { echo $((10 + ${1##*[a-z]})); } # cp1 -> 11, w6 -> 16

network() {
  [[ -e /run/netns/$ID ]] && return
  ip netns add "$ID"
  # Without an address of its own, a bridge changes it as hosts come and go, and stalls the others.
  ip -n "$ID" -batch - <<IP
link set lo up
link add br0 address 02:77:00:00:00:01 type bridge mcast_snooping 0
addr add ${NET}1/24 dev br0
addr add ${NET6}1/64 dev br0 nodad
link set br0 up
IP
  route_pods "$ID" dual
}

# route_pods NAMESPACE dual|ipv6 [OWN NUMBER]: host n has the nth subnet of the pods' network.
route_pods() {
  local n
  for n in {1..9}; do
    [[ 1$n == "${3:-}" ]] && continue
    echo "route add fd00:244:0:$n::/64 via ${NET6}1$n"
    [[ $2 == ipv6 ]] || echo "route add 10.244.$n.0/24 via ${NET}1$n"
  done | ip -n "$1" -batch -
}

# plug HOST dual|ipv6. A host keeps its MAC address, so that its neighbours reach it at once after a reboot.
plug() {
  local ns=$ID-$1 n
  n=$(number "$1")
  network
  ip netns add "$ns"
  ip netns exec "$ns" sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
  ip -n "$ID" link add "v-$1" type veth peer name eth0 address "02:77:00:00:00:$n" netns "$ns"
  ip -n "$ID" link set "v-$1" master br0 up
  ip -n "$ns" -batch - <<IP
link set lo up
link set eth0 up
addr add $NET6$n/64 dev eth0 nodad
route add default via ${NET6}1
IP
  if [[ $2 != ipv6 ]]; then
    ip -n "$ns" addr add "$NET$n/24" dev eth0
    ip -n "$ns" route add default via "${NET}1"
  fi
  is_bare "$1" || route_pods "$ns" "$2" "$n"
}

unplug() {
  ip -n "$ID" link del "v-$1" 2>/dev/null || true
  ip netns del "$ID-$1" 2>/dev/null || true
}

# network_files HOST dual|ipv6 ROOT: names resolve to one family.
network_files() {
  local net=$NET pods=10.244.${1##*[a-z]}.0/24 anywhere=0.0.0.0/0 name
  [[ $2 == ipv6 ]] && net=$NET6 pods=fd00:244:0:${1##*[a-z]}::/64 anywhere=::/0
  echo "$1" >"$3/etc/hostname"
  echo "nameserver ${net}1" >"$3/etc/resolv.conf"
  {
    echo "127.0.0.1 localhost"
    echo "::1 localhost"
    echo "${net}1 api.lab.test"
    for name in cp{1..5} w{6..9}; do echo "$net$(number "$name") $name $name.lab.test"; done
  } >"$3/etc/hosts"
  if is_bare "$1"; then return; fi
  mkdir -p "$3/etc/cni/net.d"
  # Not a bridge: two pods on one would bypass the Services' address translation, unless the kernel has br_netfilter.
  cat >"$3/etc/cni/net.d/10-lab.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "$pods", "routes": [{"dst": "$anywhere"}]}}]}
JSON
}

cmd_net() {
  network
  exec ip netns exec "$ID" "$@"
}

cmd_lb() {
  network
  [[ -z $(ip netns exec "$ID" ss -Hltn 'sport = 6443') ]] || return 0
  local edit=
  [[ ${LAB_LB:-} != gentle ]] || edit='s/ on-marked-down shutdown-sessions//'
  sed "$edit" "$PARTS/haproxy.cfg" >"$LAB/base/run/haproxy-$ID.cfg"
  cmd_net chroot "$LAB/base" haproxy -q -D -f "/run/haproxy-$ID.cfg"
}

cmd_cut() { ip -n "$ID" link set "v-$1" down; }
cmd_heal() { ip -n "$ID" link set "v-$1" up; }
