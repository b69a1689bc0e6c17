//! `agent --help`, with the commands grouped by task.

use clap::{Command, CommandFactory};

use super::args::Cli;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Build and change the cluster", &["apply", "reboot", "addons", "bundle", "config", "render", "destroy"]),
    ("Inspect", &["status", "log", "jobs", "top", "metrics", "debug-shell", "support-bundle"]),
    ("Back up and bring back", &["backup", "history", "undelete", "restore"]),
    ("Access and keys", &["kubeconfig", "certs", "rotate"]),
    ("Add one host", &["up", "bootstrap", "join", "ticket", "adopt"]),
    ("Repair or remove one host", &["upgrade", "maintenance", "repair", "etcd", "stop", "leave", "reset"]),
    // With every command that is in no group above.
    ("Other", &[]),
];

fn group_of(name: &str) -> usize {
    GROUPS.iter().position(|(_, names)| names.contains(&name)).unwrap_or(GROUPS.len() - 1)
}

/// clap has no headings for subcommands, so the list is part of the template.
pub fn command() -> Command {
    let root = Cli::command();
    let header = *root.get_styles().get_header();
    let literal = *root.get_styles().get_literal();
    let mut list = String::new();
    for (index, (title, names)) in GROUPS.iter().enumerate() {
        let is_listed = |command: &&Command| !command.is_hide_set() && group_of(command.get_name()) == index;
        let mut commands = Vec::from_iter(root.get_subcommands().filter(is_listed));
        commands.sort_by_key(|command| names.iter().position(|name| *name == command.get_name()));
        list += &format!("{header}{title}:{header:#}\n");
        for command in commands {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            list += &format!("  {literal}{:<16}{literal:#}{about}\n", command.get_name());
        }
        list += "\n";
    }
    let options = format!("{header}Options of every command:{header:#}\n{{options}}");
    root.help_template(format!("{{about-with-newline}}\n{{usage-heading}} {{usage}}\n\n{list}{options}{{after-help}}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The help of a command and of all below it, without the options that every command has.
    fn reference(path: &str, command: &Command) -> String {
        let own = command.clone().bin_name(path).disable_help_flag(true).disable_help_subcommand(true);
        let mut text = section(path, own);
        for below in command.get_subcommands().filter(|it| !it.is_hide_set()) {
            text += &reference(&format!("{path} {}", below.get_name()), below);
        }
        text
    }

    fn section(title: &str, command: Command) -> String {
        let help = command.term_width(110).render_help().to_string();
        let lines = Vec::from_iter(help.trim_end().lines().map(str::trim_end));
        format!("\n## {title}\n\n```text\n{}\n```\n", lines.join("\n"))
    }

    #[test]
    fn the_reference_is_the_help() {
        let mut page = String::from(
            "# Command reference\n\nThis page is generated from `--help`, by `UPDATE=1 cargo test the_reference`.\n\
             [Command line](commands.md) has exit codes, JSON and ports.\n",
        );
        page += &section("agent", command());
        for command in Cli::command().get_subcommands().filter(|it| !it.is_hide_set()) {
            page += &reference(&format!("agent {}", command.get_name()), command);
        }
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cli.md");
        if std::env::var_os("UPDATE").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(std::fs::read_to_string(path).unwrap() == page, "run `UPDATE=1 cargo test the_reference`");
    }

    #[test]
    fn the_help_has_each_command_once_and_under_its_task() {
        let help = command().render_help().to_string();
        for command in Cli::command().get_subcommands() {
            let lines = help.lines().filter(|line| line.starts_with(&format!("  {} ", command.get_name()))).count();
            assert_eq!(lines, usize::from(!command.is_hide_set()), "{command}");
        }
        let at = |text: &str| help.find(text).unwrap_or_else(|| panic!("no {text} in {help}"));
        assert!(at("Back up and") < at("  restore ") && at("  restore ") < at("Access and keys"));
        assert!(at("Other:") < at("  completions ") && at("  completions ") < at("--on <HOST>"));
    }
}
