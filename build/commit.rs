//! Gives `agent --version` the commit. Where the source is no git checkout, `AGENT_COMMIT` names it.

use std::{env, path::Path, process::Command};

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn commit_of_checkout() -> Option<String> {
    // A copy of the source may lie inside another project's checkout.
    if !Path::new(".git").exists() {
        return None;
    }
    let changing = ["HEAD", "logs/HEAD"].into_iter().filter_map(|name| git(&["rev-parse", "--git-path", name]));
    changing.filter(|path| Path::new(path).exists()).for_each(|path| println!("cargo::rerun-if-changed={path}"));
    git(&["rev-parse", "--short", "HEAD"])
}

fn main() {
    println!("cargo::rerun-if-env-changed=AGENT_COMMIT");
    let commit = env::var("AGENT_COMMIT").ok().filter(|it| !it.is_empty()).or_else(commit_of_checkout);
    println!("cargo::rustc-env=COMMIT={}", commit.as_deref().unwrap_or("unknown commit"));
}
