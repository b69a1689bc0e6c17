//! `agent --help`, with the commands grouped by task.

use clap::{Command, CommandFactory};

use super::args::Cli;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Build and change the cluster", &["apply", "reboot", "addons", "bundle", "config", "render", "destroy"]),
    ("See how it is", &["status", "log", "jobs", "top", "metrics", "debug-shell", "support-bundle"]),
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
