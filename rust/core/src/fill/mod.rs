//! The kernel that carries out plans, in one pass over each output.

#[cfg(target_arch = "x86_64")]
mod streaming;

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::cast_slice_mut;
use multiversion::multiversion;

use crate::number::{Element, with_element};
use crate::plan::{Origin, Plan, Span};
use crate::prefetch::{CACHE_LINE, prefetch};
use crate::second_thread::share;
use crate::values::{Values, with_numbers};
use crate::{Fault, Number, Result, Tensor};

/// How many spans ahead to prefetch stored values.
const PREFETCH_SPANS: usize = 4;
/// How many bytes of a span to prefetch. The hardware follows a longer span by itself.
const PREFETCH_BYTES: usize = 4096;
/// How many spans to touch at the start, so that their page-table walks overlap.
const TOUCHED_SPANS: usize = 64;
/// How many bytes one iteration of a vectorized loop writes.
const BLOCK_BYTES: usize = 128;
/// A batch of at least this size is shared with the second thread.
const SHARED_BYTES: usize = 1 << 20;
/// How many bytes of a shared batch a thread takes at a time.
const TASK_BYTES: usize = 128 << 10;
/// After a pause of this length, other work has probably pushed the pool out of the caches.
const COLD_AFTER: Duration = Duration::from_millis(2);

/// When the last shared batch was finished. It is only ever taken with `try_lock`, because a fork
/// may leave it locked.
static LAST_SHARED: Mutex<Option<Instant>> = Mutex::new(None);

/// What happens to the outputs after the fill.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Outputs {
    /// padwise reads them next, so they should stay in the cache.
    ReadNext,
    HandedOut,
}

/// A stretch of one output, which starts at element `start`, and the spans in it.
struct Task<'a> {
    plan: &'a Plan<'a>,
    spans: &'a [Span<'a>],
    start: usize,
    out: &'a mut [u8],
}

/// Allocates and writes one tensor for each plan.
pub(crate) fn fill(plans: &[Plan], outputs: Outputs) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(plans.len());
    // The pool is last in, first out. Allocating in reverse gives each output the buffer that it
    // had in the last batch, which is still in the cache of the core that will write it.
    for plan in plans.iter().rev() {
        tensors.push(Tensor::new(plan)?);
    }
    tensors.reverse();
    let mut wholes = plans.iter().zip(&mut tensors).map(|(plan, tensor)| Task {
        plan,
        spans: &plan.spans,
        start: 0,
        out: tensor.elements_mut(),
    });
    if plans.iter().map(Plan::bytes).sum::<usize>() < SHARED_BYTES {
        wholes.try_for_each(|task| task.write(false))?;
        return Ok(tensors);
    }
    let is_warm = |last: Option<Instant>| last.is_some_and(|last| last.elapsed() < COLD_AFTER);
    let is_cold = LAST_SHARED.try_lock().is_ok_and(|last| !is_warm(*last));
    let streams = is_cold && outputs == Outputs::HandedOut;
    let tasks = wholes.flat_map(Task::split).collect();
    share(tasks, |task: Task| task.write(streams))?;
    if let Ok(mut last) = LAST_SHARED.try_lock() {
        *last = Some(Instant::now());
    }
    Ok(tensors)
}

impl<'a> Task<'a> {
    /// Splits the task into tasks of about `TASK_BYTES`, cutting only between spans.
    fn split(mut self) -> Vec<Self> {
        let (size, mut tasks) = (self.plan.dtype.size(), Vec::new());
        loop {
            let count = (self.spans).partition_point(|it| it.at < self.start + TASK_BYTES / size);
            let Some(next) = self.spans.get(count) else {
                tasks.push(self);
                return tasks;
            };
            let (out, rest) = self.out.split_at_mut((next.at - self.start) * size);
            let (spans, later) = self.spans.split_at(count);
            tasks.push(Self { spans, out, ..self });
            (self.spans, self.start, self.out) = (later, next.at, rest);
        }
    }

    fn write(mut self, streams: bool) -> Result<()> {
        let streamed = streams.then(|| streaming::try_write(&mut self)).flatten();
        let Self {
            plan,
            spans,
            start,
            out,
        } = self;
        let ordinary =
            || with_element!(plan.dtype, T => write::<T>(plan, spans, start, cast_slice_mut(out)));
        (streamed.unwrap_or_else(ordinary)).map_err(|error| error.in_column(plan.column))
    }
}

