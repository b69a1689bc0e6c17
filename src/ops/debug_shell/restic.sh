#!/bin/sh
# restic in the shell of a rehearsal: only the commands that read, and with no lock.
for word; do
  case $word in
  -*) ;;
  cat | check | diff | dump | find | help | list | ls | mount | restore | snapshots | stats | version) break ;;
  *)
    echo "restic $word: in a rehearsal the repository is only read. Begin with one of cat, check, diff, dump, find," \
      "list, ls, mount, restore, snapshots and stats" >&2
    exit 3
    ;;
  esac
done
PATH=$REHEARSAL_PATH RESTIC_REPOSITORY=$REHEARSAL_REPOSITORY exec restic --no-lock "$@"
