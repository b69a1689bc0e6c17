# shellcheck shell=bash
# A host's disk as a file system of its own, so that a power cut can lose what was not synced.

# Without noauto_da_alloc, ext4 would write a file's data before its rename, and hide a missing fsync.
mount_disk() { mount -o loop,noauto_da_alloc "$STATE/hosts/$1/disk.img" "$STATE/hosts/$1/disk"; }

unmount_disk() {
  local disk=$STATE/hosts/$1/disk
  mountpoint -q "$disk" || return 0
  umount -l "$disk"
  # That also ends its copies in the mount namespaces that were made meanwhile, as by another lab.
  rmdir "$disk"
  mkdir "$disk"
  for _ in {1..600}; do
    [[ -n $(losetup -j "$disk.img") ]] || return 0
    sleep 0.05
  done
  die "the disk of $1 is still in use"
}

# It leaves the host off.
cmd_own-disk() {
  local dir=$STATE/hosts/$1 part
  cmd_off "$1"
  mkdir "$dir/disk"
  truncate -s 30G "$dir/disk.img"
  mkfs.ext4 -q -E lazy_journal_init=1 "$dir/disk.img"
  mount_disk "$1"
  for part in upper work var; do
    mv "$dir/$part" "$dir/disk/"
    ln -s "disk/$part" "$dir/$part"
  done
  sync -f "$dir/disk"
}

# EXT4_IOC_SHUTDOWN with EXT4_GOING_FLAGS_NOLOGFLUSH writes neither data nor the journal.
cmd_power-cut() {
  local disk=$STATE/hosts/$1/disk
  mountpoint -q "$disk" || die "$1 has no disk of its own; run own-disk first"
  python3 -c 'import fcntl, os, signal, struct, sys
disk = os.open(sys.argv[1], os.O_RDONLY)
fcntl.ioctl(disk, 0x8004587D, struct.pack("I", 2))
os.kill(int(sys.argv[2]), signal.SIGKILL)' "$disk" "$(cmd_pid "$1")"
  cmd_off "$1"
  unmount_disk "$1"
  mount_disk "$1"
}
