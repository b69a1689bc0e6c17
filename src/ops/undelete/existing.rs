//! What becomes of an object whose name is in use.

use serde_json::Value;

use super::{
    Action, fields,
    json::{list, text},
};
use crate::archive::{Head, Id, kinds::NAMESPACES};

pub const MANAGER: &str = "agent-undelete";
/// The field manager of an object that has yet to get its owners or its own managers. By it a rerun knows its own work.
pub const UNFINISHED: &str = "agent-undelete-unfinished";

/// An object that has nothing but its name gets no field manager.
pub fn is_unfinished(live: &Value, stored: &Value) -> bool {
    let (now, then) = (&live["metadata"], &stored["metadata"]);
    let is_bare = now["managedFields"].is_null() && now["ownerReferences"].is_null() && now["uid"] != then["uid"];
    list(&now["managedFields"]).any(|entry| entry["manager"] == UNFINISHED)
        || (is_bare && then["ownerReferences"].is_array())
}

pub fn going(id: &Id, live: &Value) -> String {
    let conditions = list(&live["status"]["conditions"]).filter(|it| id.folder == NAMESPACES && it["status"] == "True");
    let finalizers = list(&live["metadata"]["finalizers"]).map(|name| format!("the finalizer {} holds it", text(name)));
    let causes = Vec::from_iter(conditions.map(|it| text(&it["message"]).into()).chain(finalizers)).join("; ");
    format!("{id} is still terminating{}", if causes.is_empty() { causes } else { format!(" ({causes})") })
}

/// With the reason, if it is blocked.
pub fn decide(id: &Id, live: &Value, stored: &Value, may_overwrite: bool) -> (Action, String) {
    let [now, then] = fields::comparable(id, live, stored);
    let action = match () {
        _ if Head::of(live).is_terminating() => return (Action::Blocked, going(id, live)),
        _ if now != then && (may_overwrite || fields::is_blank_default_account(id, live, stored)) => Action::Overwrite,
        _ if is_unfinished(live, stored) => Action::Finish,
        _ if now != then => Action::Differs,
        _ => Action::Same,
    };
    (action, String::new())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nothing_of_a_user_is_overwritten_unasked() {
        let id = Id::new("serviceaccounts", "shop", "default");
        let account = |uid: &str, more: Value| {
            let metadata = json!({"name": "default", "namespace": "shop", "uid": uid});
            let mut account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata});
            json_patch::merge(&mut account, &more);
            account
        };
        let (pull, edit) = (json!({"imagePullSecrets": [{"name": "a"}]}), json!({"imagePullSecrets": [{"name": "b"}]}));
        let stored = account("old", pull.clone());
        let marked =
            json!({"metadata": {"managedFields": [{"manager": UNFINISHED}]}, "imagePullSecrets": [{"name": "a"}]});
        for (live, may_overwrite, expected) in [
            (account("new", pull), true, Action::Same),
            (account("new", edit.clone()), false, Action::Differs),
            (account("new", edit), true, Action::Overwrite),
            (account("new", json!({})), false, Action::Overwrite),
            (account("old", json!({})), false, Action::Differs),
            (account("new", marked), false, Action::Finish),
            (account("old", json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}})), true, Action::Blocked),
        ] {
            assert_eq!(decide(&id, &live, &stored, may_overwrite).0, expected, "{live}");
        }
    }
}
