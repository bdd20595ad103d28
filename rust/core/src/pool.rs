//! Recycled memory for outputs. Touching a fresh page costs far more than filling it.

use std::sync::{Mutex, MutexGuard};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use crate::{Fault, Result};

const MAX_IDLE_BYTES: usize = 256 << 20;
const MAX_IDLE_BLOCKS: usize = 64;
/// Blocks from this size on are mapped, so that they can use huge pages.
const MAPPED_BYTES: usize = 1 << 20;

/// Idle blocks, the most recently used last.
static IDLE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

/// Initialized memory of arbitrary content, aligned to a cache line. It returns to the pool when it
/// is dropped.
pub(crate) struct Buffer {
    block: Block,
    len: usize,
}

enum Block {
    Heap(Vec<CacheLine>),
    Mapped(MmapMut),
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; crate::prefetch::CACHE_LINE]);

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        // Batches vary in size, and rounding up lets them share blocks.
        let capacity = match len {
            ..=MAX_IDLE_BYTES => len.next_power_of_two().max(size_of::<CacheLine>()),
            _ => len,
        };
        let recycled = idle().and_then(|mut idle| {
            let found = idle.iter().rposition(|it| it.bytes().len() == capacity)?;
            Some(idle.remove(found))
        });
        let block = recycled.map_or_else(|| Block::new(capacity), Ok)?;
        Ok(Self { block, len })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.block.bytes()[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        match &mut self.block {
            Block::Heap(lines) => &mut bytemuck::cast_slice_mut(lines)[..self.len],
            Block::Mapped(map) => &mut map[..self.len],
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let block = std::mem::replace(&mut self.block, Block::Heap(Vec::new()));
        // `evicted` is declared before the guard, so that its blocks are unmapped after the lock is
        // released.
        let mut evicted = Vec::new();
        if block.bytes().len() <= MAX_IDLE_BYTES
            && let Some(mut idle) = idle()
        {
            idle.push(block);
            let mut bytes: usize = idle.iter().map(|block| block.bytes().len()).sum();
            while bytes > MAX_IDLE_BYTES || idle.len() > MAX_IDLE_BLOCKS {
                bytes -= idle[0].bytes().len();
                evicted.push(idle.remove(0));
            }
        }
    }
}

impl Block {
    fn new(capacity: usize) -> Result<Self> {
        if capacity < MAPPED_BYTES {
            let mut lines = with_capacity(capacity / size_of::<CacheLine>())?;
            lines.resize(capacity / size_of::<CacheLine>(), CacheLine::zeroed());
            return Ok(Self::Heap(lines));
        }
        let map = MmapMut::map_anon(capacity).map_err(|_| Fault::OutOfMemory(capacity))?;
        // This is only a hint. The memory works the same if the kernel refuses it.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self::Mapped(map))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines) => bytemuck::cast_slice(lines),
            Self::Mapped(map) => map,
        }
    }
}

/// Locks the idle blocks, or returns `None` if a short spin does not get the lock. Blocking could
/// last for ever, because in a forked child the thread that held the lock no longer exists.
fn idle() -> Option<MutexGuard<'static, Vec<Block>>> {
    (0..100).find_map(|_| IDLE.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}

/// Works as `Vec::with_capacity` does, but returns an error instead of aborting when memory runs
/// out. It is meant for sizes that depend on the input.
pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    (items.try_reserve_exact(len))
        .map_err(|_| Fault::OutOfMemory(len.saturating_mul(size_of::<T>())))?;
    #[cfg(target_os = "linux")]
    advise_huge_pages(items.spare_capacity_mut());
    Ok(items)
}

/// Asks the kernel to back `memory` with huge pages. An order of many rows is read at random, which
/// with small pages misses the TLB at every row.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn advise_huge_pages<T>(memory: &mut [T]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = memory.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let len = size_of_val(memory).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range lies within `memory`, and this advice changes no content.
        unsafe { libc::madvise(start.add(skipped).cast(), len, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These checks share one test, because the pool is shared by the whole process.
    #[test]
    fn recycles_only_dropped_buffers_within_its_bounds() {
        let mut first = Buffer::new(3 << 20).unwrap();
        first.bytes_mut()[0] = 7;
        assert_eq!(Buffer::new(3 << 20).unwrap().bytes()[0], 0);
        drop(first);
        assert_eq!(Buffer::new((3 << 20) + 1).unwrap().bytes()[0], 7);

        let many: Vec<_> = (0..100).map(|_| Buffer::new(8 << 20).unwrap()).collect();
        drop(many);
        let idle = IDLE.lock().unwrap();
        assert!(idle.iter().map(|it| it.bytes().len()).sum::<usize>() <= MAX_IDLE_BYTES);

        // The lock is still held, as it may be after a fork.
        assert_eq!(Buffer::new(100).unwrap().bytes().len(), 100);
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        assert!(Buffer::new(usize::MAX / 2).is_err());
    }
}
