# A Prometheus rule file for one cluster. The ages suit an hourly backup and a daily drill.
groups:
  - name: controlplane-agent
    rules:
      - alert: ControlPlaneBackupOld
        expr: >-
          time() - max(controlplane_agent_last_backup_timestamp_seconds) > 3 * 3600
          unless max(controlplane_agent_stream_active) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The last good backup is more than 3 hours old. Run `agent backup` to see why.
      - alert: ControlPlaneBackupAbsent
        expr: absent(controlplane_agent_last_backup_timestamp_seconds)
        for: 2h
        labels: {severity: critical}
        annotations:
          summary: No host reports a backup. Run `agent backup`, and check that the metrics are scraped.
      - alert: ControlPlaneBackupFailing
        expr: max(controlplane_agent_last_backup_failed) == 1 or min(controlplane_agent_repository_opens) == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The last backup failed, or the repository does not open. Run `agent status` to see why.
      - alert: ControlPlaneNotRestorable
        expr: max(controlplane_agent_restorable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A blank host would not restore this cluster from the repository. Run `agent status` to see why.
      - alert: ControlPlaneStreamBehind
        expr: max(controlplane_agent_stream_lag_seconds) > max(controlplane_agent_stream_bound_seconds) + 10
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The last {{ $value }} seconds of writes are not in the repository. Run `agent status` to see why.
      - alert: ControlPlaneStreamStopped
        expr: max(controlplane_agent_stream_active) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No host streams the backup, or the stream has no base. Run `agent status` to see why.
      - alert: ControlPlaneDrillFailed
        expr: max(controlplane_agent_last_drill_failed) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The newest backup did not restore in the last drill. Run `agent status` to see why.
      - alert: ControlPlaneDrillOld
        expr: time() - max(controlplane_agent_last_drill_timestamp_seconds) > 50 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No backup has been proved to restore for 2 days. Run `agent backup verify` to see why.
      - alert: ControlPlaneDrillAbsent
        expr: absent(controlplane_agent_last_drill_timestamp_seconds)
        for: 26h
        labels: {severity: warning}
        annotations:
          summary: No host reports a restore drill. Run `agent backup verify`.
      - alert: ControlPlaneCertificateExpiring
        expr: min by (instance) (controlplane_agent_certificate_expiry_timestamp_seconds{ca!="true"}) - time() < 14 * 86400
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A certificate on {{ $labels.instance }} has less than 14 days left. Run `agent certs renew` there.
      - alert: ControlPlaneAuthorityExpiring
        expr: min by (path) (controlplane_agent_certificate_expiry_timestamp_seconds{ca="true"}) - time() < 180 * 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The CA {{ $labels.path }} has less than 180 days left. See `agent certs check`.
      - alert: ControlPlaneMetricsAbsent
        expr: >-
          absent(controlplane_agent_faults)
          or absent(controlplane_agent_etcd_has_quorum)
          or absent(controlplane_agent_certificate_expiry_timestamp_seconds)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: The agent's metrics are missing, so its other alerts cannot fire. Run `agent metrics` on a host.
      - alert: ControlPlaneEtcdNoQuorum
        expr: controlplane_agent_etcd_has_quorum == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: etcd has no quorum, as {{ $labels.instance }} sees it. Run `agent status` there.
      - alert: ControlPlaneEtcdMemberDown
        expr: min by (member) (controlplane_agent_etcd_member_serving) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The etcd member {{ $labels.member }} does not serve. Run `agent status`.
      - alert: ControlPlaneEtcdNearQuota
        expr: >-
          max by (member) (controlplane_agent_etcd_db_size_bytes)
          > 0.8 * scalar(min(controlplane_agent_etcd_quota_bytes))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The etcd member {{ $labels.member }} is over 80% of its quota. Run `agent etcd defrag`.
      - alert: ControlPlaneEtcdAlarm
        expr: max(controlplane_agent_etcd_alarms) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: etcd has raised an alarm, and may refuse writes. Run `agent status`.
      - alert: ControlPlaneComponentDown
        expr: min by (node, component) (controlplane_agent_component_healthy) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.node }} is not healthy. Run `agent status`."
      - alert: ControlPlaneComponentRestarting
        expr: max by (node, component) (delta(controlplane_agent_component_restarts[30m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.component }} on {{ $labels.node }} keeps restarting. Run `agent status`."
      - alert: ControlPlaneDiskLow
        expr: >-
          min by (node, path) (controlplane_agent_disk_free_bytes) < 512 * 1024 * 1024
          or min by (node, path) (controlplane_agent_disk_free_inodes) < 1000
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The disk of {{ $labels.path }} on {{ $labels.node }} is almost full. Delete files there, or enlarge it.
      - alert: ControlPlaneHostsDisagree
        expr: max by (kind) (controlplane_agent_faults_of_kind{kind=~"member-gone|keys-differ|two-clusters|fenced"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The control plane has the fault {{ $labels.kind }}. Run `agent status`.
      - alert: ControlPlaneFault
        expr: controlplane_agent_faults > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The agent finds a fault on {{ $labels.instance }}. Run `agent status` there.
