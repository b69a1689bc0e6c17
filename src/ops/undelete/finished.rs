//! Which objects stand for work that is done.

use serde_json::Value;

use super::json::{list, text};
use crate::archive::{Id, kinds::SNAPSHOT_CONTENTS};

/// Operators have no common words for it, so these are the usual ones, in lower case.
const FINAL_STATES: &str = "succeeded success successful complete completed finished done \
                            failed failure partiallyfailed error cancelled canceled aborted";
const STATE_FIELDS: [&str; 4] = ["phase", "state", "status", "result"];
const END_TIMES: [&str; 6] =
    ["completionTime", "completionTimestamp", "completedAt", "finishedAt", "stoppedAt", "endTime"];

pub fn can_finish(id: &Id) -> bool {
    matches!(&*id.folder, "jobs" | "pods") || id.definition().is_some()
}

/// Of a Job or a Pod.
pub fn has_succeeded(object: &Value) -> bool {
    let is_success =
        |it: &Value| matches!(text(&it["type"]), "Complete" | "SuccessCriteriaMet") && it["status"] == "True";
    object["status"]["phase"] == "Succeeded" || list(&object["status"]["conditions"]).any(is_success)
}

pub fn is_finished(id: &Id, object: &Value) -> bool {
    let status = &object["status"];
    let has =
        |name: &str, value: &str| list(&status["conditions"]).any(|it| it["type"] == name && it["status"] == value);
    let is_final = |word: &str| FINAL_STATES.split(' ').any(|it| it.eq_ignore_ascii_case(word));
    match &*id.folder {
        "jobs" => ["Complete", "Failed", "SuccessCriteriaMet", "FailureTarget"].iter().any(|name| has(name, "True")),
        "pods" => matches!(text(&status["phase"]), "Succeeded" | "Failed"),
        SNAPSHOT_CONTENTS => status["snapshotHandle"].is_string(),
        _ if id.definition().is_none() => false,
        _ => {
            STATE_FIELDS.iter().any(|field| is_final(text(&status[field])))
                || END_TIMES.iter().any(|field| !text(&status[field]).is_empty())
                || list(&status["conditions"]).any(|it| is_final(text(&it["type"])) && it["status"] == "True")
                || has("Succeeded", "False")
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_usual_ways_to_say_done_are_known() {
        let condition = |name: &str, value: &str| json!({"conditions": [{"type": name, "status": value}]});
        for (folder, status, expected) in [
            ("jobs", condition("Complete", "True"), true),
            ("jobs", condition("Suspended", "True"), false),
            ("pods", json!({"phase": "Failed"}), true),
            ("persistentvolumes", json!({"phase": "Failed"}), false),
            ("a.test/restores", json!({"state": "Succeeded"}), true),
            ("a.test/backups", json!({"phase": "completed"}), true),
            ("a.test/runs", condition("Succeeded", "False"), true),
            ("a.test/runs", condition("Succeeded", "Unknown"), false),
            ("a.test/runs", json!({"finishedAt": "2026-01-01T00:00:00Z"}), true),
            ("a.test/databases", condition("Ready", "True"), false),
            ("a.test/databases", json!({"phase": "Running", "endTime": null}), false),
            ("a.test/databases", json!("done"), false),
        ] {
            assert_eq!(is_finished(&Id::new(folder, "shop", "x"), &json!({"status": status})), expected, "{status}");
        }
    }
}
