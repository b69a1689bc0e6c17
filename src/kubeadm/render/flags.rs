//! A component's flags: the agent's own, then the operator's over them.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use crate::config::{Args, Settings};

#[derive(Default)]
pub struct Flags(BTreeMap<String, Vec<String>>);

impl Flags {
    /// What the API server, the controller manager and the scheduler all get.
    pub fn control_plane(settings: &Settings) -> Self {
        let mut flags = Self::default();
        if !settings.profiling {
            flags.set("profiling", false);
        }
        flags.set_list("feature-gates", settings.feature_gates.iter().map(|(name, on)| format!("{name}={on}")));
        flags
    }

    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.0.insert(name.into(), vec![value.to_string()]);
    }

    /// Comma-separated, and left out when there are no items.
    pub fn set_list(&mut self, name: &str, items: impl IntoIterator<Item = impl ToString>) {
        if let Some(list) = comma_separated(items) {
            self.set(name, list);
        }
    }

    /// kubeadm's `extraArgs`.
    pub fn with(mut self, extra: &Args) -> Value {
        for (flag, values) in extra {
            self.0.insert(flag.0.clone(), values.0.iter().map(|value| value.0.clone()).collect());
        }
        let each = self.0.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
        each.map(|(name, value)| json!({"name": name, "value": value})).collect()
    }
}

pub fn comma_separated(items: impl IntoIterator<Item = impl ToString>) -> Option<String> {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    (!items.is_empty()).then(|| items.join(","))
}

pub fn go_duration(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds > 0 && seconds % 3_600 == 0 => format!("{}h", seconds / 3_600),
        seconds => format!("{seconds}s"),
    }
}
