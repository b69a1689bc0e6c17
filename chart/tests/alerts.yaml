# For `promtool test rules`. Time starts at 0.
rule_files: [../alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster is quiet, also through a restart
    interval: 1m
    input_series:
      - {series: 'controlplane_agent_last_backup_timestamp_seconds{instance="cp1"}', values: 0x120}
      - {series: 'controlplane_agent_last_drill_timestamp_seconds{instance="cp1"}', values: 0x120}
      - {series: 'controlplane_agent_certificate_expiry_timestamp_seconds{instance="cp1",ca="false",path="a.crt"}', values: 2592000x120}
      - {series: 'controlplane_agent_certificate_expiry_timestamp_seconds{instance="cp1",ca="true",path="ca.crt"}', values: 17280000x120}
      - {series: 'controlplane_agent_etcd_has_quorum{instance="cp1"}', values: 1x60 0x1 1x60}
      - {series: 'controlplane_agent_etcd_member_serving{instance="cp1",member="cp2"}', values: 1x60 0x4 1x60}
      - {series: 'controlplane_agent_etcd_db_size_bytes{instance="cp1",member="cp2"}', values: 700x120}
      - {series: 'controlplane_agent_etcd_quota_bytes{instance="cp1"}', values: 1000x120}
      - {series: 'controlplane_agent_etcd_alarms{instance="cp1"}', values: 0x120}
      - {series: 'controlplane_agent_faults{instance="cp1"}', values: 0x60 1x4 0x60}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, member, path) (ALERTS{alertstate="firing"})
        eval_time: 62m
        exp_samples: []
      - expr: *firing
        eval_time: 65m
        exp_samples: []
      - expr: *firing
        eval_time: 2h
        exp_samples: []
  - name: each fault fires its alert
    interval: 1m
    input_series:
      - {series: 'controlplane_agent_last_backup_timestamp_seconds{instance="cp1"}', values: -10800x60}
      - {series: 'controlplane_agent_last_drill_timestamp_seconds{instance="cp1"}', values: -180000x60}
      - {series: 'controlplane_agent_certificate_expiry_timestamp_seconds{instance="cp1",ca="false",path="a.crt"}', values: 1123200x60}
      - {series: 'controlplane_agent_certificate_expiry_timestamp_seconds{instance="cp1",ca="true",path="ca.crt"}', values: 14688000x60}
      - {series: 'controlplane_agent_etcd_has_quorum{instance="cp1"}', values: 0x60}
      - {series: 'controlplane_agent_etcd_member_serving{instance="cp1",member="cp2"}', values: 0x60}
      - {series: 'controlplane_agent_etcd_db_size_bytes{instance="cp1",member="cp2"}', values: 850x60}
      - {series: 'controlplane_agent_etcd_quota_bytes{instance="cp1"}', values: 1000x60}
      - {series: 'controlplane_agent_etcd_alarms{instance="cp1"}', values: 1x60}
      - {series: 'controlplane_agent_faults{instance="cp1"}', values: 2x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="ControlPlaneBackupOld"}', value: 1}
          - {labels: '{alertname="ControlPlaneDrillOld"}', value: 1}
          - {labels: '{alertname="ControlPlaneCertificateExpiring",instance="cp1"}', value: 1}
          - {labels: '{alertname="ControlPlaneAuthorityExpiring",path="ca.crt"}', value: 1}
          - {labels: '{alertname="ControlPlaneEtcdNoQuorum",instance="cp1"}', value: 1}
          - {labels: '{alertname="ControlPlaneEtcdMemberDown",member="cp2"}', value: 1}
          - {labels: '{alertname="ControlPlaneEtcdNearQuota",member="cp2"}', value: 1}
          - {labels: '{alertname="ControlPlaneEtcdAlarm"}', value: 1}
          - {labels: '{alertname="ControlPlaneFault",instance="cp1"}', value: 1}
  - name: silence fires too
    interval: 1m
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples: []
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ControlPlaneMetricsAbsent"}', value: 1}
      - expr: *firing
        eval_time: 27h
        exp_samples:
          - {labels: '{alertname="ControlPlaneMetricsAbsent"}', value: 1}
          - {labels: '{alertname="ControlPlaneBackupAbsent"}', value: 1}
          - {labels: '{alertname="ControlPlaneDrillAbsent"}', value: 1}
  - name: failures, components, disks and differing hosts fire their alerts
    interval: 1m
    input_series:
      - {series: 'controlplane_agent_last_backup_failed{instance="cp1"}', values: 1x30}
      - {series: 'controlplane_agent_last_drill_failed{instance="cp1"}', values: 1x30}
      - {series: 'controlplane_agent_component_healthy{instance="cp1",node="cp2",component="etcd"}', values: 0x30}
      - {series: 'controlplane_agent_component_healthy{instance="cp1",node="cp3",component="etcd"}', values: 1x30}
      - {series: 'controlplane_agent_component_restarts{instance="cp1",node="cp2",component="etcd"}', values: 0+1x30}
      - {series: 'controlplane_agent_component_restarts{instance="cp1",node="cp3",component="etcd"}', values: 9x30}
      - {series: 'controlplane_agent_disk_free_bytes{instance="cp1",node="cp2",path="/a"}', values: 1000x30}
      - {series: 'controlplane_agent_faults_of_kind{instance="cp1",kind="keys-differ"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing",alertname!~".*Absent"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ControlPlaneBackupFailing"}', value: 1}
          - {labels: '{alertname="ControlPlaneDrillFailed"}', value: 1}
          - {labels: '{alertname="ControlPlaneComponentDown",node="cp2"}', value: 1}
          - {labels: '{alertname="ControlPlaneComponentRestarting",node="cp2"}', value: 1}
          - {labels: '{alertname="ControlPlaneDiskLow",node="cp2"}', value: 1}
          - {labels: '{alertname="ControlPlaneHostsDisagree"}', value: 1}
  - name: a stream stands in for hourly backups, a takeover is quiet, and its faults fire
    interval: 1m
    input_series:
      - {series: 'controlplane_agent_last_backup_timestamp_seconds{instance="cp1"}', values: -36000x90}
      - {series: 'controlplane_agent_stream_active{instance="cp1"}', values: 1x10 0 1x48 0x30}
      - {series: 'controlplane_agent_stream_lag_seconds{instance="cp1"}', values: 0x10 12 0x18 60+60x60}
      - {series: 'controlplane_agent_stream_bound_seconds{instance="cp1"}', values: 1x90}
    promql_expr_test:
      - expr: &present count by (alertname) (ALERTS{alertstate="firing",alertname!~".*Absent"})
        eval_time: 12m
        exp_samples: []
      - expr: *present
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ControlPlaneStreamBehind"}', value: 1}
      - expr: *present
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="ControlPlaneBackupOld"}', value: 1}
          - {labels: '{alertname="ControlPlaneStreamBehind"}', value: 1}
          - {labels: '{alertname="ControlPlaneStreamStopped"}', value: 1}
