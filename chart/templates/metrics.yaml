{{- define "agent.metrics" -}}
case $HOST_IP in *:*) HOST_IP="[$HOST_IP]" ;; esac
exec agent metrics --listen "$HOST_IP:{{ .Values.metrics.port }}"
{{- end }}

{{- if .Values.metrics.enabled }}
---
{{ include "agent.daemonSet" (dict "root" $ "component" "metrics" "command" (list "sh" "-c" (include "agent.metrics" .)) "access" "credentials" "port" .Values.metrics.port) }}
{{- end }}

{{- $metadata := include "agent.metadata" (list $ "metrics") | fromYaml | merge (dict "labels" (deepCopy .Values.metrics.labels)) }}

{{- if .Values.metrics.podMonitor }}
{{- if not .Values.metrics.enabled }}
{{- fail "metrics.podMonitor has no pods to scrape; set metrics.enabled too" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "agent.selector" (list $ "metrics") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 1m
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}

{{- if .Values.metrics.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec: {{- .Files.Get "alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
