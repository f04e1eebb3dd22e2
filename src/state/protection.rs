//! What keeps strangers from a state, which a successor must not weaken.

use crate::error::{Result, error};
use crate::protocol::record;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Protection {
    pub has_token: bool,
    pub encrypts_network: bool,
    pub encrypts_loopback: bool,
    pub demands_certificates: bool,
}
record!(Protection: has_token, encrypts_network, encrypts_loopback, demands_certificates);

impl Protection {
    fn parts(self) -> [(bool, &'static str); 4] {
        [
            (self.has_token, "a token"),
            (self.encrypts_network, "TLS beyond loopback"),
            (self.encrypts_loopback, "TLS on every connection (--tls)"),
            (self.demands_certificates, "client certificates (--tls-ca)"),
        ]
    }

    pub fn check_matches(self, predecessor: Protection) -> Result<()> {
        let pairs = self.parts().into_iter().zip(predecessor.parts());
        let lost = pairs.filter_map(|((has, words), (had, _))| (had && !has).then_some(words));
        match Vec::from_iter(lost).join(" and ") {
            lost if lost.is_empty() => Ok(()),
            lost => Err(error!(
                InvalidArgument,
                "it was served with {lost}, which this coordinator lacks"
            )),
        }
    }
}
