//! Lets the host stop a loop over a whole dataset, as on Ctrl-C.

use std::sync::OnceLock;

use crate::{Fault, Result};

/// A loop takes some tens of milliseconds for this many steps. Asking more often would slow it
/// down, since the host may have to wait for a lock before it can answer.
const STEPS_BETWEEN_ASKING: usize = 1 << 22;

static SHOULD_STOP: OnceLock<fn() -> bool> = OnceLock::new();

/// Sets the function that long loops ask, on their own thread, whether they should stop. If it
/// says so, they fail with [`Fault::Interrupted`]. Only the first call has an effect.
pub fn interrupt_when(should_stop: fn() -> bool) {
    SHOULD_STOP.get_or_init(|| should_stop);
}

/// Counts the steps of a call, and asks now and then whether the call should stop.
#[derive(Default)]
pub(crate) struct Pulse(usize);

impl Pulse {
    #[inline(always)]
    pub fn step(&mut self) -> Result<()> {
        self.steps(1)
    }

    #[inline(always)]
    pub fn steps(&mut self, count: usize) -> Result<()> {
        self.0 += count;
        if self.0 < STEPS_BETWEEN_ASKING {
            return Ok(());
        }
        self.0 = 0;
        ask()
    }
}

#[cold]
fn ask() -> Result<()> {
    match SHOULD_STOP.get() {
        Some(should_stop) if should_stop() => Err(Fault::Interrupted.into()),
        _ => Ok(()),
    }
}
