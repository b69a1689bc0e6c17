//! The variables that tell restic where the repository is and how to open it.
//!
//! The config wins over its environment file, and that over the agent's own environment. Paths in the first two are
//! the host's; paths in the agent's environment are as this process sees them, as they would be for restic.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    os::unix::ffi::OsStringExt,
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    base::secrets,
    config::{Backup, Password},
    host::{Host, process::Run},
};

const REPOSITORY: &str = "RESTIC_REPOSITORY";
const REPOSITORY_FILE: &str = "RESTIC_REPOSITORY_FILE";
const PASSWORD: &str = "RESTIC_PASSWORD";
const PASSWORD_FILE: &str = "RESTIC_PASSWORD_FILE";
const PASSWORDS: [&str; 3] = [PASSWORD, PASSWORD_FILE, "RESTIC_PASSWORD_COMMAND"];
/// The variables that say which repository is opened, and with which password.
pub(super) const OPENING: [&str; 5] = [REPOSITORY, PASSWORDS[0], PASSWORDS[1], PASSWORDS[2], "RESTIC_KEY_HINT"];
const PASSWORD_COMMAND_LIMIT: Duration = Duration::from_secs(60);

const PASSED_PREFIXES: &[&str] =
    &["RESTIC_", "AWS_", "MINIO_", "AZURE_", "B2_", "GOOGLE_", "OS_", "ST_", "RCLONE_", "SSL_CERT_"];
const PASSED_NAMES: &[&str] = &[
    "PATH",
    "HOME",
    "TMPDIR",
    "SSH_AUTH_SOCK",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "GOMAXPROCS",
    "GOGC",
    "SWIFT_DEFAULT_CONTAINER_POLICY",
];
/// Variables that hold a path, besides those that end in `_FILE`.
const PATH_NAMES: &[&str] =
    &["RESTIC_TLS_CLIENT_CERT", "RESTIC_CACHE_DIR", "GOOGLE_APPLICATION_CREDENTIALS", "RCLONE_CONFIG"];
/// Variables that hold a list of paths, each with its separator.
const PATH_LISTS: [(&str, &str); 2] = [("RESTIC_CACERT", ","), ("SSL_CERT_DIR", ":")];

#[derive(Debug, thiserror::Error)]
#[error("the backup repository has no password; set backup.passwordFile, backup.passwordCommand or {PASSWORD}")]
pub struct NoPassword;

type Variables = BTreeMap<String, OsString>;

#[derive(Clone)]
pub(super) struct Environment {
    pub variables: Variables,
    /// As the user wrote it, credentials included.
    pub location: String,
    /// Where this process finds a repository that is a folder.
    pub folder: Option<PathBuf>,
}

