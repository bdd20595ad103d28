//! The fuzzer's check, on seeded input.

mod model;

use rand_xoshiro::Xoshiro256PlusPlus;
use rand_xoshiro::rand_core::{Rng, SeedableRng};

#[test]
fn random_cases_match_the_reference() {
    const CASES: usize = 10_000;
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut bytes = [0; 1024];
    let mut check = || {
        random.fill_bytes(&mut bytes);
        model::check(&bytes)
    };
    let batches = (0..CASES).filter(|_| check()).count();
    let share = CASES / 10..CASES * 9 / 10;
    assert!(share.contains(&batches), "{batches} cases made a batch");
}
