{{- /* `helm upgrade --reuse-values` can bring values that lack this key. */}}
{{- if (.Values.serve).enabled }}
{{ include "agent.daemonSet" (dict "root" $ "component" "serve" "command" (list "agent" "serve") "access" "read" "repository" true) }}
{{- end }}
