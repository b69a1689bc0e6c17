# The agent with the programs that it runs, for amd64 and arm64. docs/deploying.md explains the arguments.
ARG BASE_IMAGE=docker.io/library/debian:13-slim
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
# `source` compiles this checkout; `download` takes AGENT_URL.
ARG AGENT_FROM=source

FROM ${BASE_IMAGE} AS base
# A base that has these already needs no package mirror. restic's sftp backend runs ssh.
RUN set -eu; packages="bash bzip2 ca-certificates curl jq openssh-client util-linux"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
      apt-get update && apt-get install -y --no-install-recommends $packages && rm -rf /var/lib/apt/lists/*; }

FROM ${RUST_IMAGE} AS agent-source
# For `agent --version`.
ARG AGENT_COMMIT
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
COPY build build
COPY examples/systemd examples/systemd
COPY src src
# Static, because the agent copies itself to the host for its approver service, whatever C library that host has.
RUN cargo rustc --locked --release --bin agent -- -C target-feature=+crt-static && \
    install -D target/release/agent /out/agent && rm -r target

FROM base AS agent-download
ARG AGENT_URL
ARG CHECKSUMS=""
COPY scripts/image.d/fetch /usr/local/bin/
RUN fetch "${AGENT_URL:?is needed with AGENT_FROM=download}" "$AGENT_URL.sha256" /tmp/agent && \
    install -D /tmp/agent /out/agent

FROM agent-${AGENT_FROM} AS agent

FROM base AS tools
ARG TARGETARCH
ARG KUBERNETES_VERSION=1.37.2
ARG ETCD_VERSION=3.7.0
# `etcd recover` needs the etcd of the cluster's own minor. These are installed as etcd-3.5 and so on.
ARG OTHER_ETCD_VERSIONS="3.5.32 3.6.11"
ARG HELM_VERSION=3.22.2
ARG RESTIC_VERSION=0.19.1
ARG KUBERNETES_URL=https://dl.k8s.io/release
ARG ETCD_URL=https://github.com/etcd-io/etcd/releases/download
ARG HELM_URL=https://get.helm.sh
ARG RESTIC_URL=https://github.com/restic/restic/releases/download
ARG CHECKSUMS=""
COPY scripts/image.d/fetch /usr/local/bin/
WORKDIR /out
RUN set -eu; arch=${TARGETARCH:-$(dpkg --print-architecture)}; \
    for name in kubeadm kubectl; do \
      url=$KUBERNETES_URL/v${KUBERNETES_VERSION#v}/bin/linux/$arch/$name; \
      fetch "$url" "$url.sha256" $name; \
    done; \
    etcd_release() { \
      release=$ETCD_URL/v${1#v}; name=etcd-v${1#v}-linux-$arch; \
      fetch "$release/$name.tar.gz" "$release/SHA256SUMS" /tmp/etcd.tar.gz; \
    }; \
    for version in $OTHER_ETCD_VERSIONS; do \
      etcd_release "$version"; minor=${version#v}; \
      tar -xzOf /tmp/etcd.tar.gz "$name/etcd" >"etcd-${minor%.*}"; \
    done; \
    etcd_release "$ETCD_VERSION"; \
    tar -xzof /tmp/etcd.tar.gz --strip-components=1 "$name/etcd" "$name/etcdctl" "$name/etcdutl"; \
    url=$HELM_URL/helm-v${HELM_VERSION#v}-linux-$arch.tar.gz; \
    fetch "$url" "$url.sha256sum" /tmp/helm.tar.gz; \
    tar -xzof /tmp/helm.tar.gz --strip-components=1 "linux-$arch/helm"; \
    release=$RESTIC_URL/v${RESTIC_VERSION#v}; \
    fetch "$release/restic_${RESTIC_VERSION#v}_linux_$arch.bz2" "$release/SHA256SUMS" restic.bz2; \
    bunzip2 restic.bz2; \
    chmod 755 ./*

FROM base
COPY --from=tools /out/ /usr/local/bin/
COPY --from=agent /out/ /usr/local/bin/
# A program for another architecture or C library fails here, and not during an outage.
RUN agent --version && kubeadm version -o short && kubectl version --client && helm version --short && \
    restic version && etcd --version && etcdctl version && etcdutl version
LABEL org.opencontainers.image.title=controlplane-agent \
      org.opencontainers.image.description="Bootstraps, joins, upgrades, backs up and restores kubeadm control planes"
ENV HOSTFS=/host
ENTRYPOINT ["agent"]
CMD ["--help"]
