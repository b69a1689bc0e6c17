//! A host names the commands to type on a host. This turns them into those to type on the operator's machine.

use std::sync::LazyLock;

use clap::Parser;
use regex::{Captures, Regex};

use super::place::{self, Place};
use crate::{cli::args::Cli, config::Config, node::Options};

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

static COMMAND: LazyLock<Regex> = LazyLock::new(|| pattern(r"`((agent|systemctl|journalctl|rc-service) [^`]+)`"));
static ON_HOST: LazyLock<Regex> = LazyLock::new(|| pattern(r"\bon ([\w.-]*\w)(:|, | and )?"));
static END_OF_CLAUSE: LazyLock<Regex> = LazyLock::new(|| pattern(r"; |\. "));
static ANY_HOST: LazyLock<Regex> = LazyLock::new(|| pattern(r"\b[Oo]n (an?|any|one|another)\b"));
static OTHER_HOSTS: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"\b[Tt]here(\W*$|\W+[^ia])|\b[Oo]n (each|every|all|its|their|that|the (other|control))\b")
});
static JSON_STRING: LazyLock<Regex> = LazyLock::new(|| pattern(r#""(?:[^"\\]|\\.)*""#));

/// Stands where the text means a host that it does not name.
const SOME_HOST: &str = "HOST";

pub struct Remedies {
    listed: Vec<String>,
    /// Those that say which cluster is meant and how to reach it, each after a space.
    options: String,
}

/// The host that a text means a command for.
#[derive(Clone, Copy)]
enum Meant<'a> {
    Speaker,
    Named(&'a str),
    Any,
    Unnamed,
}

impl Remedies {
    pub fn new(config: &Config, options: &Options) -> Self {
        let given = [("--config", &options.config), ("--ssh-config", &options.ssh_config)];
        let option = |(name, path): (&str, &Option<std::path::PathBuf>)| {
            Some(format!(" {name} {}", shlex::try_quote(path.as_ref()?.to_str()?).ok()?))
        };
        let listed = config.nodes().iter().flat_map(|node| [node.key.clone(), node.name.clone()]).collect();
        Self { listed, options: given.into_iter().filter_map(option).collect() }
    }

    /// `speaker` is the host that the text is from.
    pub fn reword(&self, text: &str, speaker: Option<&str>) -> String {
        let reword = |line: &str| {
            let one = |found: &Captures| {
                let span = found.get(0).map_or(0..0, |span| span.range());
                let meant = self.meant(&line[..span.start], &line[span.end..]);
                format!("`{}`", self.for_operator(&found[1], meant, speaker))
            };
            COMMAND.replace_all(line, one).into_owned()
        };
        text.split_inclusive('\n').map(reword).collect()
    }

    /// The words after a command count most, then those before it in its clause, and then the line's `on NAME:`.
    fn meant<'a>(&self, before: &'a str, after: &'a str) -> Meant<'a> {
        let after = END_OF_CLAUSE.split(after).next().unwrap_or_default();
        let clause = END_OF_CLAUSE.split(before).last().unwrap_or_default();
        let label = ON_HOST.captures_iter(before).filter(|found| found.get(2).is_some());
        let label = label.filter_map(|found| self.listed_in(&found)).last();
        self.said_in(after).or(self.said_in(clause)).or(label).unwrap_or(Meant::Speaker)
    }

    fn said_in<'a>(&self, text: &'a str) -> Option<Meant<'a>> {
        let named = ON_HOST.captures_iter(text).find_map(|found| self.listed_in(&found));
        let unnamed = OTHER_HOSTS.is_match(text).then_some(Meant::Unnamed);
        named.or(unnamed).or(ANY_HOST.is_match(text).then_some(Meant::Any))
    }

    /// A list of hosts counts as unnamed, since the command is for each of them.
    fn listed_in<'a>(&self, found: &Captures<'a>) -> Option<Meant<'a>> {
        let name = found.get(1)?.as_str();
        let is_list = found.get(2).is_some_and(|after| after.as_str() != ":");
        self.listed.iter().any(|listed| listed == name).then_some(if is_list {
            Meant::Unnamed
        } else {
            Meant::Named(name)
        })
    }

    fn for_operator(&self, command: &str, meant: Meant, speaker: Option<&str>) -> String {
        let wrapped = format!("agent debug-shell -- {command}");
        let command = if command.starts_with("agent ") { command } else { &wrapped };
        let Some(Ok(Cli { global, command: parsed })) = shlex::split(command).map(Cli::try_parse_from) else {
            return command.into();
        };
        let host = match (place::of(&parsed), meant) {
            (Place::ThisMachine, _) => return command.into(),
            (Place::EveryHost, _) => None,
            _ if global.on.is_some() => None,
            (_, Meant::Named(name)) => Some(name),
            (Place::AnyHost, _) | (Place::OneHost, Meant::Any) => None,
            (_, Meant::Speaker) => Some(speaker.unwrap_or(SOME_HOST)),
            (_, Meant::Any | Meant::Unnamed) => Some(SOME_HOST),
        };
        let (own, others) = command.split_at(command.find(" -- ").unwrap_or(command.len()));
        let options = if global.config.is_some() { "" } else { &self.options };
        format!("{own}{}{options}{others}", host.map(|host| format!(" --on {host}")).unwrap_or_default())
    }
}

