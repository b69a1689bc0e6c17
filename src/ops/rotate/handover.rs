//! How the new keys reach each control-plane host, with nothing in etcd that an older key opens.

use anyhow::{Result, anyhow};

use crate::{
    base::{refuse, refuse_unless},
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{Cluster, Member},
    fleet::{
        Session,
        rotation::{OPERATION, Progress, id_of},
    },
    pki::{self, KeySet, Lineage, OneTimeKey},
};

/// `None` if this host has yet to get them.
pub fn new_keys(session: &Session, progress: &Progress, own: &Member) -> Result<Option<KeySet>> {
    let (lineage, id) = (Lineage::among(&session.credentials)?, &progress.rotation.id);
    if lineage.rotation.is_some_and(|known| known.id == *id) {
        return Ok(lineage.sides.map(|sides| sides.new));
    }
    let plain = match (&progress.handover, &progress.sealed_keys) {
        (Some(handover), _) => {
            let key = OneTimeKey::load(session.host(), id)?;
            key.zip(handover.sealed.get(&id_of(own))).and_then(|(key, sealed)| key.open(sealed).ok())
        }
        (None, Some(sealed)) => pki::unseal(&pki::sealing_key(&session.credentials)?, &hex::decode(sealed)?).ok(),
        (None, None) => None,
    };
    // The parser's own error is dropped: it may quote a key.
    plain.map(|plain| serde_json::from_slice(&plain).map_err(|_| anyhow!("the new keys are damaged"))).transpose()
}

/// For a host that lacks the new keys.
pub fn propose_offer(session: Session, cluster: &Cluster, own: &Member, progress: &Progress) -> Result<Proposal> {
    refuse_unless!(
        progress.key_holders(cluster).iter().any(|holder| holder.id != own.id),
        "the only host that had the new keys is gone; run `agent rotate abort`, and then begin again"
    );
    let (key, member) = (OneTimeKey::new(&progress.rotation.id)?, id_of(own));
    let description = "make a one-time key, and ask the other hosts for the new keys";
    let offer = Step::new("offer-key", description, Recovery::Keep, async move |Work { session, .. }| {
        key.save(session.host())?;
        let public_key = key.public_key()?;
        Progress::update(session, |progress| {
            let Some(handover) = &mut progress.handover else { return };
            handover.offers.insert(member.clone(), public_key.clone());
            handover.sealed.remove(&member);
            progress.hosts.remove(&member);
            progress.busy.take_if(|busy| *busy == member);
        })
        .await
    });
    Ok(Proposal::unjournalled(Plan::new(OPERATION).then([offer]), Work::new(session)?).saying("", ""))
}

/// For a host that is on record as having them.
pub fn propose_sealing(session: Session, cluster: &Cluster, own: &Member, progress: &Progress) -> Result<Proposal> {
    let Some(keys) = new_keys(&session, progress, own)? else { return propose_offer(session, cluster, own, progress) };
    let (plain, mut sealed, mut names) = (serde_json::to_vec(&keys)?, Vec::new(), Vec::new());
    for (member, offer) in cluster.members.iter().filter_map(|it| Some((it, progress.open_offer(it)?))) {
        let Ok(text) = pki::seal_to(offer, &plain) else {
            refuse!("the one-time key of {} is damaged; run `agent rotate abort`, and then begin again", member.label())
        };
        sealed.push((id_of(member), text));
        names.push(member.label());
    }
    let description = format!("seal the new keys for {}", names.join(", "));
    let seal = Step::new("seal-keys", description, Recovery::Keep, async move |work| {
        let add =
            |progress: &mut Progress| progress.handover.iter_mut().for_each(|it| it.sealed.extend(sealed.clone()));
        Progress::update(&work.session, add).await
    });
    Ok(Proposal::unjournalled(Plan::new(OPERATION).then([seal]), Work::new(session)?).saying("", ""))
}
