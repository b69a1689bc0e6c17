{{- /*
One Job for each host, bound to it by name. They are hooks, so Helm runs them in turn, stops at the first failure, and
talks to the cluster only between them, when every API server is up; its watch on a Job survives a lost connection.
*/}}
{{- if .Values.upgrade.config }}

{{- $found := list }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if hasKey (.metadata.labels | default dict) "node-role.kubernetes.io/control-plane" }}
{{- $found = append $found .metadata.name }}
{{- end }}
{{- end }}
{{- $nodes := .Values.upgrade.nodes | default (sortAlpha $found) }}
{{- if not $nodes }}
{{- fail "Helm sees no control-plane Node to upgrade; use --dry-run=server, or list them all in upgrade.nodes" }}
{{- end }}
{{- if and $found (ne (sortAlpha $found | toJson) (sortAlpha $nodes | toJson)) }}
{{- fail (printf "upgrade.nodes has %s, but the control-plane Nodes are %s; list them all, or none" (join ", " $nodes) (join ", " $found)) }}
{{- end }}

{{- $secret := printf "%s-upgrade" (include "agent.name" $) }}
{{- $command := list "agent" "upgrade" "--config" "/config/agent.yaml" }}
{{- if .Values.upgrade.drain }}{{ $command = append $command "--drain" }}{{ end }}
{{- if .Values.upgrade.overwriteEdits }}{{ $command = append $command "--yes" }}{{ end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "agent.metadata" (list $ "upgrade") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
data:
  agent.yaml: {{ b64enc .Values.upgrade.config | quote }}

{{- range $index, $node := $nodes }}
{{- $name := printf "%s-%s" $secret $node }}
{{- if gt (len $name) 63 }}
{{- $name = printf "%s-%s" (trunc 54 $name | trimAll "-.") (sha256sum $node | trunc 8) }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "agent.labels" (list $ "upgrade") | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ add1 $index | quote }}
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  {{- /* Or a host that is off now would upgrade by surprise when it returns. */}}
  activeDeadlineSeconds: 3600
  ttlSecondsAfterFinished: 604800
  template: {{- include "agent.pod" (dict "root" $ "component" "upgrade" "command" $command "access" "full" "repository" true "once" true "node" $node "config" $secret) | nindent 4 }}
{{- end }}
{{- end }}
