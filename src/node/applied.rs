//! The config that is in force on this host: the one that the last operation put in place.
//!
//! Some keys change no file of the host and say how the agent itself works. Those count as soon as they are in the
//! operator's file: `backup`, `recovery`, new entries of `nodes`, and the validity and key type of new certificates.

use anyhow::Result;

use super::{Agent, Wanted, backup_settings, identity, running};
use crate::{
    base::Refusal,
    config::{Certificates, Config, Settings, paths},
    host::{File, Host},
};

pub struct Applied {
    config: Config,
    /// The operator's file, if it is valid.
    file: Option<Wanted>,
    /// Why `config` is the operator's file although the host has a copy of the applied one.
    damage: Option<Refusal>,
}

impl Applied {
    pub fn read(agent: &Agent) -> Result<Self> {
        Self::if_any(agent)?.map_or_else(|| Wanted::read(agent).map(Self::never_applied), Ok)
    }

    /// On a host that no operation has set up, the operator's file is all that there is.
    pub fn if_any(agent: &Agent) -> Result<Option<Self>> {
        let Some(copy) = agent.host.read(paths::APPLIED_CONFIG)? else {
            return Ok(Wanted::if_any(agent)?.map(Self::never_applied));
        };
        match (Config::parse(paths::APPLIED_CONFIG, &copy.content), Wanted::if_any(agent)) {
            (Ok(config), Ok(file)) => Ok(Some(Self { config, file, damage: None })),
            (Ok(config), Err(_)) if agent.options.config.is_none() => Ok(Some(Self {
                config: backup_settings::with_last_valid(&agent.host, config)?,
                file: None,
                damage: None,
            })),
            (_, Err(error)) => Err(error),
            (Err(error), Ok(file)) => {
                let damage = Refusal::new(format!(
                    "the copy of the applied config is damaged ({error}); `agent upgrade` writes it again"
                ));
                let file = file.ok_or_else(|| damage.clone())?;
                Ok(Some(Self { damage: Some(damage), ..Self::never_applied(file) }))
            }
        }
    }

    fn never_applied(file: Wanted) -> Self {
        Self { config: Config::clone(&file), file: Some(file), damage: None }
    }

    pub fn cluster_name(&self) -> &str {
        self.config.cluster_name()
    }

    /// For an operation that would put an edit in place if it went by the operator's file.
    pub fn require_intact(&self) -> Result<(), Refusal> {
        self.damage.clone().map_or(Ok(()), Err)
    }

    /// The same host with an earlier copy, from the rollback files.
    pub fn with_copy(self, copy: &File) -> Result<Self> {
        Ok(Self { config: Config::parse(paths::APPLIED_CONFIG, &copy.content)?, ..self })
    }

    pub fn settings(&self, agent: &Agent) -> Result<Settings> {
        let of_file = self.file.as_ref().map(|file| agent.current_settings(file));
        let (mut settings, of_file) = match (agent.current_settings(&self.config), of_file) {
            (Ok(settings), of_file) => (settings, of_file.and_then(Result::ok)),
            // `--node` may name an entry that only the file has.
            (Err(_), Some(Ok(of_file))) => (of_file, None),
            (Err(error), _) => return Err(error),
        };
        if let Some(Settings { backup, recovery, certificates, mut nodes, .. }) = of_file {
            (settings.backup, settings.recovery) = (backup, recovery);
            settings.certificates = Certificates {
                key_algorithm: certificates.key_algorithm,
                validity: certificates.validity,
                ca_validity: certificates.ca_validity,
                ..settings.certificates
            };
            nodes.retain(|new| settings.nodes.iter().all(|known| known.name != new.name));
            settings.nodes.extend(nodes);
        }
        settings.etcd = running::etcd_folders(&agent.host, &settings.etcd)?;
        let node = &mut settings.node;
        if let Some(address) = identity::advertised(&agent.host)?.filter(|address| *address != node.address) {
            if node.etcd_host == node.address.to_string() {
                node.etcd_host = address.to_string();
            }
            node.address = address;
        }
        Ok(settings)
    }

    /// For another host to start from, in a backup or a ticket.
    pub fn for_other_hosts(&self) -> Result<Config> {
        let Some(file) = &self.file else { return Ok(self.config.clone()) };
        let config = self.config.with_keys_of(file, &["backup", "recovery"])?;
        // A new entry may have the address of an applied one, after a host was renamed.
        Ok(config.with_new_nodes_of(file).unwrap_or(config))
    }

    /// For an operation that sets the host up again as it was.
    pub fn as_wanted(&self) -> Result<Wanted> {
        self.require_intact()?;
        Ok(self.file.as_ref().ok_or_else(Wanted::missing)?.replaced_by(self.config.clone()))
    }

    /// With the operator's new addresses, and no other edit.
    pub fn with_new_addresses(&self) -> Result<Wanted> {
        let file = self.file.as_ref().ok_or_else(Wanted::missing)?;
        Ok(file.replaced_by(self.config.with_keys_of(file, &["nodes", "endpoint", "backup", "recovery"])?))
    }

    /// After `agent addons`.
    pub fn record_addons(&self, host: &Host, of: &Wanted) -> Result<()> {
        if self.damage.is_none() && host.exists(paths::APPLIED_CONFIG)? {
            host.write(paths::APPLIED_CONFIG, &File::private(self.config.with_keys_of(of, &["addons"])?.text()))?;
        }
        Ok(())
    }
}
