# shellcheck shell=bash
# From a host's disk to its systemd, in three stages that each replace the one before.

cmd__launch() {
  make_cgroups "$1" >"$STATE/hosts/$1/cgroups"
  exec nsenter --net="/run/netns/$ID-$1" unshare --mount --pid --uts --ipc --fork --kill-child "$SELF" _confine "$1"
}

# Only init enters the cgroups: on v2, a waiting parent there would keep systemd from enabling controllers.
cmd__confine() {
  local group
  while read -r group; do echo 0 >"$group/cgroup.procs"; done <"$STATE/hosts/$1/cgroups"
  exec unshare --cgroup "$SELF" _boot "$1"
}

cmd__boot() {
  local dir=$STATE/hosts/$1 root=$STATE/hosts/$1/root base=base layer name legacy=(SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1)
  layer=$LAB/layers/$(<"$dir/layer")
  cgroup_v2 && legacy=()
  if is_bare "$1"; then base=$(<"$dir/layer"); fi
  mount -t overlay overlay -o "lowerdir=$layer:$LAB/$base,upperdir=$dir/upper,workdir=$dir/work" "$root"
  mount --bind "$dir/var" "$root/var" # containerd cannot stack overlayfs on overlayfs
  mkdir -p "$root"/lab/{base,k8s,images,programs,tools,layer,share}
  is_bare "$1" || mkdir -p "$root/etc/kubernetes/manifests"
  for name in base k8s images programs tools; do mount --bind -o ro "$LAB/$name" "$root/lab/$name"; done
  mount --bind -o ro "$layer" "$root/lab/layer"
  mount --bind "$STATE/share" "$root/lab/share"
  hostname "$1"
  network_files "$1" "$(<"$dir/family")" "$root"
  : >"$root/etc/machine-id"
  # kubeadm checks the kernel's options, and a distribution's kernel has no /proc/config.gz.
  name=/boot/config-$(uname -r)
  [[ ! -f $name ]] || cp "$name" "$root/boot/"

  mount_kernel "$root"
  protect_sysctls "$root"
  mount_cgroups "$root"

  mkdir -p "$root/.old"
  pivot_root "$root" "$root/.old"
  cd /
  /usr/bin/umount -l /.old
  /usr/bin/mount --make-rshared /
  exec /usr/bin/env -i container=lab /sbin/init "${legacy[@]}"
}

mount_kernel() {
  mount -t proc proc "$1/proc"
  mount -t sysfs -o ro sysfs "$1/sys"
  mount -t tmpfs -o mode=755 tmpfs "$1/run"
  mount -t tmpfs -o mode=755 tmpfs "$1/dev"
  cp -a /dev/{null,zero,full,random,urandom,tty} "$1/dev/"
  mkdir "$1"/dev/{pts,shm}
  mount -t devpts -o newinstance,ptmxmode=666 devpts "$1/dev/pts"
  ln -s pts/ptmx "$1/dev/ptmx"
  ln -s null "$1/dev/kmsg"
}

# Only the network sysctls are per host. The kubelet insists on the values below, so it is shown stand-in files.
protect_sysctls() {
  local name
  mount --bind "$1/proc/sys" "$1/proc/sys"
  mount --bind "$1/proc/sys/net" "$1/proc/sys/net"
  mount -o remount,bind,ro "$1/proc/sys"
  for name in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    [[ -e /proc/sys/${name%=*} ]] || continue
    echo "${name#*=}" >"$1/run/.${name//\//_}"
    mount --bind "$1/run/.${name//\//_}" "$1/proc/sys/${name%=*}"
  done
}
