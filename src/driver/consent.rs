//! The operator's agreement to a plan. An answer may take hours, so it holds only for the terms that were shown.

use crate::{base::Refusal, node::Agent};

#[derive(Default)]
pub struct Consent {
    agreed: Option<Vec<String>>,
}

impl Consent {
    pub fn covers(&self, terms: &[String]) -> bool {
        self.agreed.as_deref() == Some(terms)
    }

    /// Afterwards the caller observes and plans again.
    pub async fn ask(&mut self, agent: &Agent, question: &str, terms: Vec<String>) -> Result<(), Refusal> {
        // Other hosts must not wait for a person.
        agent.unlock_cluster().await;
        agent.ask(question).await?;
        self.agreed = Some(terms);
        Ok(())
    }
}
