//! `agent`: bootstraps, joins, upgrades, backs up and restores kubeadm control planes.

mod addons;
mod archive;
mod backup;
mod base;
mod cli;
mod cluster;
mod config;
mod driver;
mod etcd;
mod fleet;
#[cfg(test)]
mod fuzz;
mod health;
mod host;
mod kubeadm;
#[cfg(test)]
mod layout;
mod node;
mod ops;
mod pki;
mod rehearsal;
#[cfg(test)]
mod released;
mod remote;
mod services;
#[cfg(test)]
mod sim;
mod steps;
mod supply;

fn main() -> std::io::Result<std::process::ExitCode> {
    host::name_service::use_only_files_and_dns();
    cli::main()
}
