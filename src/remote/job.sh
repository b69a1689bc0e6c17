# shellcheck shell=sh
# Runs a command as a transient service, which outlives this connection, and follows it. Called again with the same ID it
# only follows. Arguments: the ID, how many lines of stderr were seen already, and the command.
unit=agent-job-$1 dir=/run/controlplane-agent/jobs/$1 seen=$2
shift 2
running() { systemctl is-active --quiet "$unit"; }
if ! running && [ ! -s "$dir/code" ]; then
  # Its input may be a ticket, so it stays in memory, and is deleted as soon as it is open.
  mkdir -p "$dir" && cat >"$dir/in" && : >"$dir/err" || exit 1
  seen=0
  # systemd would replace variables and specifiers in a command line, so that goes into a file.
  for word; do printf "'%s' " "$(printf %s "$word" | sed "s/'/'\\\\''/g")"; done >"$dir/command"
  printf '%s\n' 'exec <in >out 2>err; rm in' '. ./command' 'echo $? >code' >"$dir/run"
  systemd-run --quiet --collect --unit="$unit" --uid=0 --property=WorkingDirectory="$dir" \
    --setenv=AGENT_OPERATOR="$AGENT_OPERATOR" \
    --setenv=SUDO_USER="${SUDO_USER:-root}" --setenv=SSH_CONNECTION="${SSH_CONNECTION:-apply}" /bin/sh run || exit 1
fi
pid=$(systemctl show --property=MainPID --value "$unit")
if [ "${pid:-0}" = 0 ]; then tail -n "+$((seen + 1))" "$dir/err"; else tail -n "+$((seen + 1))" -f -s 0.1 --pid="$pid" "$dir/err"; fi >&2
cat "$dir/out"
code=$(cat "$dir/code" 2>/dev/null)
exit "${code:-1}"
