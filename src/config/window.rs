//! The times at which hosts may reboot by themselves.

use anyhow::{Context, Result};
use jiff::{Timestamp, tz::TimeZone};

use super::{
    parts::{List, section},
    values::{Day, TimeOfDay, Word},
};

section!(required RebootWindow {
    /// When it opens, as in 02:00.
    from: TimeOfDay,
    /// When it closes. An earlier time than `from` is on the next day.
    to: TimeOfDay,
    /// The days on which it opens, as in [sat, sun]. By default every day.
    days: Option<List<Day>>,
    /// As in Europe/Berlin. By default UTC.
    time_zone: Option<Word>,
});

impl RebootWindow {
    pub fn zone(&self) -> Result<TimeZone> {
        let Some(Word(name)) = &self.time_zone else { return Ok(TimeZone::UTC) };
        TimeZone::get(name)
            .ok()
            .with_context(|| format!("no time zone is called `{name}`; name one such as Europe/Berlin"))
    }

    pub fn is_open(&self, now: Timestamp) -> Result<bool> {
        let (local, from, to) = (now.to_zoned(self.zone()?), self.from.0, self.to.0);
        let opened_on = match local.time() {
            time if from <= time && (time < to || to < from) => local.weekday(),
            time if time < to && to < from => local.weekday().previous(),
            _ => return Ok(false),
        };
        Ok(self.days.as_ref().is_none_or(|days| days.0.contains(&Day(opened_on.to_monday_one_offset()))))
    }
}

#[cfg(test)]
mod tests {
    use crate::config::{Config, Settings};

    fn config(window: &str) -> String {
        format!("clusterName: a\nendpoint: a\nrebootWindow: {window}")
    }

    #[test]
    fn a_window_belongs_to_the_day_on_which_it_opens_in_its_own_zone() {
        // 2 January 2027 is a Saturday.
        for (window, time, is_open) in [
            ("{from: 2:00, to: 05:00}", "2027-01-04T02:00Z", true),
            ("{from: 02:00, to: 05:00}", "2027-01-04T05:00Z", false),
            ("{from: 02:00, to: 05:00, days: [Saturday, sun]}", "2027-01-04T03:00Z", false),
            ("{from: 23:00, to: 01:00, days: sat}", "2027-01-02T23:30Z", true),
            ("{from: 23:00, to: 01:00, days: sat}", "2027-01-03T00:30Z", true),
            ("{from: 23:00, to: 01:00, days: sat}", "2027-01-02T00:30Z", false),
            ("{from: 23:00, to: 01:00}", "2027-01-02T12:00Z", false),
            ("{from: 02:00, to: 03:00, timeZone: Europe/Berlin}", "2027-01-04T01:30Z", true),
            ("{from: 02:00, to: 03:00, timeZone: Europe/Berlin}", "2027-07-04T01:30Z", false),
        ] {
            let own = Settings::for_tests(&config(window), "cp1").reboot_window.unwrap();
            assert_eq!(own.is_open(time.parse().unwrap()).unwrap(), is_open, "{window} {time}");
        }
    }

    #[test]
    fn a_mistake_names_its_key() {
        for (window, expected) in [
            ("{from: 2am, to: 05:00}", "from: expected a time of day"),
            ("{from: 02:00, to: 02:00}", "to: must differ"),
            ("{from: 02:00, to: 05:00, days: [t]}", "expected a day of the week"),
            ("{from: 02:00, to: 05:00, timeZone: Berlin}", "no time zone is called `Berlin`"),
        ] {
            let error = Config::parse("f", config(window).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
