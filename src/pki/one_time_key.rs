//! The X25519 key that a host makes for one rotation, so that no older key opens the new ones on their way to it.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::{
    agreement::{PrivateKey, UnparsedPublicKey, X25519, agree},
    encoding::{AsBigEndian, Curve25519SeedBin},
    hkdf::{HKDF_SHA256, Salt},
};
use serde::{Deserialize, Serialize};

use super::crypto::{seal, unseal};
use crate::{
    base::versioned,
    host::{File, Host},
};

/// It is outside the PKI, so no backup and no ticket has it.
const PATH: &str = "/var/lib/controlplane-agent/one-time-key.json";
const FORMAT: u32 = 1;
const LENGTH: usize = 32;

#[derive(Clone, Serialize, Deserialize)]
pub struct OneTimeKey {
    version: u32,
    rotation: String,
    /// In hex.
    seed: String,
}

/// Both sides get the same. `sender` and `receiver` are the public keys, and `other` is one of them.
fn shared_key(own: &PrivateKey, other: &[u8], [sender, receiver]: [&[u8]; 2]) -> Result<[u8; LENGTH]> {
    agree(own, UnparsedPublicKey::new(&X25519, other), anyhow!("the public key is not valid"), |secret| {
        let (mut key, extracted) =
            ([0; LENGTH], Salt::new(HKDF_SHA256, b"controlplane-agent rotation").extract(secret));
        extracted.expand(&[sender, receiver], HKDF_SHA256)?.fill(&mut key)?;
        Ok(key)
    })
}

/// In hex, as `public_key` is.
pub fn seal_to(public_key: &str, plain: &[u8]) -> Result<String> {
    let (receiver, own) = (hex::decode(public_key)?, PrivateKey::generate(&X25519)?);
    let sender = own.compute_public_key()?;
    let key = shared_key(&own, &receiver, [sender.as_ref(), &receiver])?;
    Ok(hex::encode([sender.as_ref(), &seal(&key, plain)?].concat()))
}

impl OneTimeKey {
    pub fn new(rotation: &str) -> Result<Self> {
        let seed: Curve25519SeedBin = PrivateKey::generate(&X25519)?.as_be_bytes()?;
        Ok(Self { version: FORMAT, rotation: rotation.into(), seed: hex::encode(seed.as_ref()) })
    }

    /// `None` also for a file that cannot be used, since a new key does as well.
    pub fn load(host: &Host, rotation: &str) -> Result<Option<Self>> {
        let own = host.read(PATH)?.and_then(|file| versioned::read::<Self>(PATH, &file.content, FORMAT).ok());
        Ok(own.filter(|own| own.rotation == rotation && own.private().is_ok()))
    }

    pub fn save(&self, host: &Host) -> Result<()> {
        host.write(PATH, &File::private(serde_json::to_vec(self)?)).map(drop)
    }

    pub fn delete(host: &Host) -> Result<()> {
        host.remove(PATH).map(drop)
    }

    fn private(&self) -> Result<PrivateKey> {
        Ok(PrivateKey::from_private_key(&X25519, &hex::decode(&self.seed)?)?)
    }

    pub fn public_key(&self) -> Result<String> {
        Ok(hex::encode(self.private()?.compute_public_key()?))
    }

    pub fn open(&self, sealed: &str) -> Result<Vec<u8>> {
        let (sealed, own) = (hex::decode(sealed)?, self.private()?);
        let (sender, body) = sealed.split_at_checked(LENGTH).context("the sealed keys are cut short")?;
        unseal(&shared_key(&own, sender, [sender, own.compute_public_key()?.as_ref()])?, body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_receivers_key_of_that_rotation_opens_what_is_sealed() {
        let root = tempfile::tempdir().unwrap();
        let (host, own) = (Host::open(root.path()).unwrap(), OneTimeKey::new("a").unwrap());
        own.save(&host).unwrap();
        let sealed = seal_to(&own.public_key().unwrap(), b"ca.key").unwrap();
        assert_eq!(OneTimeKey::load(&host, "a").unwrap().unwrap().open(&sealed).unwrap(), b"ca.key");
        assert!(OneTimeKey::load(&host, "b").unwrap().is_none());
        assert!(OneTimeKey::new("a").unwrap().open(&sealed).is_err());
        assert!((0..sealed.len()).all(|end| own.open(&sealed[..end]).is_err()));
        assert!(seal_to(&"00".repeat(LENGTH), b"").is_err() && seal_to("0", b"").is_err());
    }
}
