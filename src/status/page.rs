//! The live page, and what it is sent at each refresh.

use serde_json::{Value, json};

use super::json_text::escape;
use super::{ClusterPhase, Status};
use crate::error::Result;

/// One document, which needs nothing from elsewhere.
pub(crate) const PAGE: &str = concat!(
    include_str!("page.html"),
    "<style>\n",
    include_str!("page.css"),
    "</style>\n<script>\n",
    include_str!("page.js"),
    "</script>\n",
);

impl Status {
    pub(crate) fn to_page_update(&self) -> String {
        self.with_end(&Value::Null)
    }

    /// The update of a coordinator that stops. A launcher's `outcome` beats the generation's.
    pub(crate) fn to_last_page_update(&self, outcome: Option<&Result<()>>) -> String {
        let (how, cause) = match (outcome, self.phase) {
            _ if self.is_preempted => ("preempted", self.failure.as_ref()),
            (Some(Err(cause)), _) => ("failed", Some(cause)),
            (Some(Ok(())), _) | (None, ClusterPhase::Finished) => ("finished", None),
            (None, ClusterPhase::Failed) => ("failed", self.failure.as_ref()),
            (None, _) if self.holder.is_some() => ("suspended", None),
            (None, _) => ("stopped", None),
        };
        let cause = cause.map(|cause| format!("{}: {}", cause.code(), cause.message()));
        self.with_end(&json!({ "how": how, "cause": cause }))
    }

    fn with_end(&self, end: &Value) -> String {
        let end = escape(&end.to_string());
        format!("{{\"end\":{end},\"status\":{}}}\n", self.to_json())
    }
}
