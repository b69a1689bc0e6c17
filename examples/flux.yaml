# Flux from a git repository, with a deploy key and a SOPS key. docs/outside-proof.md says which parts have run.
# Its values' keys were checked against the two charts at these versions. Put a network add-on ahead of these entries.
clusterName: prod
kubernetesVersion: v1.37.2
endpoint: api.example.org:6443

addons:
  - name: flux
    namespace: flux-system
    helm:
      chart: flux2
      repository: https://fluxcd-community.github.io/helm-charts
      version: 2.18.3
      values:
        clusterDomain: ${dnsDomain}
        # At bootstrap the only node is a control plane.
        cli: &on-control-plane
          tolerations: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
        sourceController: *on-control-plane
        kustomizeController: *on-control-plane
        helmController: *on-control-plane
        notificationController: *on-control-plane
        imageAutomationController: {create: false}
        imageReflectionController: {create: false}

  - name: deploy-key
    namespace: flux-system
    secret:
      files:
        identity: /etc/kubernetes/flux/identity
        identity.pub: /etc/kubernetes/flux/identity.pub
        known_hosts: /etc/kubernetes/flux/known_hosts

  - name: sops-key
    namespace: flux-system
    secret:
      files:
        # Flux knows an age key by this ending.
        sops.agekey: /etc/kubernetes/flux/sops.agekey

  - name: fleet
    namespace: flux-system
    helm:
      chart: flux2-sync
      repository: https://fluxcd-community.github.io/helm-charts
      version: 1.14.5
      values:
        gitRepository:
          spec:
            url: ssh://git@git.example.org/platform/fleet.git
            ref: {branch: main}
            secretRef: {name: deploy-key}
        kustomization:
          spec:
            path: ./clusters/${clusterName}
            prune: true
            decryption:
              provider: sops
              secretRef: {name: sops-key}

  - name: fleet-fetched
    namespace: flux-system
    wait: {kind: GitRepository, name: fleet}
