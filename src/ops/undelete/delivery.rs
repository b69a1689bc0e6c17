//! Which GitOps controller had applied an object, by the marks that it leaves.

use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Delivery {
    pub tool: Tool,
    /// Empty for Argo CD.
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tool {
    Kustomization,
    HelmRelease,
    Application,
    /// By a label that Argo CD can track with, and that most charts set too.
    PerhapsApplication,
}

impl Delivery {
    pub fn of(metadata: &Value) -> Option<Self> {
        let label = |name: &str| metadata["labels"][name].as_str();
        let flux = |tool, prefix: &str| {
            let (namespace, name) = label(&format!("{prefix}/namespace")).zip(label(&format!("{prefix}/name")))?;
            Some(Self { tool, namespace: namespace.into(), name: name.into() })
        };
        // An Application outside Argo CD's own namespace is written `NAMESPACE_NAME`.
        let argo = |tool, mark: &str| Self {
            tool,
            namespace: String::new(),
            name: mark.rsplit('_').next().unwrap_or(mark).into(),
        };
        let tracked =
            metadata["annotations"]["argocd.argoproj.io/tracking-id"].as_str().and_then(|it| it.split(':').next());
        flux(Tool::Kustomization, "kustomize.toolkit.fluxcd.io")
            .or_else(|| flux(Tool::HelmRelease, "helm.toolkit.fluxcd.io"))
            .or_else(|| Some(argo(Tool::Application, tracked.or(label("argocd.argoproj.io/instance"))?)))
            .or_else(|| Some(argo(Tool::PerhapsApplication, label("app.kubernetes.io/instance")?)))
    }
}
