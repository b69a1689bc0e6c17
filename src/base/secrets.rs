//! The one redactor. It finds secrets by their place in a document, by their shape and, once known, by their value.

use std::sync::{LazyLock, Mutex, PoisonError};

use secrecy::{ExposeSecret, SecretString};

use regex::Regex;
use serde_json::Value;

const HIDDEN: &str = "(hidden)";
/// Hiding every occurrence of a shorter value would leave no log readable.
const SHORTEST: usize = 6;
/// Keys of the config and of pods under which users put whatever they like.
const OPAQUE: [&str; 9] =
    ["notify", "content", "values", "objects", "patch", "passwordCommand", "env", "httpHeaders", "exec"];
const SECRET_NAME: &str =
    r"(?:pass(?:word|wd|phrase)|secret|token|credentials?|(?:api|access|private|account|certificate)[-_]?key)";

static IS_SECRET_NAME: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?i){SECRET_NAME}$")));
/// In each, the first group is the secret.
static SHAPES: LazyLock<[Regex; 8]> = LazyLock::new(|| {
    [
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\z))",
        r#"://([^\s"]+)@"#,
        r#"https?://[^\s"?]+\?([^\s"]+)"#,
        r"rclone:[^\s,]*,(\S+):",
        &format!(r#"(?i){SECRET_NAME}\\?"?(?:=|":)\s*\\?"?([^\s"\\]+)"#),
        r"(?i)\bbearer\s+([\w.~+/=-]{16,})",
        // A JSON web token, and a bootstrap token.
        r"\b(eyJ[\w-]+\.[\w-]+\.[\w-]+|[a-z0-9]{6}\.[a-z0-9]{16})\b",
        // The kubelet prints a container that fails to start, with its environment.
        r"EnvVar\{Name:[^,]*,Value:(.*?),ValueFrom:",
    ]
    .map(pattern)
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the patterns are constants")
}

pub fn is_secret_variable(name: &str) -> bool {
    IS_SECRET_NAME.is_match(name) || name.ends_with("_KEY")
}

/// What this process has learned so far.
static KNOWN: Mutex<Secrets> = Mutex::new(Secrets(Vec::new()));

/// From now on no redactor of this process lets the value through.
pub fn remember(value: &str) {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).learn_value(value, SHORTEST);
}

/// For all text of other programs, before it is printed or stored.
pub fn scrub(text: &str) -> String {
    Secrets::default().scrub(text)
}

/// Secrets of one document or one task, in addition to those that the process remembers.
#[derive(Default)]
pub struct Secrets(Vec<SecretString>);

impl Secrets {
    pub fn learn_value(&mut self, value: &str, shortest: usize) {
        if value.len() >= shortest && self.0.iter().all(|known| known.expose_secret() != value) {
            self.0.push(value.into());
        }
    }

    /// Each line, and in a line such as `name: value` the value too.
    pub fn learn(&mut self, text: &str) {
        let parts = text.lines().flat_map(|line| [Some(line), line.split_once(['=', ':']).map(|(_, value)| value)]);
        let parts = parts.flatten().map(|part| part.trim().trim_matches(['"', '\'']));
        parts.for_each(|part| self.learn_value(part, SHORTEST));
    }

    pub fn learn_variable(&mut self, name: &str, value: &str) {
        if is_secret_variable(name) { self.learn(value) } else { self.learn_shapes(value) }
    }

    fn learn_shapes(&mut self, text: &str) {
        for found in SHAPES.iter().flat_map(|shape| shape.captures_iter(text)) {
            self.learn(&found[1]);
        }
    }

    /// Blanks and learns what may be secret in a config or a pod. Only in the agent's own pods are commands and annotations shown.
    pub fn take_from(&mut self, document: &mut Value, own_pod: bool) {
        match document {
            Value::Object(map) => {
                for (key, value) in map {
                    let is_foreign = !own_pod && ["command", "args", "annotations"].contains(&key.as_str());
                    let is_named = IS_SECRET_NAME.is_match(key) && !value.is_object() && !value.is_boolean();
                    if is_foreign || is_named || OPAQUE.contains(&key.as_str()) {
                        self.blank(value);
                    } else {
                        self.take_from(value, own_pod);
                    }
                }
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.take_from(item, own_pod)),
            Value::String(text) => self.learn_shapes(text),
            _ => {}
        }
    }

