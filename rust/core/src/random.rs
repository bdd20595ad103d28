//! Seeded random numbers that are the same in every version of padwise.
//!
//! Stored loader states rely on a seed giving the same order in every release. `rand` promises
//! that for its generators but not for its shuffles and ranges, so those few lines live here.

use rand_xoshiro::rand_core::{Rng, SeedableRng};
use rand_xoshiro::{SplitMix64, Xoshiro256PlusPlus};

use crate::Result;
use crate::interrupt::Pulse;
use crate::prefetch::prefetch;

const SWAPS_AHEAD: usize = 64;

/// Returns a seed that depends on all of `parts` and on their order.
pub fn mix(parts: &[u64]) -> u64 {
    let step = |state: u64| SplitMix64::seed_from_u64(state).next_u64();
    (parts.iter()).fold(0, |state, part| step(step(state) ^ part))
}

/// Returns the numbers below `len` in a random order.
pub fn permutation(len: usize, seed: u64) -> Result<Vec<i64>> {
    let mut order = crate::pool::with_capacity(len)?;
    order.extend(0..len as i64);
    Random::new(seed).shuffle(&mut order, &mut Pulse::default())?;
    Ok(order)
}

pub(crate) struct Random(Xoshiro256PlusPlus);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Xoshiro256PlusPlus::seed_from_u64(seed))
    }

    /// Returns a random number below `bound`, with a bias of at most `bound / 2^64`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.next_u64()) * bound as u128) >> 64) as usize
    }

    /// Returns a random number in `[0, 1)`.
    pub fn unit(&mut self) -> f64 {
        (self.0.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    pub fn shuffle<T>(&mut self, items: &mut [T], pulse: &mut Pulse) -> Result<()> {
        // This is a Fisher-Yates shuffle that draws several partners ahead, so that their cache
        // misses overlap. Drawing ahead does not change the result.
        let mut partners = [0; SWAPS_AHEAD];
        let mut end = items.len();
        while end > 1 {
            let lasts = (end.saturating_sub(SWAPS_AHEAD).max(1)..end).rev();
            for (partner, last) in partners.iter_mut().zip(lasts.clone()) {
                *partner = self.below(last + 1);
                prefetch(items.get(*partner));
            }
            for (&partner, last) in partners.iter().zip(lasts) {
                items.swap(last, partner);
                end = last;
            }
            pulse.steps(SWAPS_AHEAD)?;
        }
        Ok(())
    }

    pub fn gaps(&mut self, probability: f64) -> Gaps {
        Gaps {
            random: Self::new(self.0.next_u64()),
            log_failure: (-probability).ln_1p(),
        }
    }
}

/// A geometric distribution: the number of failures before each success in independent trials.
pub(crate) struct Gaps {
    random: Random,
    log_failure: f64,
}

impl Gaps {
    pub fn next_gap(&mut self) -> usize {
        if self.log_failure == 0.0 {
            return usize::MAX;
        }
        ((1.0 - self.random.unit()).ln() / self.log_failure) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_is_about_as_likely() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..24_000 {
            *counts.entry(permutation(4, seed).unwrap()).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 24);
        assert!(counts.values().all(|count| (850..1150).contains(count)));
    }

    #[test]
    fn mixing_depends_on_order_and_count() {
        assert_ne!(mix(&[1, 2]), mix(&[2, 1]));
        assert_ne!(mix(&[0]), mix(&[0, 0]));
    }

    #[test]
    fn gaps_have_the_right_mean_and_extremes() {
        let mut random = Random::new(0);
        let mut gaps = random.gaps(0.2);
        let total: usize = (0..100_000).map(|_| gaps.next_gap()).sum();
        assert!((395_000..405_000).contains(&total));
        assert_eq!(random.gaps(1.0).next_gap(), 0);
        assert_eq!(random.gaps(0.0).next_gap(), usize::MAX);
    }
}
