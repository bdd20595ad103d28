//! One more thread for large batches, since one core cannot saturate memory.
//!
//! The caller never waits for the thread to start, so a busy machine causes no delay. A thread pool
//! such as rayon's would make the caller wait, and would not work after a fork.

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::{Fault, Result};

/// A job that both threads run. Its argument is true on the second thread.
type Work<'a> = &'a (dyn Fn(bool) + Sync);

/// The second thread, locked by the one caller that is using it. If the process forks during that
/// time, the lock stays held in the child, which then works on one thread.
static HELPER: Mutex<Option<Helper>> = Mutex::new(None);

/// How long the thread stays awake for more work. Waking it costs the caller a system call.
const LINGER: Duration = Duration::from_micros(200);
/// Lets the thread watch for an offer without taking its lock.
static OFFERED: AtomicBool = AtomicBool::new(false);
/// Whether work was offered since the last call of `wake_if_expected`.
static EXPECTED: AtomicBool = AtomicBool::new(false);

struct Helper {
    /// The id of the process that started the thread. A forked child inherits this struct but not
    /// the thread.
    process: u32,
    /// The second thread, or `None` if only one thread is allowed or no other could be started.
    thread: Option<Thread>,
    /// The work on offer. The thread keeps this locked for as long as it runs the work.
    offer: Arc<Mutex<Option<Work<'static>>>>,
}

/// Calls `work` on every item, on one or two threads. If several items fail, returns the error of
/// the one that comes first in `items`.
pub(crate) fn share<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    let left = Mutex::new(items.len());
    let items = Mutex::new(items.into_iter().enumerate());
    let errors = Mutex::new(Vec::new());
    // Starting from opposite ends leaves each part of a recycled buffer in one core's cache.
    let next = |is_second| match is_second {
        true => lock(&items).next_back(),
        false => lock(&items).next(),
    };
    with_help(&|is_second| {
        while let Some((index, item)) = next(is_second) {
            if let Err(error) = work(item) {
                lock(&errors).push((index, error));
            }
            *lock(&left) -= 1;
        }
    })?;
    assert_eq!(*lock(&left), 0, "the second thread panicked");
    let first = lock(&errors).drain(..).min_by_key(|(index, _)| *index);
    first.map_or(Ok(()), |(_, error)| Err(error))
}

/// Wakes the second thread if the last batch was shared with it. The next batch is likely to be as
/// large, and the thread can wake up while that batch is planned.
pub(crate) fn wake_if_expected() {
    if !EXPECTED.load(Relaxed) {
        return;
    }
    EXPECTED.store(false, Relaxed);
    if let Ok(helper) = HELPER.try_lock()
        && let Some(helper) = helper.as_ref()
        && helper.process == std::process::id()
        && let Some(thread) = &helper.thread
    {
        thread.unpark();
    }
}

/// Runs `work` on the calling thread. The second thread runs it too, if it takes up the offer
/// before the caller is done.
fn with_help(work: Work) -> Result<()> {
    let mut helper = match HELPER.try_lock() {
        Ok(helper) => helper,
        // An earlier caller panicked in its own part of the work, which does not harm the second
        // thread.
        Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
        Err(TryLockError::WouldBlock) => {
            work(false);
            return Ok(());
        }
    };
    let process = std::process::id();
    // After a fork, the parent's second thread may have held the lock on `offer`. So the inherited
    // helper is forgotten without being dropped.
    std::mem::forget(helper.take_if(|helper| helper.process != process));
    let Helper { thread, offer, .. } = match &mut *helper {
        Some(helper) => helper,
        none => none.insert(Helper::start(process)?),
    };
    let Some(thread) = thread else {
        work(false);
        return Ok(());
    };
    let _withdraw = Withdraw(offer);
    #[allow(unsafe_code)]
    // SAFETY: only the lifetime changes. The thread uses the reference only while it holds the lock
    // on `offer`, and `_withdraw` takes that lock and clears it before this function returns or
    // unwinds.
    let offered = unsafe { std::mem::transmute::<Work, Work<'static>>(work) };
    *lock(offer) = Some(offered);
    OFFERED.store(true, Relaxed);
    EXPECTED.store(true, Relaxed);
    thread.unpark();
    work(false);
    Ok(())
}

/// A guard that takes the offer back when it is dropped. It first waits for the second thread to
/// finish, if that thread is running the work.
struct Withdraw<'a>(&'a Mutex<Option<Work<'static>>>);

impl Drop for Withdraw<'_> {
    fn drop(&mut self) {
        // The second thread is at most on its last item. Spinning until it is done takes less time
        // than sleeping on the lock would.
        let soon = (0..500).find_map(|_| {
            self.0
                .try_lock()
                .inspect_err(|_| std::hint::spin_loop())
                .ok()
        });
        *soon.unwrap_or_else(|| lock(self.0)) = None;
    }
}

