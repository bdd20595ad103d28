//! Streaming stores, which write whole cache lines to memory without reading them first.
//!
//! An ordinary store first fetches its line. That costs nothing while the line is still in a cache,
//! as when batches are made back to back. But a training step empties the caches, and a large batch
//! then spends most of its time fetching what it is about to overwrite.

use std::sync::Mutex;
use std::time::{Duration, Instant};

/// After a pause this long, other work has probably pushed the last batch out of the caches.
const COLD_AFTER: Duration = Duration::from_millis(5);

static LAST_LARGE_FILL: Mutex<Option<Instant>> = Mutex::new(None);

/// Runs `fill` for a large batch, and tells it whether streaming stores would pay.
pub(crate) fn timing_large_fill<T>(fill: impl FnOnce(bool) -> T) -> T {
    // Neither lock waits, since a fork may have left it held.
    let last = LAST_LARGE_FILL.try_lock().ok().and_then(|last| *last);
    let is_cold = last.is_some_and(|last| last.elapsed() > COLD_AFTER);
    let filled = fill(cfg!(target_arch = "x86_64") && is_cold);
    if let Ok(mut last) = LAST_LARGE_FILL.try_lock() {
        *last = Some(Instant::now());
    }
    filled
}

/// Copies into memory with streaming stores. Dropping it orders them before all later stores.
pub(crate) struct Streamer;

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86_64 {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    use crate::pool::CacheLine;

    impl super::Streamer {
        /// # Safety
        ///
        /// Nothing may read or write `target` until `self` has been dropped.
        pub unsafe fn copy(&self, source: &[u8], target: &mut [u8]) {
            let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, CacheLine>(target);
            let (first, rest) = source.split_at(head.len());
            let (whole, last) = rest.split_at(size_of_val(lines));
            head.copy_from_slice(first);
            let slots: &mut [__m128i] = bytemuck::cast_slice_mut(lines);
            for (slot, bytes) in slots
                .iter_mut()
                .zip(whole.chunks_exact(size_of::<__m128i>()))
            {
                // SAFETY: SSE2 is part of x86-64, and `slot` is a valid, aligned reference. The
                // caller leaves it alone until the fence in `drop`.
                unsafe { _mm_stream_si128(slot, bytemuck::pod_read_unaligned(bytes)) }
            }
            tail.copy_from_slice(last);
        }
    }

    impl Drop for super::Streamer {
        fn drop(&mut self) {
            // SAFETY: SSE is part of x86-64.
            unsafe { _mm_sfence() }
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[allow(unsafe_code)]
impl Streamer {
    pub unsafe fn copy(&self, source: &[u8], target: &mut [u8]) {
        target.copy_from_slice(source);
    }
}