impl Environment {
    /// `None` when nothing names a repository.
    pub async fn resolve(
        host: &Host,
        config: Option<&Backup>,
        inherited: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Option<Self>> {
        let environment = Self::resolve_blind(host, config, inherited).await?;
        ensure!(environment.as_ref().is_none_or(Self::has_password), NoPassword);
        Ok(environment)
    }

    /// The same, with or without a password.
    pub async fn resolve_blind(
        host: &Host,
        config: Option<&Backup>,
        inherited: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Option<Self>> {
        let mut variables = passed_through(inherited)?;
        let given = config.into_iter().flat_map(|config| &config.variables);
        override_with(&mut variables, given.map(|(name, value)| (name.clone(), value.0.clone().into())).collect());
        if let Some(path) = config.and_then(|config| config.environment_file.as_ref()) {
            let from_file = read_file(host, path).with_context(|| format!("cannot use {}", path.display()))?;
            override_with(&mut variables, from_file);
        }

        let configured = config.map(|config| config.repository.trim()).filter(|location| !location.is_empty());
        let location = match (configured, variables.remove(REPOSITORY), variables.remove(REPOSITORY_FILE)) {
            (Some(location), ..) => location.to_owned(),
            (None, Some(_), Some(_)) => bail!("both {REPOSITORY} and {REPOSITORY_FILE} are set; unset one"),
            (None, Some(location), None) => location.to_string_lossy().trim().to_owned(),
            (None, None, Some(file)) => {
                let text = fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
                text.trim_start_matches('\u{feff}').trim().to_owned()
            }
            (None, None, None) => return Ok(None),
        };
        let folder = match folder_of(&location) {
            Some(folder) if configured.is_some() => Some(host.locate(folder)?),
            Some(folder) => Some(path::absolute(folder).context("the backup repository's location is empty")?),
            None => None,
        };
        variables.insert(REPOSITORY.into(), folder.clone().map_or_else(|| location.clone().into(), Into::into));

        if let Some(password) = config.and_then(|config| config.password.as_ref()) {
            override_with(&mut variables, password_variable(host, password).await?);
        }
        // It would hide other clusters' backups from a listing.
        variables.remove("RESTIC_HOST");
        let values = variables.iter().filter(|(name, _)| secrets::is_secret_variable(name));
        values.filter_map(|(_, value)| value.to_str()).chain(credentials(&location)).for_each(secrets::remember);
        Ok(Some(Self { variables, location, folder }))
    }

    /// The value of the first of these variables that is set.
    pub fn text(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|name| self.variables.get(*name)?.to_str().map(String::from))
    }

    pub fn use_password(&mut self, file: &Path) {
        override_with(&mut self.variables, [(PASSWORD_FILE.into(), file.into())].into());
    }

    pub fn has_password(&self) -> bool {
        PASSWORDS.iter().any(|name| self.variables.contains_key(*name))
    }

    pub fn use_password_of(&mut self, other: &Self) {
        let mut password = other.variables.clone();
        password.retain(|name, _| PASSWORDS.contains(&name.as_str()));
        override_with(&mut self.variables, password);
    }

    pub fn use_folder(&mut self, folder: &Path) {
        self.variables.insert(REPOSITORY.into(), folder.into());
        (self.location, self.folder) = (folder.display().to_string(), Some(folder.into()));
    }

    /// Whether one set of credentials and options serves both backends.
    pub fn can_share_a_process_with(&self, other: &Self) -> bool {
        let is_of_backend = |(name, _): &(&String, &OsString)| !OPENING.contains(&name.as_str());
        let [own, others] = [self, other].map(|it| it.variables.iter().filter(is_of_backend));
        self.folder.is_some() || other.folder.is_some() || own.eq(others)
    }

    pub fn has_credentials(&self) -> bool {
        let prefixes: &[&str] = match self.location.split(':').next() {
            Some("s3") => &["AWS_", "MINIO_"],
            Some("azure") => &["AZURE_"],
            Some("gs") => &["GOOGLE_"],
            Some("b2") => &["B2_"],
            Some("swift") => &["OS_", "ST_"],
            _ => return true,
        };
        self.variables.keys().any(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)))
    }

    /// The location without its credentials. The records in etcd have it in this form.
    pub fn shown(&self) -> String {
        credentials(&self.location).map_or_else(|| self.location.clone(), |secret| self.location.replace(secret, "***"))
    }
}

/// The variable's value, with each path in it replaced by what `locate` makes of it.
fn with_paths(name: &str, value: OsString, locate: impl Fn(&Path) -> Result<PathBuf>) -> Result<OsString> {
    if let Some((_, separator)) = PATH_LISTS.iter().find(|(list, _)| *list == name) {
        let text = value.to_string_lossy();
        let paths = text.split(separator).filter(|path| !path.is_empty());
        let located = paths.map(|path| Ok(locate(path.as_ref())?.into())).collect::<Result<Vec<OsString>>>()?;
        return Ok(located.join(separator.as_ref()));
    }
    Ok(if name.ends_with("_FILE") || PATH_NAMES.contains(&name) { locate(value.as_ref())?.into() } else { value })
}

