# One object of each kind that neither a new cluster nor shop.py has. None of them has any effect.
apiVersion: v1
kind: List
items:
- {apiVersion: v1, kind: LimitRange, metadata: &shown {name: x, namespace: shown}, spec: {limits: [{type: Pod, max: {cpu: 1500m}}]}}
- {apiVersion: v1, kind: ResourceQuota, metadata: *shown, spec: {hard: {requests.storage: 1.5Gi}}}
- apiVersion: v1
  kind: PodTemplate
  metadata: *shown
  template: &template
    metadata: {labels: {app: x}}
    spec: {restartPolicy: Always, containers: [{name: main, image: none, readinessProbe: {httpGet: {port: http}}}]}
- {apiVersion: v1, kind: ReplicationController, metadata: *shown, spec: {replicas: 0, template: *template}}
- {apiVersion: v1, kind: ConfigMap, metadata: *shown, data: {"yes": "no", time: "1:30", "null": "~", text: " a\n\tb: é \n", date: "2026-01-01"}, binaryData: {bytes: /wAB}}
- {apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: *shown, spec: {renewTime: "2026-01-01T00:00:00.123456Z"}}
- apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  metadata: *shown
  spec: {maxReplicas: 2, scaleTargetRef: {apiVersion: v1, kind: ReplicationController, name: x}, behavior: {scaleUp: {selectPolicy: Min}}}
- apiVersion: batch/v1
  kind: CronJob
  metadata: *shown
  spec: {suspend: true, schedule: "* * * * *", jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}}}
- {apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: *shown, spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}}
- {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: *shown, spec: {podSelector: {}}}
- {apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: *shown, spec: {minAvailable: 50%, selector: {matchLabels: {app: x}}}}
- {apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: *shown, storageClassName: x, capacity: 1Ti}
- {apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: &x {name: x}, spec: {controller: lab.test/x}}
- {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: *x, handler: x}
- {apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: *x, provisioner: lab.test/x}
- {apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: *x, spec: {}}
- {apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: *x, spec: {attacher: x, nodeName: x, source: {persistentVolumeName: x}}}
- {apiVersion: admissionregistration.k8s.io/v1, kind: MutatingWebhookConfiguration, metadata: *x}
- {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: *x}
- {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: *x, spec: {policyName: none, validationActions: [Audit]}}
- apiVersion: admissionregistration.k8s.io/v1
  kind: ValidatingAdmissionPolicy
  metadata: *x
  spec:
    matchConstraints: {resourceRules: [{apiGroups: [lab.test], apiVersions: [v1], resources: [none], operations: [CREATE]}]}
    validations: [{expression: "true"}]
