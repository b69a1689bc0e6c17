# shellcheck shell=bash
# A host's cgroups nest under the caller's, so that the caller's limits still bind it.

cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }
own_cgroup() { sed -n 's/^0:://p' /proc/self/cgroup; }

# delegated COMMAND...: where systemd owns the v2 tree, it hands over a scope in the caller's slice.
delegated() {
  local slice
  if cgroup_v2 && [[ -d /run/systemd/system ]]; then
    slice=$(own_cgroup | grep -oE '^(/[^/]+\.slice)+' || echo /system.slice)
    exec setsid systemd-run --quiet --scope --collect --property=Delegate=yes --slice="${slice##*/}" "$@"
  fi
  exec setsid "$@"
}

# make_cgroups HOST: prints their paths.
make_cgroups() { if cgroup_v2; then make_cgroup_v2 "$1"; else make_cgroups_v1 "$1"; fi; }

make_cgroups_v1() {
  local controllers path parent
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    parent=/sys/fs/cgroup/${controllers:-unified}
    [[ -d $parent ]] || continue
    parent+=$path
    mkdir -p "$parent/$ID-$1"
    if [[ $controllers == cpuset ]]; then
      cat "$parent/cpuset.cpus" >"$parent/$ID-$1/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$ID-$1/cpuset.mems"
    fi
    echo "$parent/$ID-$1"
  done </proc/self/cgroup
}

# Only the root may both hold processes and pass controllers on, so any other parent's processes move to a leaf.
make_cgroup_v2() {
  local parent controllers pid
  parent=/sys/fs/cgroup$(own_cgroup)
  parent=${parent%/lab-callers}
  read -ra controllers <"$parent/cgroup.controllers"
  for _ in {1..20}; do # a process may fork while the others move
    if [[ -e $parent/cgroup.type ]]; then
      mkdir -p "$parent/lab-callers"
      while read -r pid; do
        echo "$pid" 2>/dev/null >"$parent/lab-callers/cgroup.procs" || true
      done <<<"$(<"$parent/cgroup.procs")"
    fi
    if echo "${controllers[@]/#/+}" >"$parent/cgroup.subtree_control"; then
      mkdir -p "$parent/$ID-$1"
      echo "$parent/$ID-$1"
      return
    fi
  done
  die "cannot enable the cgroup controllers below $parent"
}

# mount_cgroups ROOT: the hierarchies that the machine has, seen from the host's cgroup namespace.
mount_cgroups() {
  local at=$1/sys/fs/cgroup controllers name
  if cgroup_v2; then
    mount -t cgroup2 cgroup2 "$at"
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs "$at"
  while IFS=: read -r _ controllers _; do
    name=${controllers#name=}
    [[ -d /sys/fs/cgroup/${name:-unified} ]] || continue
    mkdir "$at/${name:-unified}"
    case $controllers in
      "") mount -t cgroup2 cgroup2 "$at/unified" ;;
      name=*) mount -t cgroup -o "none,$controllers" cgroup "$at/$name" ;;
      *) mount -t cgroup -o "$controllers" cgroup "$at/$name" ;;
    esac
  done </proc/self/cgroup
}

# On v1 a frozen process does not die, and runc freezes a container for a moment.
thaw_cgroups() {
  local group file
  while read -r group; do
    while read -r file; do echo THAWED >"$file" || true; done < <(find "$group" -name freezer.state 2>/dev/null)
  done <"$STATE/hosts/$1/cgroups"
}

remove_cgroups() {
  local group
  [[ -f $STATE/hosts/$1/cgroups ]] || return 0
  while read -r group; do find "$group" -depth -type d -delete 2>/dev/null || true; done <"$STATE/hosts/$1/cgroups"
}