/// Changes each string in a line of JSON.
pub fn in_json(line: &str, change: impl Fn(&str) -> String) -> String {
    let one = |found: &Captures| match serde_json::from_str::<String>(&found[0]) {
        Ok(text) => serde_json::Value::from(change(&text)).to_string(),
        Err(_) => found[0].to_owned(),
    };
    JSON_STRING.replace_all(line, one).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn remedies(options: Options) -> Remedies {
        let config = "{clusterName: a, endpoint: a, nodes: {cp1: {}, cp2: {}, cp3: {}}}";
        Remedies::new(&Config::parse("agent.yaml", config.as_bytes()).unwrap(), &options)
    }

    #[test]
    fn a_remedy_names_the_host_that_it_means_and_never_guesses_one() {
        // Each text is from cp1. What is in angle brackets is added.
        for expected in [
            "run `agent up< --on cp1>`",
            "run `agent backup`, then `agent backup verify`",
            "on cp2: run `agent leave< --on cp2>`, then `agent join< --on cp2>`",
            "on cp2: correct that; then run `agent backup< --on cp2>`",
            "correct that, then run `agent upgrade< --on cp3>` on cp3",
            "run `agent up< --on HOST>` on its host; if it is permanently lost, `agent etcd remove cp2`",
            "let `agent join< --on HOST>` finish there, or run it again",
            "use `agent join< --on cp1>` here; or first run `agent stop --lose-quorum< --on HOST>` there",
            "on cp2, cp3: run `agent stop --lose-quorum< --on HOST>` on all, then `agent join< --on HOST>` on each",
            "on cp2, cp3: keep a copy, then run `agent certs renew --all< --on HOST>`",
            "if they are lost, `agent etcd recover< --on HOST>` on a survivor",
            "run `agent ticket` on a control-plane host",
            "There keep a copy of it, then run `agent certs renew< --on HOST>`",
            "there is no data, so run `agent restore< --on cp1>`",
            "run `agent status< --on HOST>` there",
            "run `agent debug-shell< --on cp1> -- restic check`",
            "run `<agent debug-shell --on cp1 -- >systemctl start containerd`, then `agent up< --on cp1>`",
            "`agent apply`, `agent config check`, `agent up --on cp2`, `agent no such` and `kubectl get nodes`",
        ] {
            let text = pattern("<[^>]*>").replace_all(expected, "");
            assert_eq!(remedies(Options::default()).reword(&text, Some("cp1")), expected.replace(['<', '>'], ""));
        }
    }

    #[test]
    fn a_remedy_is_for_the_config_that_was_named_and_json_stays_json() {
        let remedies = remedies(Options { config: Some("it's.yaml".into()), ..Options::default() });
        let line = r#"{"error": "on cp2: `agent up`\nrun `agent reset`", "code": 3}"#;
        let json: serde_json::Value =
            serde_json::from_str(&in_json(line, |it| remedies.reword(it, Some("cp1")))).unwrap();
        let expected =
            "on cp2: `agent up --on cp2 --config \"it's.yaml\"`\nrun `agent reset --on cp1 --config \"it's.yaml\"`";
        assert_eq!(json["error"], expected);
    }
}
