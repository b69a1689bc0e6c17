//! The command line for the host, from the one that was parsed here. So a new option travels with no code of its own.

use std::{
    any::TypeId,
    ffi::OsStr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, parser::ValueSource};

use crate::{base::Usage, cli::args::Cli, ops::forward::Files};

/// The IDs of the options that say how to reach the host, and what to lend it.
const ONLY_HERE: [&str; 6] = ["config", "on", "here", "ssh_config", "host_root", "lent_secrets"];
/// The IDs of the options that name a file to write. Every other path is a file or a folder to read.
const OUTPUTS: [&str; 2] = ["out", "textfile"];

pub fn for_host(matches: &ArgMatches, files: &mut Files) -> Result<Vec<String>> {
    let root = Cli::command();
    let (mut command, mut matches, mut words) = (&root, matches, Vec::new());
    loop {
        let is_given = |argument: &&Arg| {
            let id = argument.get_id().as_str();
            !ONLY_HERE.contains(&id) && matches.value_source(id) == Some(ValueSource::CommandLine)
        };
        let (plain, options): (Vec<_>, Vec<_>) =
            command.get_arguments().filter(is_given).partition(|argument| argument.is_positional());
        for option in options {
            words.extend(option_words(option, matches, files)?);
        }
        for argument in plain {
            let values = values(argument, matches, files)?;
            let needs_dashes = argument.is_last_set() || values.iter().any(|value| value.starts_with('-'));
            words.extend(needs_dashes.then(|| "--".into()).into_iter().chain(values));
        }
        let Some((name, below)) = matches.subcommand() else { return Ok(words) };
        (command, matches) = (command.find_subcommand(name).context("the command is unknown")?, below);
        words.push(name.into());
    }
}

fn name_of(argument: &Arg) -> String {
    let short = argument.get_short().map(|short| format!("-{short}"));
    argument.get_long().map(|long| format!("--{long}")).or(short).unwrap_or(argument.get_id().to_string())
}

fn option_words(option: &Arg, matches: &ArgMatches, files: &mut Files) -> Result<Vec<String>> {
    let name = name_of(option);
    Ok(match option.get_action() {
        ArgAction::Count => vec![name; matches.get_count(option.get_id().as_str()).into()],
        action if action.takes_values() => {
            values(option, matches, files)?.iter().map(|value| format!("{name}={value}")).collect()
        }
        _ => vec![name],
    })
}

fn values(argument: &Arg, matches: &ArgMatches, files: &mut Files) -> Result<Vec<String>> {
    let (id, is_path) = (argument.get_id().as_str(), argument.get_value_parser().type_id() == TypeId::of::<PathBuf>());
    let for_host = |value: &OsStr| match is_path {
        true if OUTPUTS.contains(&id) => files.expect(Path::new(value)),
        true => files.send(Path::new(value)),
        false => Ok(value.to_str().context("it is not UTF-8")?.to_owned()),
    };
    // Without the value: somebody may have pasted a secret in place of its file's name.
    let what = if is_path { "the file given as" } else { "the value of" };
    let values = matches.get_raw(id).into_iter().flatten().map(for_host).collect::<Result<_>>();
    values.with_context(|| Usage(format!("cannot use {what} {}", name_of(argument))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forwarded(line: &str) -> Result<String> {
        let matches = Cli::command().get_matches_from(shlex::split(&format!("agent {line}")).unwrap());
        Ok(for_host(&matches, &mut Files::new("/run/x"))?.join(" "))
    }

    #[test]
    fn the_host_gets_what_was_typed_with_its_own_paths_for_files() {
        let here = tempfile::tempdir().unwrap();
        std::fs::write(here.path().join("f"), "x").unwrap();
        for (typed, expected) in [
            ("--config c --ssh-config s status --on cp1", "status"),
            ("restore -yvv --at '10m ago' -o json", "--output=json --yes --verbose --verbose restore --at=10m ago"),
            ("restore --rehearse --secret /p=f", "restore --rehearse"),
            ("kubeconfig --group a --group=-b", "kubeconfig --group=a --group=-b"),
            ("history show cm a -n shop --revision 5", "history show --namespace=shop --at=5 cm a"),
            ("debug_shell -- ls -l", "debug-shell -- ls -l"),
            ("support-bundle --out HERE/b", "support-bundle --out=/run/x/000"),
            ("rotate ca --from HERE", "rotate --from=/run/x/000 ca"),
            ("join --ticket HERE/f", "join --ticket=/run/x/000"),
        ] {
            assert_eq!(forwarded(&typed.replace("HERE", here.path().to_str().unwrap())).unwrap(), expected);
        }
        let error = forwarded("join --ticket hunter2").unwrap_err();
        assert!(error.is::<Usage>() && !format!("{error:#}").contains("hunter2"), "{error:#}");
    }

    /// An output that was taken for an input would fail, since the file does not exist yet.
    #[test]
    fn every_path_that_can_travel_is_known_as_an_input_or_an_output() {
        const INPUTS: [&str; 5] =
            ["ticket", "from", "new_password_file", "from_password_file", "from_environment_file"];
        const STAYING: [&str; 7] = ["apply", "bundle", "render", "config", "mirror", "dismantle", "remote"];
        fn check(command: &clap::Command) {
            for command in command.get_subcommands().filter(|command| !STAYING.contains(&command.get_name())) {
                let is_path = |argument: &&Arg| argument.get_value_parser().type_id() == TypeId::of::<PathBuf>();
                for id in command.get_arguments().filter(is_path).map(|argument| argument.get_id().as_str()) {
                    assert!(INPUTS.contains(&id) || OUTPUTS.contains(&id), "{command}: {id}");
                }
                check(command);
            }
        }
        check(&Cli::command());
    }
}
