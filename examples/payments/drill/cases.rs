//! What goes wrong in each payment of the drill, and what must be left of it.

use std::fmt;

use crate::provider::server::Fault;

#[derive(Clone, Copy, Default)]
pub struct Case {
    /// A server is killed at each of these in turn, and another takes its place.
    pub kills: &'static [&'static str],
    pub fault: Option<Fault>,
    pub is_over_the_limit: bool,
    /// The client does not retry, so the reconciler has to end the payment.
    pub client_leaves: bool,
    /// The reconciler finds it too old to finish.
    pub is_late: bool,
}

pub fn all() -> Vec<Case> {
    let killed = |kills| Case { kills, ..Case::default() };
    let left = |kills| Case { client_leaves: true, ..killed(kills) };
    let late = |kills| Case { is_late: true, ..left(kills) };
    vec![
        killed(&[]),
        killed(&["before reserve"]),
        killed(&["after reserve"]),
        killed(&["before charge"]),
        killed(&["after charge"]),
        killed(&["before book"]),
        killed(&["after book"]),
        killed(&["before receipt"]),
        killed(&["after receipt"]),
        killed(&["before the reply"]),
        Case { fault: Some(Fault::Timeout), ..Case::default() },
        Case { fault: Some(Fault::LostReply), ..Case::default() },
        Case { is_over_the_limit: true, ..killed(&["after charge"]) },
        left(&["after reserve"]),
        left(&["after charge"]),
        late(&["before charge"]),
        late(&["after charge"]),
        late(&["after charge", "after refund"]),
    ]
}

impl Case {
    /// The client's status, and the counts in the order of the table's columns.
    pub fn expected(&self) -> (u16, [i64; 6]) {
        match self.kills {
            _ if self.is_over_the_limit => (402, [0, 0, 1, 1, 0, 0]),
            ["before charge"] if self.is_late => (410, [0, 0, 1, 1, 0, 0]),
            _ if self.is_late => (410, [1, 1, 1, 1, 0, 0]),
            _ => (201, [1, 0, 1, 0, 1, 1]),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = match (self.kills, self.fault) {
            (_, Some(Fault::Timeout)) => "the provider times out".to_owned(),
            (_, Some(Fault::LostReply)) => "the provider's reply is lost".to_owned(),
            ([], None) => "nothing".to_owned(),
            (kills, None) => format!("killed {}", kills.join(" and ")),
        };
        let remark = match self {
            Self { is_over_the_limit: true, .. } => "; card declined",
            Self { is_late: true, .. } => "; client left long ago",
            Self { client_leaves: true, .. } => "; client left",
            _ => "",
        };
        f.pad(&(event + remark))
    }
}
