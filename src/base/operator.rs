//! Who is at work on a host from another machine.

use nix::unistd;

/// Everything that runs on a host over SSH gets this variable, with the value of [`name`].
pub const VARIABLE: &str = "AGENT_OPERATOR";

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// This process's user and machine, as in `alice@laptop`.
pub fn name() -> String {
    let account = || unistd::User::from_uid(unistd::getuid()).ok().flatten().map(|user| user.name);
    let user = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(variable).or_else(account);
    let machine = unistd::gethostname().unwrap_or_default();
    format!("{}@{}", user.unwrap_or_else(|| unistd::getuid().to_string()), machine.display())
        .replace(char::is_control, "")
}

/// `None` unless another machine's agent has started this process.
pub fn remote() -> Option<String> {
    variable(VARIABLE)
}