fn passed_through(inherited: impl IntoIterator<Item = (OsString, OsString)>) -> Result<Variables> {
    let mut variables = Variables::new();
    for (name, value) in inherited {
        let name = name.to_string_lossy().into_owned();
        let passed = PASSED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || PASSED_NAMES.contains(&name.to_uppercase().as_str());
        if passed && !value.is_empty() {
            // restic runs in the staging folder.
            let value = with_paths(&name, value, |path| Ok(path::absolute(path)?))?;
            variables.insert(name, value);
        }
    }
    Ok(variables)
}

/// A password of any form replaces one of any other, or restic's order of precedence would decide.
fn override_with(variables: &mut Variables, stronger: Variables) {
    if PASSWORDS.iter().any(|name| stronger.contains_key(*name)) {
        variables.retain(|name, _| !PASSWORDS.contains(&name.as_str()));
    }
    variables.extend(stronger);
}

async fn password_variable(host: &Host, password: &Password) -> Result<Variables> {
    let (name, value) = match password {
        Password::File(path) => {
            let content = host.require(path).context("cannot read backup.passwordFile")?;
            ensure!(!content.trim_ascii().is_empty(), "{} is empty; put the password in it", path.display());
            (PASSWORD_FILE, host.locate(path)?.into())
        }
        Password::Command(command) => {
            let (program, arguments) = command.split_first().context("backup.passwordCommand is empty")?;
            let output = host.command(program)?.args(arguments).run(PASSWORD_COMMAND_LIMIT).await;
            let output = output.context("backup.passwordCommand failed")?;
            ensure!(!output.trim_ascii().is_empty(), "backup.passwordCommand printed no password");
            (PASSWORD, OsString::from_vec(output.trim_ascii().to_vec()))
        }
    };
    Ok(Variables::from([(name.to_owned(), value)]))
}

/// `NAME=value` lines as a shell or systemd would take them, but with nothing expanded.
fn read_file(host: &Host, path: &Path) -> Result<Variables> {
    let text = String::from_utf8(host.require(path)?).ok().context("it is not UTF-8 text")?;
    let mut variables = Variables::new();
    for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let pair = line.strip_prefix("export ").unwrap_or(line).split_once('=');
        let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let pair = pair.map(|(name, value)| (name.trim(), value.trim())).filter(|(name, _)| is_name(name));
        let (name, value) = pair.with_context(|| format!("line {number} is not NAME=value"))?;
        let value = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => value[1..]
                .strip_suffix(quote)
                .with_context(|| format!("line {number} must end with its closing quote"))?,
            Some(_) => value,
            None => continue,
        };
        variables.insert(name.to_owned(), with_paths(name, value.into(), |path| host.locate(path))?);
    }
    Ok(variables)
}

pub(super) fn folder_of(location: &str) -> Option<&str> {
    let is_path = location.starts_with(['/', '.']) || !location.contains(':');
    location.strip_prefix("local:").or(is_path.then_some(location))
}

