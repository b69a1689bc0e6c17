//! Waits that always end, and that then say what they last saw.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::time::Instant;

use super::events::{Event, emit};

/// A check's way to end a wait early.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Hopeless(pub String);

/// Repeats `check` until it succeeds. Its error is what it saw instead.
pub async fn wait_for<T>(what: &str, limit: Duration, mut check: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    let mut next_report = Duration::from_secs(5);
    let mut seen = String::from("no answer");
    loop {
        match tokio::time::timeout(limit.saturating_sub(start.elapsed()), check()).await {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) if error.is::<Hopeless>() => bail!("gave up waiting for {what}: {error:#}"),
            Ok(Err(error)) => seen = format!("{error:#}"),
            Err(_) => {}
        }
        let waited = start.elapsed();
        if waited >= limit {
            bail!("waited {} s for {what}; last seen: {seen}", limit.as_secs());
        }
        if waited >= next_report {
            next_report = waited + Duration::from_secs(10);
            emit(Event::Waiting { what: what.into(), seen: seen.clone() });
        }
        // Often at first, when the answer is likely to come soon.
        tokio::time::sleep((waited / 40).clamp(Duration::from_millis(100), Duration::from_secs(1))).await;
    }
}

/// For a change that is safe to repeat, sent to a server that may have only just started.
pub async fn retry<T>(what: &str, change: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    wait_for(what, Duration::from_secs(60), change).await
}

/// Bounds one request.
pub async fn within<T, E: Into<anyhow::Error>>(
    limit: Duration,
    request: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    tokio::time::timeout(limit, request).await.map_err(|_| anyhow!("no answer within {limit:?}"))?.map_err(Into::into)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_wait_that_runs_out_reports_the_last_thing_seen() {
        let error =
            wait_for::<()>("the door", Duration::from_millis(1), async || bail!("still shut")).await.unwrap_err();
        assert_eq!(error.to_string(), "waited 0 s for the door; last seen: still shut");
    }

    #[tokio::test]
    async fn a_hopeless_wait_ends_at_once() {
        let mut checks = 0;
        let check = async || {
            checks += 1;
            Err::<(), _>(Hopeless("bricked up".into()).into())
        };
        assert!(wait_for("the door", Duration::from_secs(3600), check).await.is_err());
        assert_eq!(checks, 1);
    }
}
