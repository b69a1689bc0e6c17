{{/* Short enough for a suffix within a CronJob's 52 characters. */}}
{{- define "agent.name" -}}
{{ .Release.Name | trunc 43 | trimAll "-." }}
{{- end }}

{{/* These take a list of the root context and the component. */}}
{{- define "agent.selector" -}}
app.kubernetes.io/name: controlplane-agent
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "agent.labels" -}}
{{ include "agent.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "agent.metadata" -}}
name: {{ include "agent.name" (first .) }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "agent.labels" . | nindent 2 }}
{{- end }}

{{/*
CRI-O starts no pod with a recursive read-only mount of the folder that holds its own storage. This is empty also where
Helm cannot ask the cluster.
*/}}
{{- define "agent.hasOnlyContainerd" -}}
{{- $runtimes := list -}}
{{- range (lookup "v1" "Node" "" "").items -}}
{{- $runtimes = append $runtimes (dig "status" "nodeInfo" "containerRuntimeVersion" "" . | splitList ":" | first) -}}
{{- end -}}
{{- if eq (uniq $runtimes | join ",") "containerd" }}true{{ end -}}
{{- end }}

{{/*
A pod template. It takes a dict:
  root, component, command
  access      credentials: reads the agent's own folders; read: reads the host; full: privileged
  repository  whether it gets the repository's variables
  once        whether it is a Job's
  node        the Node to run on, if not any of the control plane
  config      a Secret to mount at /config
  port        where it serves metrics
*/}}
{{- define "agent.pod" -}}
{{- $values := .root.Values -}}
{{- $folders := dict "kubernetes" "/etc/kubernetes" "kubelet-pki" "/var/lib/kubelet/pki" "state" "/var/lib/controlplane-agent" -}}
{{- $writable := and (has .component (list "backup" "serve")) $values.repository.hostPath -}}
metadata:
  labels: {{- include "agent.labels" (list .root .component) | nindent 4 }}
spec:
  {{- if .node }}
  nodeName: {{ .node | quote }}
  {{- else }}
  nodeSelector: {node-role.kubernetes.io/control-plane: ""}
  {{- end }}
  {{- if or .node (has .component (list "renewal" "approver" "metrics" "serve")) }}
  tolerations: [{operator: Exists}]
  {{- else }}
  {{- /* Any host will do, so not one that is unreachable. One whose network plugin is down is fine. */}}
  tolerations:
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}
    - {key: node.kubernetes.io/not-ready, operator: Exists}
    {{- with $values.tolerations }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- end }}
  restartPolicy: {{ if .once }}Never{{ else }}Always{{ end }}
  priorityClassName: system-cluster-critical
  automountServiceAccountToken: false
  enableServiceLinks: false
  hostNetwork: true
  dnsPolicy: Default
  {{- if eq .access "full" }}
  hostPID: true
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  containers:
    - name: agent
      image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command: {{ toJson .command }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources: {{ toJson $values.resources }}
      {{- if .port }}
      env:
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
      {{- else if and .repository $values.repository.existingSecret }}
      {{- $secret := quote $values.repository.existingSecret }}
      env:
        - {name: RESTIC_REPOSITORY, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: repository}}}
        - {name: RESTIC_PASSWORD, valueFrom: {secretKeyRef: {name: {{ $secret }}, key: password}}}
      {{- end }}
      {{- with and .repository $values.repository.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      {{- with .port }}
      ports: [{name: metrics, containerPort: {{ . }}}]
      readinessProbe: {tcpSocket: {port: metrics}, periodSeconds: 5}
      {{- end }}
      securityContext:
        {{- if eq .access "full" }}
        privileged: true
        {{- else }}
        {{- /* The keys are root's, and labelled as the host's where SELinux is on. */}}
        runAsUser: 0
        seLinuxOptions: {type: spc_t}
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        seccompProfile: {type: RuntimeDefault}
        capabilities:
          drop: [ALL]
          {{- with and (eq .access "read") $values.repository.capabilities }}
          add: {{ toJson . }}
          {{- end }}
        {{- end }}
      volumeMounts:
        {{- if eq .access "full" }}
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
        {{- else if eq .access "read" }}
        - name: host
          mountPath: /host
          readOnly: true
          {{- if include "agent.hasOnlyContainerd" . }}
          recursiveReadOnly: IfPossible
          {{- end }}
        - {name: staging, mountPath: /tmp}
        {{- else }}
        {{- range $name, $path := $folders }}
        - {name: {{ $name }}, mountPath: /host{{ $path }}, readOnly: true}
        {{- end }}
        {{- end }}
        {{- with $writable }}
        - {name: repository, mountPath: {{ print "/host" . | clean | quote }}}
        {{- end }}
        {{- if .config }}
        - {name: config, mountPath: /config, readOnly: true}
        {{- end }}
  volumes:
    {{- if eq .access "credentials" }}
    {{- range $name, $path := $folders }}
    - {name: {{ $name }}, hostPath: {path: {{ $path }}, type: Directory}}
    {{- end }}
    {{- else }}
    - {name: host, hostPath: {path: /, type: Directory}}
    {{- end }}
    {{- if eq .access "read" }}
    - {name: staging, emptyDir: {}}
    {{- end }}
    {{- with $writable }}
    - {name: repository, hostPath: {path: {{ quote . }}, type: Directory}}
    {{- end }}
    {{- with .config }}
    - {name: config, secret: {secretName: {{ . }}, defaultMode: 256}}
    {{- end }}
{{- end }}

{{/* That pod on every control-plane host. It takes the same dict. */}}
{{- define "agent.daemonSet" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "agent.metadata" (list .root .component) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "agent.selector" (list .root .component) | nindent 6 }}
  template: {{- include "agent.pod" . | nindent 4 }}
{{- end }}
