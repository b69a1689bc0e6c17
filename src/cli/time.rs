//! A moment as people type it.

use anyhow::Result;
use jiff::{
    Timestamp, civil,
    tz::{Disambiguation, TimeZone},
};

use crate::{
    backup::stream::Goal,
    base::{Usage, clock},
    config::parse_duration,
    host::Host,
};

/// The host's zone, since a container's own is UTC whatever the operator's clock shows. `TZ` wins.
pub fn zone(host: &Host) -> TimeZone {
    let file = host.read("/etc/localtime").ok().flatten().filter(|_| std::env::var_os("TZ").is_none());
    file.and_then(|file| TimeZone::tzif("local", &file.content).ok()).unwrap_or_else(TimeZone::system)
}

pub fn read(host: &Host, flag: &str, text: &str) -> Result<Timestamp> {
    Ok(parse(text, clock::now(), &zone(host)).map_err(|why| Usage(format!("{flag} `{text}`: {why}")))?)
}

/// Digits alone are a revision.
pub fn moment(host: &Host, flag: &str, text: &str) -> Result<Goal> {
    let revision = text.trim().parse().ok().filter(|number| *number > 0);
    revision.map_or_else(|| read(host, flag, text).map(Goal::Time), |number| Ok(Goal::Revision(number)))
}

fn parse(text: &str, now: Timestamp, zone: &TimeZone) -> Result<Timestamp, String> {
    const EXPECTED: &str = "expected a time such as 2026-03-01T12:00:00Z, '2026-03-01 13:00', 13:00:30 or '10m ago'";
    let text = text.trim().to_lowercase();
    if let Some(span) = text.strip_suffix("ago").or((text == "now").then_some("0s")) {
        let span = span
            .trim()
            .parse::<jiff::SignedDuration>()
            .ok()
            .filter(|span| !span.is_negative())
            .or_else(|| parse_duration(&span.replace("days", "d").replace("day", "d")).ok()?.try_into().ok());
        return span.and_then(|span| now.checked_sub(span).ok()).ok_or(EXPECTED.into());
    }
    let (text, zone) = text.strip_suffix("utc").map_or((&*text, zone.clone()), |text| (text.trim(), TimeZone::UTC));
    // As `date` and Go print it, with a space before the offset.
    if let Ok(time) = text.replace(" +", "+").replace(" -", "-").parse() {
        return Ok(time);
    }
    let today = || {
        let time: civil::Time = format!("{}{text}", if text.find(':') == Some(1) { "0" } else { "" }).parse().ok()?;
        Some(now.to_zoned(zone.clone()).date().to_datetime(time))
    };
    // Digits alone, or a time of day with an offset, would be read as something that was not meant.
    let is_time_of_day = text.contains(':') && text.chars().all(|it| it.is_ascii_digit() || ":.".contains(it));
    let local = if is_time_of_day { today() } else { text.parse().ok().filter(|_| text.contains('-')) };
    let time = zone.to_ambiguous_timestamp(local.ok_or(EXPECTED)?).disambiguate(Disambiguation::Reject);
    time.map_err(|_| "the clocks were changed at that time, so add the offset from UTC, as in +01:00".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_it_is_typed_and_never_guessed() {
        let (now, zone) =
            ("2026-03-01T12:00:00Z".parse().unwrap(), TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap());
        for (text, expected) in [
            ("2026-03-01T10:00:00.25Z", "2026-03-01T10:00:00.25Z"),
            (" 2026-03-01 10:00:00 +02:00\n", "2026-03-01T08:00:00Z"),
            ("2026-03-01 10:00", "2026-03-01T09:00:00Z"),
            ("2026-03-01 10:00 UTC", "2026-03-01T10:00:00Z"),
            ("2026-02-28", "2026-02-27T23:00:00Z"),
            ("9:30", "2026-03-01T08:30:00Z"),
            ("12:59:30", "2026-03-01T11:59:30Z"),
            ("10m ago", "2026-03-01T11:50:00Z"),
            ("1 hour 30 minutes Ago", "2026-03-01T10:30:00Z"),
            ("2 days ago", "2026-02-27T12:00:00Z"),
            ("now", "2026-03-01T12:00:00Z"),
            ("2026-10-25 02:30", "the clocks were changed"),
            ("2026-03-29 02:30", "the clocks were changed"),
            ("10m", "expected"),
            ("-10m ago", "expected"),
            ("ago", "expected"),
            ("20260301", "expected"),
            ("10:00+05:00", "expected"),
        ] {
            let found = parse(text, now, &zone).map_or_else(|why| why, |time| time.to_string());
            assert!(found.starts_with(expected), "{text}: {found}");
        }
        for text in ["2026-03-01 10:00:00 +02:00", "9999999h ago"] {
            crate::fuzz::text(text, |text| drop(parse(&String::from_utf8_lossy(text), now, &zone)));
        }
    }
}
