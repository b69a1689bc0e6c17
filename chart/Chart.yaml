apiVersion: v2
name: controlplane-agent
description: Backups, restore drills, certificate renewal, metrics and upgrades for kubeadm control planes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.31.0-0"
