//! Software prefetching. Shuffled rows are rarely in the cache, and asking for them early lets the
//! waits for memory overlap.

pub(crate) const CACHE_LINE: usize = 64;
/// How many rows ahead to prefetch a value. The hardware prefetcher follows only a few arrays by
/// itself.
pub(crate) const ROWS_AHEAD: usize = 32;

#[inline(always)]
#[allow(unsafe_code, unused_variables)]
pub(crate) fn prefetch<T>(value: Option<&T>) {
    #[cfg(target_arch = "x86_64")]
    if let Some(value) = value {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: SSE is part of x86-64, and a prefetch neither reads nor faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast()) }
    }
}
