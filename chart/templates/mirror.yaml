{{- /* `helm upgrade --reuse-values` from version 0.1.0 has no such key. */}}
{{- $mirror := .Values.mirror | default dict }}
{{- if $mirror.enabled }}
{{- if not (and $mirror.from (or $mirror.to $mirror.existingClaim)) }}
{{- fail "the mirror needs mirror.from, and mirror.existingClaim or mirror.to" }}
{{- end }}
{{- $own := list "agent" "backup" "mirror" "--host-root=/" (print "--to=" ($mirror.to | default "/mirror/repository")) }}
{{- if $mirror.toSecret }}{{ $own = append $own "--to-environment-file=/secrets/to/environment" }}{{ end }}
{{- $command := concat $own (list (print "--from=" $mirror.from) (print "--keep=" $mirror.keep)) }}
{{- if $mirror.fromSecret }}{{ $command = append $command "--from-environment-file=/secrets/from/environment" }}{{ end }}
{{- if $mirror.passwordSecret }}{{ $command = append $command "--password-file=/secrets/password/password" }}{{ end }}
{{- $secrets := dict "from" $mirror.fromSecret "to" $mirror.toSecret "password" $mirror.passwordSecret }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "agent.metadata" (list . "mirror") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "agent.selector" (list . "mirror") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "agent.labels" (list . "mirror") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: {{ toJson $command }}
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{ toJson .Values.resources }}
          readinessProbe:
            exec: {command: {{ toJson (append $own "--status") }}}
            periodSeconds: 30
            timeoutSeconds: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: staging, mountPath: /tmp}
            {{- if $mirror.existingClaim }}
            - {name: mirror, mountPath: /mirror}
            {{- end }}
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- end }}
      volumes:
        - {name: staging, emptyDir: {}}
        {{- with $mirror.existingClaim }}
        - {name: mirror, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}
        {{- end }}
        {{- end }}
{{- end }}
