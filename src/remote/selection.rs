//! Which hosts a command is for.

use anyhow::{Result, ensure};

use crate::{
    base::Usage,
    config::{Config, ListedNode},
};

/// `--limit` and `--skip`: names of entries, or the words for a role.
#[derive(Clone, Default)]
pub struct Selection {
    pub limit: Vec<String>,
    pub skip: Vec<String>,
}

fn is_named(node: &ListedNode, word: &str) -> bool {
    word.eq_ignore_ascii_case(&node.key) || word.strip_suffix('s').unwrap_or(word) == node.role.to_string()
}

impl Selection {
    pub fn check(&self, config: &Config) -> Result<()> {
        for word in self.limit.iter().chain(&self.skip) {
            let remedy = "name entries of `nodes`, or `workers` or `control-planes`";
            ensure!(
                config.nodes().iter().any(|node| is_named(node, word)),
                Usage(format!("no host is `{word}`; {remedy}"))
            );
        }
        ensure!(config.nodes().iter().any(|node| self.has(node)), Usage("--limit and --skip leave no host".into()));
        Ok(())
    }

    pub fn is_all(&self) -> bool {
        self.limit.is_empty() && self.skip.is_empty()
    }

    pub fn has(&self, node: &ListedNode) -> bool {
        let is_among = |words: &[String]| words.iter().any(|word| is_named(node, word));
        (self.limit.is_empty() || is_among(&self.limit)) && !is_among(&self.skip)
    }
}
