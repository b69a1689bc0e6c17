{{- if .Values.debug.enabled }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "agent.metadata" (list $ "debug") | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "agent.selector" (list $ "debug") | nindent 6 }}
  template: {{- include "agent.pod" (dict "root" $ "component" "debug" "command" (list "sleep" "infinity") "access" "full" "repository" true "node" .Values.debug.node) | nindent 4 }}
{{- end }}
