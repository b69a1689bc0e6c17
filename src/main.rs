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
    // Operations run on this thread, which outlives their children; the workers keep connections and leases alive.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let code = runtime.block_on(cli::main());
    // After a signal, a download or a new key is not worth waiting for.
    runtime.shutdown_background();
    Ok(code)
}
