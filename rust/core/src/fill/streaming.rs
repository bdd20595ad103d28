//! Writes int64 outputs with streaming (non-temporal) stores, which go straight to memory.
//!
//! An ordinary store first reads its cache line. After a training step no line of an output is
//! cached, so streaming halves the traffic. It needs 32-byte stores to gain, and every line must be
//! streamed whole: one ordinary store into a line costs more than streaming saves.

#![allow(unsafe_code)]

use std::arch::x86_64::{__m256i, _mm_sfence, _mm_stream_si64, _mm256_stream_si256};
use std::iter::once;

use bytemuck::{cast, cast_slice_mut, pod_align_to_mut};

use super::{Task, convert_from, examine, pad_of, prefetching};
use crate::number::Element;
use crate::plan::{Origin, Plan, Span};
use crate::{DType, Result};

/// How many values one vector holds.
const LANES: usize = size_of::<__m256i>() / size_of::<i64>();
/// How many values are converted at a time, in a buffer that stays in the cache.
const STAGED: usize = 128;

/// Carries out `task`, or returns `None` if its type or this processor does not allow streaming.
pub(super) fn try_write(task: &mut Task) -> Option<Result<()>> {
    (task.plan.dtype == DType::Int64 && is_x86_feature_detected!("avx2")).then(|| {
        let _fence = Fence;
        // SAFETY: the processor has AVX2, and `_fence` is dropped before anyone can use `task.out`.
        unsafe { write(task.plan, task.spans, task.start, cast_slice_mut(task.out)) }
    })
}

/// Orders the streaming stores before later accesses, also after an error or a panic.
struct Fence;

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: SSE is part of x86-64.
        unsafe { _mm_sfence() }
    }
}

/// Works as the ordinary `write` does, but writes each value exactly once.
///
/// # Safety
///
/// A [`Fence`] must be dropped before `out` is accessed again.
#[target_feature(enable = "avx2")]
unsafe fn write(plan: &Plan, spans: &[Span], start: usize, out: &mut [i64]) -> Result<()> {
    let (pad, mut staged) = (pad_of(plan)?, [0; STAGED + LANES]);
    let mut written = 0;
    for span in prefetching(spans) {
        let at = span.at - start;
        let (gap, target) = out[written..at + span.len].split_at_mut(at - written);
        written = at + span.len;
        // SAFETY: here and below, no place is accessed twice, and the caller drops the fence.
        unsafe { stream(gap, |_| [pad; LANES]) };
        if let Origin::Constant(number) = span.origin
            && let (value, true) = i64::exactly(number)
        {
            // SAFETY: as above.
            unsafe { stream(target, |_| [value; LANES]) };
            continue;
        }
        // With the unaligned start split off, vectors are loaded from `staged` as they were stored.
        let unaligned = pod_align_to_mut::<_, __m256i>(target).0.len();
        let (head, rest) = target.split_at_mut(unaligned);
        let (mut done, mut is_plain) = (0, true);
        for part in once(head).chain(rest.chunks_mut(STAGED)) {
            is_plain &= convert_from(span.origin.skip(done), &mut staged[..part.len()]);
            let vector = |at: usize| *staged[at..].first_chunk().unwrap_or(&[0; LANES]);
            // SAFETY: as above.
            unsafe { stream(part, vector) };
            done += part.len();
        }
        if !is_plain {
            examine::<i64>(plan, span)?;
        }
    }
    // SAFETY: as above.
    unsafe { stream(&mut out[written..], |_| [pad; LANES]) };
    Ok(())
}

/// Fills `target`, where `values(at)` gives the values from its index `at` on.
///
/// # Safety
///
/// The processor must have AVX, and a [`Fence`] must be dropped before `target` is accessed again.
#[inline(always)]
unsafe fn stream(target: &mut [i64], values: impl Fn(usize) -> [i64; LANES]) {
    let (head, vectors, tail) = pod_align_to_mut::<_, __m256i>(target);
    let (vectors_at, tail_at) = (head.len(), head.len() + vectors.len() * LANES);
    // SAFETY: each pointer comes from a mutable reference, so it is valid and aligned.
    unsafe {
        for (at, slot) in head.iter_mut().enumerate() {
            _mm_stream_si64(slot, values(at)[0]);
        }
        for (index, slot) in vectors.iter_mut().enumerate() {
            _mm256_stream_si256(slot, cast(values(vectors_at + index * LANES)));
        }
        for (index, slot) in tail.iter_mut().enumerate() {
            _mm_stream_si64(slot, values(tail_at + index)[0]);
        }
    }
}