    fn blank(&mut self, value: &mut Value) {
        match value {
            Value::Object(map) => {
                // What a variable or an object is called is no secret, and the logs would be useless without it.
                let is_named = ["value", "valueFrom", "namespace"].iter().any(|key| map.contains_key(*key));
                let is_label = |key: &str| match key {
                    "name" => is_named,
                    other => ["apiVersion", "kind", "namespace", "valueFrom"].contains(&other),
                };
                map.iter_mut().filter(|(key, _)| !is_label(key)).for_each(|(_, value)| self.blank(value));
            }
            Value::Array(items) => items.iter_mut().for_each(|item| self.blank(item)),
            Value::String(_) | Value::Number(_) => {
                self.learn(&value.as_str().map_or_else(|| value.to_string(), String::from));
                *value = HIDDEN.into();
            }
            _ => {}
        }
    }

    pub fn scrub(&self, text: &str) -> String {
        // All are found before any is replaced, so that hiding one cannot break up another that overlaps it.
        let remembered = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let values = self.0.iter().chain(&remembered.0).map(ExposeSecret::expose_secret);
        let known = values.flat_map(|secret| text.match_indices(secret).map(|(at, found)| at..at + found.len()));
        let shaped = SHAPES.iter().flat_map(|shape| shape.captures_iter(text)).filter_map(|found| found.get(1));
        let mut spans: Vec<_> =
            known.chain(shaped.map(|found| found.range())).filter(|span| !span.is_empty()).collect();
        spans.sort_by_key(|span| span.start);
        let (mut clean, mut done) = (String::new(), 0);
        for span in spans {
            if span.start >= done {
                clean.extend([&text[done..span.start], HIDDEN]);
            }
            done = done.max(span.end);
        }
        clean + &text[done..]
    }

    pub fn scrub_document(&self, document: &mut Value) {
        match document {
            Value::Object(map) => map.values_mut().for_each(|value| self.scrub_document(value)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub_document(item)),
            Value::String(text) => *text = self.scrub(text),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_of_the_config_is_hidden_there_and_in_any_log() {
        for mut config in [
            json!({"files": {"/a": {"content": "user=me\npw: 'hunter2'\n"}}}),
            json!({"backup": {"repository": "rest:https://me:hunter2@backup.test/lab"}}),
            json!({"backup": {"repository": "rclone::s3,key=hunter2:bucket"}}),
            json!({"backup": {"passwordCommand": ["echo", "hunter2"]}}),
            json!({"components": [{"url": "https://files.test/kubelet?signature=hunter2"}]}),
            json!({"apiServer": {"extraArgs": {"oidc-client-secret": ["hunter2"]}}}),
            json!({"addons": [{"helm": {"values": {"deep": [{"any": "hunter2"}]}}}]}),
            json!({"addons": [{"manifests": {"objects": [{"kind": "Secret", "stringData": {"name": "hunter2"}}]}}]}),
            json!({"staticPods": {"a": {"spec": {"containers": [{"env": [{"name": "A", "value": "hunter2"}]}]}}}}),
            json!({"staticPods": {"a": {"spec": {"containers": [{"args": ["-p", "hunter2"]}]}}}}),
        ] {
            let mut secrets = Secrets::default();
            secrets.take_from(&mut config, false);
            secrets.scrub_document(&mut config);
            assert!(!config.to_string().contains("hunter2"), "{config}");
            assert_eq!(secrets.scrub("é hunter2 failed"), "é (hidden) failed", "{config}");
        }
    }

    #[test]
    fn a_log_loses_what_looks_like_a_secret_and_nothing_else() {
        for (line, clean) in [
            (r#"FLAG: --db-password="hunter2" --v=2"#, r#"FLAG: --db-password="(hidden)" --v=2"#),
            (r#"{"token":"hunter2","level":"info"}"#, r#"{"token":"(hidden)","level":"info"}"#),
            ("dial https://me:p@ss/word@backup.test/lab failed", "dial https://(hidden)@backup.test/lab failed"),
            ("join abcdef.0123456789abcdef now", "join (hidden) now"),
            ("Authorization: Bearer 0123456789abcdefgh", "Authorization: Bearer (hidden)"),
            ("EnvVar{Name:A,Value:a, b,ValueFrom:nil,}", "EnvVar{Name:A,Value:(hidden),ValueFrom:nil,}"),
            ("a -----BEGIN EC PRIVATE KEY-----\nAA\n-----END EC PRIVATE KEY----- b", "a (hidden) b"),
        ] {
            assert_eq!(Secrets::default().scrub(line), clean);
        }
        let harmless = "--tls-private-key-file=/pki/apiserver.key --etcd-servers=https://10.0.0.1:2379";
        assert_eq!(Secrets::default().scrub(harmless), harmless);
    }

    #[test]
    fn overlapping_secrets_are_hidden_whole() {
        let mut secrets = Secrets::default();
        secrets.learn("abcdefgh\nefghijkl\nshort");
        assert_eq!(secrets.scrub("abcdefghijkl short"), "(hidden) short");
    }
}