/// A URL's user and password, or the parameters of an rclone connection string.
pub(super) fn credentials(location: &str) -> Option<&str> {
    let secret = match location.strip_prefix("rclone:") {
        Some(remote) => remote.split_once(',')?.1.rsplit_once(':')?.0,
        None => location.split_once("://")?.1.rsplit_once('@').filter(|(user, _)| user.contains(':'))?.0,
    };
    (!secret.is_empty()).then_some(secret)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::File;

    fn config(repository: &str, password: Option<Password>, file: Option<&str>) -> Backup {
        Backup { repository: repository.into(), password, environment_file: file.map(Into::into), ..Default::default() }
    }

    async fn resolve(host: &Host, config: Option<&Backup>, inherited: &[(&str, &str)]) -> Result<Option<Environment>> {
        Environment::resolve(host, config, inherited.iter().map(|(name, value)| (name.into(), value.into()))).await
    }

    #[tokio::test]
    async fn the_config_wins_and_its_paths_are_the_hosts() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write("/password", &File::private("secret\n")).unwrap();
        let lines = "\u{feff}# keys\r\nexport AWS_ACCESS_KEY_ID = \"a=$b\"\r\n\r\nRESTIC_CACERT='/ca.pem,b.pem'\r\n";
        host.write("/env", &File::private(lines)).unwrap();
        let config = config("local:/repo", Some(Password::File("/password".into())), Some("/env"));
        let inherited = [
            ("RESTIC_REPOSITORY", "/other"),
            ("RESTIC_PASSWORD_COMMAND", "other"),
            ("RESTIC_HOST", "other"),
            ("AWS_ACCESS_KEY_ID", "other"),
            ("B2_ACCOUNT_ID", "b2"),
            ("UNRELATED", "x"),
        ];
        let expected = [
            ("AWS_ACCESS_KEY_ID", "a=$b".into()),
            ("B2_ACCOUNT_ID", "b2".into()),
            ("RESTIC_CACERT", format!("{0}/ca.pem,{0}/b.pem", host.root().display()).into()),
            ("RESTIC_PASSWORD_FILE", host.root().join("password").into()),
            ("RESTIC_REPOSITORY", host.root().join("repo").into()),
        ];
        let environment = resolve(&host, Some(&config), &inherited).await.unwrap().unwrap();
        assert_eq!(environment.variables, expected.map(|(name, value)| (name.to_owned(), value)).into());
    }

    #[tokio::test]
    async fn variables_alone_name_a_repository_and_a_command_gives_a_password() {
        let host = Host::open(Path::new("/")).unwrap();
        assert!(resolve(&host, None, &[(REPOSITORY, ""), (PASSWORD, "p")]).await.unwrap().is_none());
        assert!(resolve(&host, None, &[(REPOSITORY, "/r"), (PASSWORD, "p")]).await.unwrap().is_some());
        assert!(resolve(&host, None, &[(REPOSITORY, "/r")]).await.err().unwrap().to_string().contains("no password"));

        let config = config("/r", Some(Password::Command(vec!["echo".into(), "a $b".into()])), None);
        assert_eq!(resolve(&host, Some(&config), &[]).await.unwrap().unwrap().variables[PASSWORD], "a $b");
    }

    #[test]
    fn a_bad_line_is_named_but_not_shown() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write("/env", &File::private("A=b\nhunter2\n")).unwrap();
        assert_eq!(read_file(&host, Path::new("/env")).unwrap_err().to_string(), "line 2 is not NAME=value");
    }

    #[test]
    fn credentials_are_never_shown() {
        for (location, shown) in [
            ("rest:https://me:p@ss/word@backup.test/lab", "rest:https://***@backup.test/lab"),
            ("rclone::s3,secret_access_key=key:bucket", "rclone::s3,***:bucket"),
            ("sftp://backup@backup.test/lab", "sftp://backup@backup.test/lab"),
            ("s3:https://backup.test:9000/lab", "s3:https://backup.test:9000/lab"),
        ] {
            let environment = Environment { variables: Variables::new(), location: location.into(), folder: None };
            assert_eq!(environment.shown(), shown);
        }
    }

    #[test]
    fn a_mangled_file_or_location_gives_no_secret_away() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        crate::fuzz::text("# keys\nexport A='hunter2'\nB=\"hunter2\"\nC=hunter2\n", |bytes| {
            std::fs::write(root.path().join("env"), bytes).unwrap();
            assert!(!read_file(&host, Path::new("/env")).is_err_and(|error| format!("{error:#}").contains("hunter2")));
        });
        crate::fuzz::text("hunter2", |password| {
            let location = format!("rest:https://me:{}@backup.test/lab", String::from_utf8_lossy(password));
            let environment = Environment { variables: Variables::new(), location, folder: None };
            assert_eq!(environment.shown(), "rest:https://***@backup.test/lab");
        });
    }
}
