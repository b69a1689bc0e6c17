# shellcheck shell=bash
# A host's life, and running commands on it.

# init_pid HOST: fails if it is off. A pid file may outlive its process, so the namespace must match too.
init_pid() {
  local launcher
  [[ -f $STATE/hosts/$1/pid ]] && launcher=$(<"$STATE/hosts/$1/pid") &&
    [[ /proc/$launcher/ns/net -ef /run/netns/$ID-$1 ]] && pgrep -oP "$launcher"
}

# new_disk HOST NAME[+NAME]... dual|ipv6
new_disk() {
  local dir=$STATE/hosts/$1 layer
  layer=$(program_layer "$2")
  mkdir -p "$dir"/{upper/etc/default,work,root} "$STATE/share" "$LAB/tools"
  cp -r "$PARTS/host/." "$dir/upper/"
  # From 1.35 a kubelet does not start on cgroup v1 unless it is told to.
  cgroup_v2 || echo KUBELET_EXTRA_ARGS=--fail-cgroupv1=false >"$dir/upper/etc/default/kubelet"
  cp -aT "$LAB/base/var" "$dir/var"
  echo "$3" >"$dir/family"
  echo "$layer" >"$dir/layer"
}

# bare_disk HOST bare|bare-12 dual|ipv6
bare_disk() {
  local dir=$STATE/hosts/$1
  locked "$2" install_bare "$2"
  mkdir -p "$dir"/{upper,work,root} "$STATE/share"
  cp -aT "$LAB/$2/var" "$dir/var"
  echo "$3" >"$dir/family"
  echo "$2" >"$dir/layer"
}

is_bare() { [[ $(<"$STATE/hosts/$1/layer") == bare* ]]; }

power_on() {
  cmd_off "$1"
  plug "$1" "$(<"$STATE/hosts/$1/family")"
  delegated "$SELF" _launch "$1" </dev/null >"$STATE/hosts/$1/console.log" 2>&1 8>&- & # 8 may be a lock of the cache
  echo $! >"$STATE/hosts/$1/pid"
}

await_boot() {
  local deadline=$((SECONDS + 90)) check='test -S /run/containerd/containerd.sock && ctr version'
  if is_bare "$1"; then check='systemctl is-active ssh'; fi
  until (cmd_exec "$1" sh -c "$check") >/dev/null 2>&1; do
    if ((SECONDS > deadline)) || [[ ! -d /proc/$(<"$STATE/hosts/$1/pid") ]]; then
      die "$1 did not boot: $(tail "$STATE/hosts/$1/console.log")"
    fi
    sleep 0.1
  done
}

# A host that has a disk boots as it was made, whatever the arguments say.
cmd_up() {
  local family=dual images host
  [[ ${1:-} == --ipv6 ]] && family=ipv6 && shift
  (($# > 1)) || die "up needs a version and hosts, as in: up 1.37.2 cp1 cp2"
  images=$1
  shift
  for host; do
    [[ $host =~ ^(cp[1-5]|w[6-9])$ ]] || die "no host is called '$host': there are cp1 to cp5 and w6 to w9"
    init_pid "$host" >/dev/null && continue
    if [[ ! -f $STATE/hosts/$host/layer && $images =~ ^bare(-12)?$ ]]; then
      bare_disk "$host" "$images" "$family"
    elif [[ ! -f $STATE/hosts/$host/layer ]]; then
      locked "store-$images" store "$images"
      new_disk "$host" "$images" "$family"
      link_store "$images" "$host"
    fi
    power_on "$host"
  done
  for host; do await_boot "$host"; done
}

cmd_load() {
  local part
  cmd_setup "$2"
  for part in $(parts_of "$2"); do
    ! has_images "$part" || (cmd_exec "$1" ctr -n k8s.io images import --local "/lab/images/$part.tar" >/dev/null)
  done
}

cmd_pid() { init_pid "$1" || die "$1 is off"; }

cmd_exec() {
  local init
  # Until init is systemd, the host's root is still the machine's.
  if ! init=$(init_pid "$1") || [[ $(<"/proc/$init/comm") != systemd ]]; then die "$1 is off"; fi
  exec nsenter --target "$init" --mount --pid --uts --ipc --net --root --wd \
    /usr/bin/env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/lab/tools/bin HOME=/root TERM="${TERM:-dumb}" "${@:2}"
}

# The container has the host's network and PIDs. Its root is a copy-on-write view of a pristine host's, with /lab.
cmd_pod() {
  # shellcheck disable=SC2016 # the host's shell expands it
  cmd_exec "$1" sh -ec 'd=/var/lab/$0; mkdir -p $d/upper $d/work $d/root
    mount -t overlay overlay -o lowerdir=/lab/layer:/lab/base,upperdir=$d/upper,workdir=$d/work $d/root
    trap "umount -l $d/root; rm -rf --one-file-system $d" EXIT
    cp --remove-destination /etc/hosts /etc/resolv.conf $d/root/etc/
    ctr run --rm --privileged --net-host --with-ns pid:/proc/1/ns/pid --env PATH=$PATH --rootfs \
      --mount type=bind,src=/,dst=/host,options=rbind:rslave:rw --mount type=bind,src=/lab,dst=/lab,options=rbind:rw \
      $d/root $0 "$@"' "pod-$$" "${@:2}"
}

cmd_off() {
  local host init launchers=() launcher
  for host; do
    init=$(init_pid "$host") || continue
    launchers+=("$(<"$STATE/hosts/$host/pid")")
    kill -KILL "$init" 2>/dev/null || true
    thaw_cgroups "$host" 2>/dev/null
  done
  # An ended launcher has no namespaces, even while nobody has reaped it.
  for launcher in "${launchers[@]}"; do
    for _ in {1..600}; do if [[ -e /proc/$launcher/ns/net ]]; then sleep 0.05; else break; fi; done
  done
  for host; do
    rm -f "$STATE/hosts/$host/pid"
    unplug "$host"
    remove_cgroups "$host"
  done
}

cmd_wipe() {
  local host
  for host; do [[ $host =~ ^[a-z]+[0-9]$ ]] || die "no host is called '$host'"; done
  cmd_off "$@"
  for host; do
    unmount_disk "$host"
    rm -rf --one-file-system "${STATE:?}/hosts/$host"
  done
}

cmd_down() {
  local dir hosts=()
  for dir in "$STATE"/hosts/*; do [[ -d $dir ]] && hosts+=("${dir##*/}"); done
  cmd_wipe "${hosts[@]}"
  if [[ -e /run/netns/$ID ]]; then
    ip netns pids "$ID" | xargs -r kill -KILL 2>/dev/null || true
    ip netns del "$ID"
  fi
  rm -rf --one-file-system "${STATE:?}/share"
}
