//! The one kernel: carries out plans, writing each value once.

use bytemuck::cast_slice_mut;
use multiversion::multiversion;

use crate::number::{Element, with_element};
use crate::plan::{Plan, Source, Span};
use crate::second_thread::share;
use crate::values::{Values, with_numbers};
use crate::{Error, Fault, Number, Result, Tensor};

/// How many spans ahead to ask for stored values. Shuffled rows are never in the cache.
const PREFETCH_SPANS: usize = 4;
/// How much of a span to ask for. The hardware follows a longer one by itself.
const PREFETCH_BYTES: usize = 1024;
/// Batches from this size on are shared with the second thread.
const SHARED_BYTES: usize = 1 << 20;
/// How much of such a batch a thread takes at a time.
const PART_BYTES: usize = 128 << 10;

/// A stretch of one output, which starts at element `start`, and the spans in it.
struct Part<'a> {
    plan: &'a Plan<'a>,
    spans: &'a [Span<'a>],
    start: usize,
    out: &'a mut [u8],
}

pub(crate) fn fill(plans: &[Plan]) -> Result<Vec<Tensor>> {
    let mut tensors = Vec::with_capacity(plans.len());
    for plan in plans {
        tensors.push(Tensor::new(plan)?);
    }
    let mut wholes = plans.iter().zip(&mut tensors).map(|(plan, tensor)| Part {
        plan,
        spans: &plan.spans,
        start: 0,
        out: tensor.elements_mut(),
    });
    if plans.iter().map(Plan::bytes).sum::<usize>() < SHARED_BYTES {
        wholes.try_for_each(Part::write)?;
    } else {
        share(wholes.flat_map(Part::split).collect(), Part::write)?;
    }
    Ok(tensors)
}

impl<'a> Part<'a> {
    /// Cuts between spans, about every `PART_BYTES`.
    fn split(mut self) -> Vec<Self> {
        let (size, mut parts) = (self.plan.dtype.size(), Vec::new());
        loop {
            let count = (self.spans).partition_point(|it| it.at < self.start + PART_BYTES / size);
            let Some(next) = self.spans.get(count) else {
                parts.push(self);
                return parts;
            };
            let (out, rest) = self.out.split_at_mut((next.at - self.start) * size);
            let (spans, later) = self.spans.split_at(count);
            parts.push(Self { spans, out, ..self });
            (self.spans, self.start, self.out) = (later, next.at, rest);
        }
    }

    fn write(self) -> Result<()> {
        let Self {
            plan,
            spans,
            start,
            out,
        } = self;
        with_element!(plan.dtype, T => write::<T>(plan, spans, start, cast_slice_mut(out)))
            .map_err(|error| error.in_column(plan.column))
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn write<T: Element>(plan: &Plan, spans: &[Span], start: usize, out: &mut [T]) -> Result<()> {
    let (pad, true) = T::exactly(plan.pad) else {
        let (value, dtype) = (plan.pad, plan.dtype);
        return Err(Fault::DoesNotFit { value, dtype }.into());
    };
    spans.iter().take(PREFETCH_SPANS).for_each(prefetch);
    let mut written = 0;
    for (index, span) in spans.iter().enumerate() {
        if let Some(ahead) = spans.get(index + PREFETCH_SPANS) {
            prefetch(ahead);
        }
        let at = span.at - start;
        out[written..at].fill(pad);
        written = at + span.len;
        let target = &mut out[at..written];
        let fits = match span.source {
            Source::Stored(values, first) => {
                with_numbers!(values, first..first + span.len, numbers => convert(numbers, target))
            }
            Source::Constant(value) => {
                let (value, fits) = T::exactly(value);
                target.fill(value);
                fits
            }
            Source::Count(first) => {
                let count = (0..span.len as i64).map(|step| first.wrapping_add(step));
                convert(count.map(Number::Signed), target)
            }
        };
        if !fits {
            return Err(misfit::<T>(plan, span));
        }
    }
    out[written..].fill(pad);
    Ok(())
}

/// Returns whether every number fits. It does not stop early, so that it vectorizes.
#[inline(always)]
fn convert<T: Element>(numbers: impl Iterator<Item = Number>, target: &mut [T]) -> bool {
    let mut all_fit = true;
    for (slot, number) in target.iter_mut().zip(numbers) {
        let (value, fits) = T::exactly(number);
        *slot = value;
        all_fit &= fits;
    }
    all_fit
}

#[cold]
fn misfit<T: Element>(plan: &Plan, span: &Span) -> Error {
    let mut values = (0..span.len).map(|index| span.source.get(index));
    let value = values.find(|&it| !T::exactly(it).1).unwrap_or(plan.pad);
    let dtype = plan.dtype;
    Fault::DoesNotFit { value, dtype }.at(span.row)
}

#[inline(always)]
fn prefetch(span: &Span) {
    if let Source::Stored(values, start) = span.source {
        let bytes = values.bytes(start..start + span.len);
        for line in bytes[..bytes.len().min(PREFETCH_BYTES)].chunks(64) {
            prefetch_line(line);
        }
    }
}

#[inline(always)]
#[allow(unsafe_code, unused_variables)]
fn prefetch_line(line: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch neither reads nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().cast());
    }
}
