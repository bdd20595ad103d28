//! Cuts rows to a length as the tokenizer does.

use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct Truncation {
    pub max_length: usize,
    direction: Direction,
    strategy: Strategy,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Direction {
    Left,
    Right,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Strategy {
    LongestFirst,
    OnlyFirst,
    OnlySecond,
}

impl Truncation {
    /// Returns how many tokens two texts of the given lengths keep beside `added` special tokens.
    /// Returns `None` where the tokenizer raises an error.
    pub fn shares(&self, first: usize, second: usize, added: usize) -> Option<(usize, usize)> {
        let room = self.max_length.checked_sub(added)?;
        let beside = |other: usize| room.checked_sub(other).filter(|&rest| rest > 0);
        let shorter = first.min(second).min(room / 2);
        Some(match self.strategy {
            _ if first + second <= room => (first, second),
            _ if room == 0 => (0, 0),
            Strategy::LongestFirst if first <= second => (shorter, room - shorter),
            Strategy::LongestFirst => (room - shorter, shorter),
            Strategy::OnlyFirst => (beside(second)?, second),
            Strategy::OnlySecond => (first, beside(first)?),
        })
    }

    pub fn cut<T>(&self, values: &mut Vec<T>, length: usize) {
        match self.direction {
            Direction::Left => _ = values.drain(..values.len().saturating_sub(length)),
            Direction::Right => values.truncate(length),
        }
    }
}