impl Helper {
    fn start(process: u32) -> Result<Self> {
        let offer = Arc::new(Mutex::new(None::<Work>));
        let offers = Arc::clone(&offer);
        let serve = move || {
            loop {
                wait_for_offer();
                let mut offer = lock(&offers);
                if let Some(work) = offer.take() {
                    // `share` reports a panic here, because it finds an item unfinished.
                    let _ = catch_unwind(AssertUnwindSafe(|| work(true)));
                }
            }
        };
        let is_wanted = allowed_threads()? > 1;
        let builder = thread::Builder::new().name("padwise-fill".to_owned());
        let handle = is_wanted.then(|| builder.spawn(serve).ok()).flatten();
        Ok(Self {
            process,
            thread: handle.map(|handle| handle.thread().clone()),
            offer,
        })
    }
}

/// Returns `PADWISE_NUM_THREADS` if it is set. Otherwise returns the number of cores, capped by
/// `OMP_NUM_THREADS`, which `torchrun` sets.
fn allowed_threads() -> Result<usize> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let count = |text: &str| text.trim().parse().ok().map(NonZeroUsize::get);
    if let Some(own) = variable("PADWISE_NUM_THREADS") {
        return count(&own).ok_or_else(|| Fault::ThreadCount(own).into());
    }
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    // OpenMP takes a list, with one number for each level of nesting.
    let cap = variable("OMP_NUM_THREADS").and_then(|list| count(list.split(',').next()?));
    Ok(cores.min(cap.unwrap_or(cores)))
}

/// Returns once work is offered. The thread polls for `LINGER`, and then sleeps until it is woken.
fn wait_for_offer() {
    let mut awake_since = Instant::now();
    // The thread spins between yields, because a yield is a system call, during which an offer
    // would go unnoticed.
    let is_offered_soon = || {
        (0..64).any(|_| {
            std::hint::spin_loop();
            OFFERED.load(Relaxed)
        })
    };
    while !is_offered_soon() {
        if awake_since.elapsed() < LINGER {
            thread::yield_now();
        } else {
            thread::park();
            awake_since = Instant::now();
        }
    }
    OFFERED.store(false, Relaxed);
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_callers_each_get_all_items_done_once() {
        let call = || {
            for _ in 0..200 {
                let mut counts = [0; 64];
                let add = |count: &mut i32| {
                    *count += 1;
                    thread::yield_now();
                    Ok(())
                };
                share(counts.iter_mut().collect(), add).unwrap();
                assert_eq!(counts, [1; 64]);
            }
        };
        thread::scope(|scope| [scope.spawn(call), scope.spawn(call)].len());
    }

    #[test]
    fn the_first_error_wins() {
        let fail = |row| {
            if row < 7 {
                Ok(())
            } else {
                Err(Fault::Null.at(row))
            }
        };
        assert_eq!(share((0..500).collect(), fail).unwrap_err().row(), Some(7));
    }

    #[test]
    fn a_panic_on_either_thread_reaches_the_caller() {
        let work = |item| if item == 400 { panic!() } else { Ok(()) };
        let call = || share((0..500).collect(), work);
        assert!(catch_unwind(call).is_err());
    }

    #[test]
    fn the_thread_goes_on_after_a_panic_in_the_caller() {
        if allowed_threads() == Ok(1) {
            return;
        }
        // Other tests may hold the thread for a while, so both steps are tried until they get it.
        let deadline = Instant::now() + Duration::from_secs(30);
        while !HELPER.is_poisoned() {
            let call = || with_help(&|is_second| assert!(is_second));
            assert!(catch_unwind(call).is_err());
        }
        let helped = AtomicBool::new(false);
        while !helped.load(Relaxed) {
            assert!(Instant::now() < deadline, "the second thread never came");
            let work = |is_second| {
                helped.fetch_or(is_second, Relaxed);
                thread::sleep(Duration::from_millis(1));
            };
            with_help(&work).unwrap();
        }
    }
}
