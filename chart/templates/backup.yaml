{{- range $component, $command := dict "backup" (list "agent" "backup") "drill" (list "agent" "backup" "verify") }}
{{- $job := get $.Values $component }}
{{- if $job.enabled }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "agent.metadata" (list $ $component) | nindent 2 }}
spec:
  schedule: {{ trim $job.schedule | quote }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    metadata:
      labels: {{- include "agent.labels" (list $ $component) | nindent 8 }}
    spec:
      backoffLimit: 2
      {{- /* A run that hangs, or is stuck on a dead host, would hold off all later ones. */}}
      activeDeadlineSeconds: 3300
      template: {{- include "agent.pod" (dict "root" $ "component" $component "command" $command "access" "read" "repository" true "once" true) | nindent 8 }}
{{- end }}
{{- end }}
