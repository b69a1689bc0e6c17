# Lets people log in with the tokens of an OpenID Connect issuer. Add this to the config, and run `agent upgrade`.
# A person is then `oidc:EMAIL`, in the groups `oidc:GROUP`, and has no rights until you bind a role:
#   kubectl create clusterrolebinding oidc-admins --clusterrole cluster-admin --group oidc:admins
clusterName: prod
endpoint: api.example.org:6443

apiServer:
  extraArgs:
    authentication-config: /etc/kubernetes/apiserver/authentication.yaml

roles:
  controlPlane:
    files:
      /etc/kubernetes/apiserver/authentication.yaml:
        # For an issuer with a private CA, add that CA's PEM under `issuer` as `certificateAuthority`.
        content: |
          apiVersion: apiserver.config.k8s.io/v1beta1
          kind: AuthenticationConfiguration
          jwt:
            - issuer:
                url: https://login.example.org
                audiences: [kubernetes]
              claimMappings:
                username: {claim: email, prefix: "oidc:"}
                groups: {claim: groups, prefix: "oidc:"}