/// Other processors have no streaming stores that padwise uses.
#[cfg(not(target_arch = "x86_64"))]
mod streaming {
    pub(super) fn try_write(_: &mut super::Task) -> Option<crate::Result<()>> {
        None
    }
}

/// Writes `spans` to `out`, with padding between them. `out` begins at element `start` of the
/// output.
#[multiversion(targets("x86_64+avx2"))]
fn write<T: Element>(plan: &Plan, spans: &[Span], start: usize, out: &mut [T]) -> Result<()> {
    let pad = pad_of(plan)?;
    let mut written = 0;
    for span in prefetching(spans) {
        let at = span.at - start;
        in_blocks(out, written..at).fill(pad);
        written = at + span.len;
        if !convert_from(span.origin, in_blocks(out, at..written)) {
            examine::<T>(plan, span)?;
        }
    }
    out[written..].fill(pad);
    Ok(())
}

#[inline(always)]
fn pad_of<T: Element>(plan: &Plan) -> Result<T> {
    let (value, dtype) = (plan.pad, plan.dtype);
    match T::exactly(value) {
        (pad, true) => Ok(pad),
        _ => Err(Fault::DoesNotFit { value, dtype }.into()),
    }
}

/// Fills `target` with the values of `origin`, or as much of it as there are stored values for.
/// Returns what `convert` does.
#[inline(always)]
fn convert_from<T: Element>(origin: Origin, target: &mut [T]) -> bool {
    match origin {
        Origin::Stored(values, first) => {
            let read = first..values.len().min(first + target.len());
            with_numbers!(values, read, numbers => convert(numbers, target))
        }
        Origin::Constant(value) => {
            target.fill(T::exactly(value).0);
            T::is_plain(value)
        }
        Origin::Count(first) => {
            let count = (0..target.len() as i64).map(|step| first.wrapping_add(step));
            convert(count.map(Number::Signed), target)
        }
    }
}

/// Returns `range` of `out`, extended to whole blocks, because the tail of a loop costs more than a
/// block. What is written beyond `range` is overwritten by the gap or the span that follows.
#[inline(always)]
fn in_blocks<T>(out: &mut [T], range: Range<usize>) -> &mut [T] {
    let len = range.len().next_multiple_of(BLOCK_BYTES / size_of::<T>());
    let end = out.len().min(range.start + len);
    &mut out[range.start..end]
}

/// Converts `numbers` into `target`, and returns whether all were plain, so that `examine` is not
/// needed. The loop does not stop early, so that it vectorizes.
#[inline(always)]
fn convert<T: Element>(numbers: impl Iterator<Item = Number>, target: &mut [T]) -> bool {
    let mut all_plain = true;
    for (slot, number) in target.iter_mut().zip(numbers) {
        *slot = T::exactly(number).0;
        all_plain &= T::is_plain(number);
    }
    all_plain
}

/// Returns an error if a value of `span` does not fit `T`, and sets `plan.rounded` if a whole
/// number is rounded.
#[cold]
fn examine<T: Element>(plan: &Plan, span: &Span) -> Result<()> {
    for value in (0..span.len).map(|index| span.origin.get(index)) {
        let (converted, true) = T::exactly(value) else {
            let dtype = plan.dtype;
            return Err(Fault::DoesNotFit { value, dtype }.at(span.row));
        };
        let (wide, _) = f64::exactly(value);
        if wide.fract() == 0.0 && f64::exactly(converted.number()).0 != wide {
            plan.rounded.store(true, Relaxed);
        }
    }
    Ok(())
}

/// Yields `spans`, and meanwhile prefetches the one that is a few places ahead.
#[inline(always)]
fn prefetching<'a>(spans: &'a [Span]) -> impl Iterator<Item = &'a Span<'a>> {
    for (index, span) in spans.iter().enumerate().take(TOUCHED_SPANS) {
        let is_soon = index < PREFETCH_SPANS;
        prefetch_span(span, if is_soon { PREFETCH_BYTES } else { 1 });
    }
    spans.iter().enumerate().map(
        #[inline(always)]
        |(index, span)| {
            if let Some(ahead) = spans.get(index + PREFETCH_SPANS) {
                prefetch_span(ahead, PREFETCH_BYTES);
            }
            span
        },
    )
}

#[inline(always)]
fn prefetch_span(span: &Span, most: usize) {
    if let Origin::Stored(values, start) = span.origin {
        let bytes = values.bytes(start..start + span.len);
        let bytes = &bytes[..bytes.len().min(most)];
        for line in bytes.chunks(CACHE_LINE) {
            prefetch(line.first());
        }
        prefetch(bytes.last());
    }
}
