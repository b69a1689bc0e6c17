//! What an upgrade would do to objects that their owner has deleted or edited, so that its plan can say so.

use anyhow::Result;

use crate::{
    cluster::{
        Api,
        marks::Marks,
        objects::{self, ADMINS, Object, PUBLISHED},
    },
    fleet::Session,
    kubeadm::render,
    node::Applied,
};

#[derive(Clone, Debug, Default)]
pub struct Objects {
    /// A ConfigMap or this host's Node is missing, or the Node's role.
    pub need_repair: bool,
    pub has_admins: bool,
    /// The marks that the Node is taken to have had, if it has no record of them.
    pub earlier_marks: Option<Marks>,
    pub of_marking: Vec<String>,
    pub of_publishing: Vec<String>,
    pub of_core_addons: Vec<String>,
}

impl Objects {
    /// After an interruption the applied config may be the new one already.
    pub async fn observe(session: &Session, api: &Api, is_interrupted: bool) -> Result<Self> {
        let Session { agent, settings, .. } = session;
        let applied = Applied::read(agent).and_then(|applied| applied.settings(agent)).ok().filter(|_| !is_interrupted);
        let earlier_marks = applied.as_ref().map_or_else(Marks::usual, Marks::of);
        let own = render::objects(settings);
        let mut core_addons = objects::of_core_addons(&settings.shared_tuning);
        core_addons.extend(own.iter().filter_map(Object::granting));
        let required = objects::required(&settings.shared_tuning);
        let (missing, admins, node, of_marking, of_publishing, of_core_addons) = tokio::try_join!(
            api.missing(&required),
            api.missing(&[ADMINS]),
            api.node(&settings.node.name),
            api.pending_marks(settings, &earlier_marks),
            api.effects_of_writing(&PUBLISHED),
            api.effects_of_writing(&core_addons),
        )?;
        Ok(Self {
            need_repair: !missing.is_empty() || node.is_none_or(|node| !node.control_plane),
            has_admins: admins.is_empty(),
            earlier_marks: Some(earlier_marks),
            of_marking: of_marking.unwrap_or_default(),
            of_publishing,
            of_core_addons,
        })
    }
}
