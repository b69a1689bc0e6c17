//! `agent`: bootstraps, joins, upgrades, backs up and restores kubeadm control planes.

mod backup;
mod config;
mod etcd;
mod host;
mod kubeadm;
mod pki;

fn main() {}
