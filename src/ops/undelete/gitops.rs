//! Says what Flux or Argo CD will do about the objects that are back. Their sources are not read.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    Action, Item,
    delivery::{Delivery, Tool},
    json::list,
    live::Live,
    summary::names,
};
use crate::{
    archive::{Head, Id},
    cluster::escape,
};

const APPLICATIONS: &str = "argoproj.io/applications";

/// The Kustomization, HelmRelease or Application, if it exists.
async fn controller(live: &Live, delivery: &Delivery) -> Result<Option<Value>> {
    let folder = match delivery.tool {
        Tool::Kustomization => "kustomize.toolkit.fluxcd.io/kustomizations",
        Tool::HelmRelease => "helm.toolkit.fluxcd.io/helmreleases",
        Tool::Application | Tool::PerhapsApplication => return application(live, &delivery.name).await,
    };
    live.in_any_version(&Id::new(folder, &delivery.namespace, &delivery.name)).await
}

/// Argo CD's marks need not name its namespace.
async fn application(live: &Live, name: &str) -> Result<Option<Value>> {
    let everywhere = Id::new(APPLICATIONS, "", "").collection("argoproj.io/v1alpha1");
    let path = format!("{everywhere}?fieldSelector=metadata.name%3D{}", escape(name));
    Ok(live.api.get::<Value>(&path).await?.and_then(|found| found["items"].get(0).cloned()))
}

/// Flux prunes what its inventory has and its source lacks. `None` if it has no inventory.
fn inventory_has(kustomization: &Value, item: &Item) -> Option<bool> {
    let Id { namespace, name, .. } = &item.id;
    let (name, group) = (name.replace(':', "__"), item.id.group().unwrap_or_default());
    let entry = json!(format!("{namespace}_{name}_{group}_{}", item.outline.kind));
    let inventory = kustomization["status"].get("inventory")?;
    Some(list(&inventory["entries"]).any(|it| it["id"] == entry))
}

fn note(delivery: &Delivery, controller: Option<&Value>, items: &[&Item]) -> Option<String> {
    let (Delivery { tool, namespace, name }, objects) = (delivery, names(items.iter().map(|item| &item.id)));
    let title = match tool {
        Tool::Kustomization => format!("Flux's Kustomization {namespace}/{name}"),
        Tool::HelmRelease => format!("Flux's HelmRelease {namespace}/{name}"),
        Tool::Application | Tool::PerhapsApplication => format!("Argo CD's Application {name}"),
    };
    let Some(controller) = controller else {
        return (*tool != Tool::PerhapsApplication).then(|| {
            format!(
                "{title} had applied {objects}, and is not in this cluster. If it runs elsewhere or comes back, it may \
                 delete them again unless its source has them."
            )
        });
    };
    let (spec, automated) = (&controller["spec"], &controller["spec"]["syncPolicy"]["automated"]);
    let unless = "unless its source has them. Put them back there, or";
    Some(match tool {
        _ if Head::of(controller).is_terminating() => {
            format!("{title} is being deleted, and may delete {objects} again. Run this again once it is gone.")
        }
        Tool::Kustomization if spec["prune"] != true => return None,
        Tool::Kustomization if items.iter().all(|item| inventory_has(controller, item) == Some(false)) => format!(
            "{title} has pruned {objects}. It no longer manages them, so it leaves them alone. To manage them again, put \
             them back into its source."
        ),
        Tool::Kustomization if spec["suspend"] == true => {
            format!(
                "{title} is suspended. When it is resumed it will delete {objects} again, unless its source has them."
            )
        }
        Tool::Kustomization => {
            format!(
                "{title} will delete {objects} again, {unless} run `flux suspend kustomization {name} -n {namespace}`."
            )
        }
        Tool::HelmRelease => format!("{title} manages {objects}. Its next upgrade deletes those that its chart drops."),
        _ if automated["prune"] == true && automated["enabled"] != false => {
            format!("{title} will delete {objects} again, {unless} run `argocd app set {name} --sync-policy none`.")
        }
        _ => {
            format!("{title} tracks {objects}. A sync with pruning will delete them again, unless its source has them.")
        }
    })
}

pub async fn notes(live: &Live, items: &[Item]) -> Vec<String> {
    let mut groups = BTreeMap::<&Delivery, Vec<&Item>>::new();
    // Controllers copy labels to what they own, and neither tool prunes that.
    let is_ours =
        |item: &&Item| (item.action.writes() || item.action == Action::Gone) && item.outline.owners.is_empty();
    for item in items.iter().filter(is_ours) {
        item.outline.delivery.iter().for_each(|delivery| groups.entry(delivery).or_default().push(item));
    }
    let mut notes = Vec::new();
    for (delivery, items) in groups {
        match controller(live, delivery).await {
            Ok(controller) => notes.extend(note(delivery, controller.as_ref(), &items)),
            Err(error) => {
                notes.push(format!("Cannot tell whether {} deletes its objects again: {error:#}", delivery.name))
            }
        }
    }
    notes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_said_whether_the_objects_will_be_deleted_again() {
        let flux = json!({"labels": {"kustomize.toolkit.fluxcd.io/name": "apps", "kustomize.toolkit.fluxcd.io/namespace": "f"}});
        let argo = json!({"annotations": {"argocd.argoproj.io/tracking-id": "team_apps:apps/Deployment:shop/web"}});
        let helm = json!({"labels": {"app.kubernetes.io/instance": "apps"}});
        let kustomization = |prune: bool, entry: &str| {
            Some(json!({"spec": {"prune": prune}, "status": {"inventory": {"entries": [{"id": entry}]}}}))
        };
        let application = |prune: bool| Some(json!({"spec": {"syncPolicy": {"automated": {"prune": prune}}}}));
        for (metadata, controller, expected) in [
            (&flux, kustomization(true, "shop_web_apps_Deployment"), "f/apps will delete deployment/web again"),
            (&flux, kustomization(true, "shop_other_apps_Deployment"), "leaves them alone"),
            (&flux, kustomization(false, "shop_web_apps_Deployment"), ""),
            (&flux, None, "is not in this cluster"),
            (&argo, application(true), "Application apps will delete deployment/web again"),
            (&argo, application(false), "A sync with pruning"),
            (&helm, application(true), "Application apps will delete"),
            (&helm, None, ""),
        ] {
            let object = json!({"kind": "Deployment", "metadata": metadata});
            let item = Item::new(Id::new("deployments", "shop", "web"), &object);
            let said = note(&Delivery::of(metadata).unwrap(), controller.as_ref(), &[&item]).unwrap_or_default();
            assert!(said.contains(expected) && said.is_empty() == expected.is_empty(), "{metadata}: {said}");
        }
    }
}
