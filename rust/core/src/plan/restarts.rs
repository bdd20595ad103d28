//! Finds where stored positions restart, which is how some trainers mark packed documents.

use super::{Origin, Span};
use crate::values::falls;
use crate::{Fault, Result};

/// A token whose stored position is no higher than that of the token before it in its line.
pub(super) struct Restart {
    /// Where the token lies in the grid.
    pub at: usize,
    pub position: Option<i64>,
    pub row: usize,
}

/// Returns the restarts in `positions`, which must be placed on the grid, in ascending order.
pub(super) fn restarts(positions: &[Span]) -> Vec<Restart> {
    let mut found = Vec::new();
    let mut previous: Option<&Span> = None;
    for span in positions.iter().filter(|span| span.len > 0) {
        let restart = |index| Restart {
            at: span.at + index,
            position: span.origin.get(index).integer(),
            row: span.row,
        };
        let before = (previous.filter(|previous| previous.line == span.line))
            .and_then(|previous| previous.origin.get(previous.len - 1).integer());
        found.extend(falls(before, span.origin.get(0)).then(|| restart(0)));
        if let Origin::Stored(values, start) = span.origin {
            let mut done = values.rising(start..start + span.len);
            while done < span.len {
                found.push(restart(done));
                done += values.rising(start + done..start + span.len);
            }
        }
        previous = Some(span);
    }
    found
}

/// Returns the position at which each document starts, or `None` if there is no restart.
///
/// All restarts must go back to one position, and no stored position may be lower. Anything else,
/// such as the `[0, 1, 2, 1, 2]` of two answers to one prompt, is not a row of packed documents.
pub(super) fn first_position(positions: &[Span], restarts: &[Restart]) -> Result<Option<i64>> {
    let firsts = positions.iter().filter(|span| span.len > 0);
    let firsts = firsts.filter_map(|span| span.origin.get(0).integer());
    let lowest = (firsts.chain(restarts.iter().filter_map(|restart| restart.position))).min();
    match restarts.iter().find(|restart| restart.position != lowest) {
        Some(restart) => Err(Fault::TangledPositions.at(restart.row)),
        None => Ok(lowest.filter(|_| !restarts.is_empty())),
    }
}
