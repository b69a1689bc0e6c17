{{- /* A DaemonSet follows the hosts as they come and go, which a CronJob cannot. A failure shows as a restart. */}}
{{- define "agent.renewal" -}}
trap 'kill $!; wait; exit' TERM
while agent certs renew & wait $!; do sleep 12h & wait $!; done
exit 1
{{- end }}

{{- if .Values.renewal.enabled }}
---
{{ include "agent.daemonSet" (dict "root" $ "component" "renewal" "command" (list "sh" "-c" (include "agent.renewal" .)) "access" "full") }}
{{- end }}

{{- if .Values.approver.enabled }}
---
{{ include "agent.daemonSet" (dict "root" $ "component" "approver" "command" (list "agent" "certs" "approve" "--watch") "access" "credentials") }}
{{- end }}
