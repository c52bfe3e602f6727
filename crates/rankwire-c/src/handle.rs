//! Handles, which C sees as pointers. They are numbers, and are never followed.
//!
//! A handle names a *slot* of one table, the kind of thing there, and the slot's *generation*. The
//! slot's word is that handle while the thing lives, so a stale one never matches. The slot also does
//! at run time what borrowing does in Rust, and fails where a lock would wait:
//!
//! 1. The first user sets `READ` or `WRITTEN` in the word. Until it clears that, only it changes the
//!    word. So a call costs one atomic exchange for each handle.
//! 2. More readers count themselves in `others`, and then check that the word has no writer.
//! 3. A writer sets the word, and then checks that there are no `others`. Freeing is writing.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ops::{Deref, DerefMut};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Release, SeqCst};

use rankwire::{Error, Result};

use crate::argument::{given, invalid};
use crate::status::{guarded, rankwire_status};

const READ: usize = 1;
const WRITTEN: usize = 2;
const KIND_SHIFT: usize = 2;
const SLOT_SHIFT: usize = 8;
const SLOTS: usize = 1 << 18;
const GENERATION: usize = SLOTS << SLOT_SHIFT;
/// Set in every handle, and in no address.
const MARK: usize = 1 << 63;

/// A type that C has handles to.
pub(crate) trait Kind {
    type Object: Send + 'static;
    const NAME: Name;

    fn may_free(_: &Self::Object) -> Result<()> {
        Ok(())
    }
}

macro_rules! names {
    ($($name:ident),+) => {
        #[derive(Clone, Copy)]
        pub(crate) enum Name { $($name),+ }
        const NAMES: &[&str] = &[$(stringify!($name)),+];
    };
}

names!(
    group, cluster, stream, buffer, request, sending, receiving, sender, receiver, hub, signals,
    grid, halo, graph, random
);

/// Makes handles to a type stand for an object.
macro_rules! kind {
    ($type:ty, $name:ident, $object:ty) => {
        impl $crate::handle::Kind for $type {
            type Object = $object;
            const NAME: $crate::handle::Name = $crate::handle::Name::$name;
        }
    };
}
pub(crate) use kind;

/// Frees the object of a slot that is being written.
type Dispose = fn(Writing) -> Result<()>;

/// Ranks that are threads must not share a pair of cache lines.
#[repr(align(128))]
struct Slot {
    word: AtomicUsize,
    others: AtomicUsize,
    /// With no way to dispose of it, the object is only lent.
    contents: UnsafeCell<(*mut (), Option<Dispose>)>,
}

// SAFETY: the contents are read and written by the rules above, and objects are `Send`. Only those
// that are `Sync` can be read.
unsafe impl Sync for Slot {}

/// All zeros, so only the pages that are used take memory.
static TABLE: [Slot; SLOTS] = [const {
    Slot {
        word: AtomicUsize::new(0),
        others: AtomicUsize::new(0),
        contents: UnsafeCell::new((null_mut(), None)),
    }
}; SLOTS];

/// How many slots have ever been used, and the next handle, without a kind, of each vacant one.
static VACANT: Mutex<(usize, Vec<usize>)> = Mutex::new((0, Vec::new()));

#[inline(always)]
fn slot_of(handle: usize) -> &'static Slot {
    &TABLE[(handle >> SLOT_SHIFT) % SLOTS]
}

/// The kind that `handle` has, if it has the form of one.
#[inline(always)]
fn kind_of(handle: usize) -> Option<usize> {
    (handle & (MARK | READ | WRITTEN) == MARK).then_some((handle % (1 << SLOT_SHIFT)) >> KIND_SHIFT)
}

#[inline(always)]
fn check_kind<K: Kind>(argument: &'static str, handle: *const K) -> Result<usize> {
    if kind_of(handle.addr()) == Some(K::NAME as usize) {
        Ok(handle.addr())
    } else {
        Err(wrong_kind(argument, handle.addr(), NAMES[K::NAME as usize]))
    }
}

#[cold]
fn wrong_kind(argument: &'static str, handle: usize, wanted: &str) -> Error {
    match kind_of(handle).and_then(|kind| NAMES.get(kind)) {
        Some(name) => invalid(argument, format_args!("is a {name}, not a {wanted}")),
        None if handle == 0 => invalid(argument, "is null"),
        None => invalid(argument, "is not a handle from rankwire"),
    }
}

#[cold]
fn unavailable(argument: &'static str, handle: usize, word: usize) -> Error {
    if word & !(READ | WRITTEN) == handle {
        invalid(argument, "is in use, by a call that has not returned or by a request")
    } else {
        invalid(argument, "has been freed")
    }
}

/// The right to write a slot.
struct Writing(usize);

impl Writing {
    #[inline(always)]
    fn begin(argument: &'static str, handle: usize) -> Result<Self> {
        let slot = slot_of(handle);
        let taken = slot.word.compare_exchange(handle, handle | WRITTEN, SeqCst, SeqCst);
        let writing = Self(taken.map_err(|word| unavailable(argument, handle, word))?);
        match slot.others.load(SeqCst) {
            0 => Ok(writing),
            _ => Err(unavailable(argument, handle, handle)),
        }
    }

    #[inline(always)]
    fn contents(&mut self) -> &mut (*mut (), Option<Dispose>) {
        // SAFETY: by rule 3, nothing else uses the slot.
        unsafe { &mut *slot_of(self.0).contents.get() }
    }

    /// Ends the handle's life.
    fn vacate(self) {
        let handle = ManuallyDrop::new(self).0;
        slot_of(handle).word.store(0, Release);
        let next = (handle >> SLOT_SHIFT << SLOT_SHIFT).wrapping_add(GENERATION) | MARK;
        VACANT.lock().unwrap().1.push(next);
    }

    /// Lets others use `object` through the handle while `body` runs. They cannot free it.
    fn lend<K: Kind, R>(&mut self, object: &mut K::Object, body: impl FnOnce(*mut K) -> R) -> R {
        struct Recall<'a>(&'a mut Writing, (*mut (), Option<Dispose>));
        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                // Another thread may still be within a call on it.
                while Writing::begin("", self.0.0).map(std::mem::forget).is_err() {
                    std::thread::yield_now();
                }
                *self.0.contents() = self.1;
            }
        }
        let (handle, lent) = (self.0, (std::ptr::from_mut(object).cast(), None));
        let own = std::mem::replace(self.contents(), lent);
        let _recall = Recall(self, own);
        slot_of(handle).word.store(handle, Release);
        body(without_provenance_mut(handle))
    }
}

impl Drop for Writing {
    #[inline(always)]
    fn drop(&mut self) {
        slot_of(self.0).word.store(self.0, Release);
    }
}

/// A slot for a handle that nobody has been given yet.
struct Reserved(Option<Writing>);

impl Reserved {
    fn new(argument: &'static str, name: Name) -> Result<Self> {
        let (used, vacant) = &mut *VACANT.lock().unwrap();
        if vacant.is_empty() && *used < SLOTS {
            vacant.push(MARK | *used << SLOT_SHIFT);
            *used += 1;
        }
        let full = || invalid(argument, format_args!("cannot be made: {SLOTS} handles are in use"));
        let handle = vacant.pop().ok_or_else(full)? | (name as usize) << KIND_SHIFT;
        slot_of(handle).word.store(handle | WRITTEN, SeqCst);
        Ok(Self(Some(Writing(handle))))
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if let Some(writing) = self.0.take() {
            writing.vacate();
        }
    }
}

/// Where a new handle will go. It is taken before a collective, so that nothing can fail after it.
pub(crate) struct Vacancy<'a, K>(&'a mut *mut K, Reserved);

/// A call's argument for a new handle, which is null unless the call succeeds.
pub(crate) fn vacancy<'a, K: Kind>(
    argument: &'static str,
    target: Option<&'a mut *mut K>,
) -> Result<Vacancy<'a, K>> {
    let target = given(argument, target)?;
    *target = null_mut();
    Ok(Vacancy(target, Reserved::new(argument, K::NAME)?))
}

impl<K: Kind> Vacancy<'_, K> {
    pub fn fill(mut self, object: K::Object) {
        let dispose: Dispose = |writing| {
            let exclusive = Exclusive::<K>::new(writing);
            K::may_free(&exclusive).map(|()| drop(exclusive.take()))
        };
        let mut writing = self.1.0.take().expect("it is filled once");
        *writing.contents() = (Box::into_raw(Box::new(object)).cast(), Some(dispose));
        *self.0 = without_provenance_mut(writing.0);
    }
}

/// Gives `body` a handle to `object`, which ends with it.
pub(crate) fn lend<K: Kind, R>(
    object: &mut K::Object,
    body: impl FnOnce(*mut K) -> Result<R>,
) -> Result<R> {
    let mut reserved = Reserved::new(NAMES[K::NAME as usize], K::NAME)?;
    reserved.0.as_mut().expect("it is new").lend(object, body)
}

/// As `&mut`.
pub(crate) struct Exclusive<K: Kind> {
    object: *mut K::Object,
    writing: Writing,
}

#[inline(always)]
pub(crate) fn exclusive<K: Kind>(argument: &'static str, handle: *mut K) -> Result<Exclusive<K>> {
    Writing::begin(argument, check_kind(argument, handle)?).map(Exclusive::new)
}

impl<K: Kind> Exclusive<K> {
    #[inline(always)]
    fn new(mut writing: Writing) -> Self {
        Self { object: writing.contents().0.cast(), writing }
    }

    /// Frees the handle, and gives its object.
    pub fn take(mut self) -> K::Object {
        assert!(self.writing.contents().1.is_some(), "a lent object is not taken");
        self.writing.vacate();
        // SAFETY: `fill` made the box, and nothing else can reach it now.
        *unsafe { Box::from_raw(self.object) }
    }

    /// For a call on the object that passes it to a callback: `body` also gets a function that makes
    /// the handle usable for the length of that.
    pub fn reentrant<R>(&mut self, body: impl FnOnce(&mut K::Object, Lender<K>) -> R) -> R {
        // SAFETY: as in `deref_mut`. The lender reaches the object only through what it is given.
        body(unsafe { &mut *self.object }, Lender(&mut self.writing, PhantomData))
    }
}

pub(crate) struct Lender<'a, K>(&'a mut Writing, PhantomData<K>);

impl<K: Kind> Lender<'_, K> {
    pub fn lend<R>(self, object: &mut K::Object, body: impl FnOnce(*mut K) -> R) -> R {
        self.0.lend(object, body)
    }
}

impl<K: Kind> Deref for Exclusive<K> {
    type Target = K::Object;

    #[inline(always)]
    fn deref(&self) -> &K::Object {
        // SAFETY: as in `deref_mut`.
        unsafe { &*self.object }
    }
}

impl<K: Kind> DerefMut for Exclusive<K> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut K::Object {
        // SAFETY: the handle's kind gives the type, and by rule 3 this is the only user.
        unsafe { &mut *self.object }
    }
}

/// As `&`.
pub(crate) struct Shared<K: Kind> {
    object: *const K::Object,
    /// The handle, with `READ` if this is one of the `others`.
    claim: NonZeroUsize,
}

// SAFETY: it is made only for objects that are `Sync`, and any thread may release a slot.
unsafe impl<K: Kind> Send for Shared<K> {}

#[inline(always)]
pub(crate) fn shared<K: Kind<Object: Sync>>(
    argument: &'static str,
    handle: *const K,
) -> Result<Shared<K>> {
    #[cold]
    fn join_readers(argument: &'static str, handle: usize, mut word: usize) -> Result<()> {
        let slot = slot_of(handle);
        if word == handle | READ {
            slot.others.fetch_add(1, SeqCst);
            word = slot.word.load(SeqCst);
            if word & !READ == handle {
                return Ok(());
            }
            slot.others.fetch_sub(1, Release);
        }
        Err(unavailable(argument, handle, word))
    }
    let handle = check_kind(argument, handle)?;
    let slot = slot_of(handle);
    let taken = slot.word.compare_exchange(handle, handle | READ, SeqCst, SeqCst);
    if let Err(word) = taken {
        join_readers(argument, handle, word)?;
    }
    // SAFETY: by rules 1 and 2, the slot has no writer until this is dropped.
    let object = unsafe { (*slot.contents.get()).0 }.cast_const().cast();
    let claim = if taken.is_ok() { handle } else { handle | READ };
    Ok(Shared { object, claim: NonZeroUsize::new(claim).expect("it has the mark") })
}

impl<K: Kind> Deref for Shared<K> {
    type Target = K::Object;

    #[inline(always)]
    fn deref(&self) -> &K::Object {
        // SAFETY: the handle's kind gives the type, and the slot has no writer.
        unsafe { &*self.object }
    }
}

impl<K: Kind> Drop for Shared<K> {
    #[inline(always)]
    fn drop(&mut self) {
        let (claim, slot) = (self.claim.get(), slot_of(self.claim.get()));
        if claim & READ == 0 {
            slot.word.store(claim, Release);
        } else {
            slot.others.fetch_sub(1, Release);
        }
    }
}

/// Frees a handle of any kind. One that is in use stays, and that is an error.
///
/// Handles can be freed in any order. Freeing a group leaves it, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn rankwire_free(handle: *mut c_void) -> rankwire_status {
    guarded(|| {
        if kind_of(handle.addr()).is_none() {
            return Err(wrong_kind("handle", handle.addr(), ""));
        }
        let mut writing = Writing::begin("handle", handle.addr())?;
        let lent = || invalid("handle", "is lent to a function, and cannot be freed within it");
        writing.contents().1.ok_or_else(lent)?(writing)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::rankwire_status::RANKWIRE_OK;

    enum Pair {}
    kind!(Pair, graph, [usize; 2]);

    #[test]
    fn racing_threads_never_see_a_half_written_or_freed_object() {
        let (current, freed) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let race = || {
            while freed.load(SeqCst) < 20_000 {
                let mut handle = without_provenance_mut::<Pair>(current.load(SeqCst));
                if let Ok(pairs) = shared("", handle).and_then(|one| Ok([one, shared("", handle)?]))
                {
                    assert_eq!((pairs[0][0], pairs[1][1]), (handle.addr(), handle.addr()));
                }
                if let Ok(mut pair) = exclusive("", handle) {
                    *std::hint::black_box(&mut *pair) = [0; 2];
                    *std::hint::black_box(&mut *pair) = [handle.addr(); 2];
                }
                if handle.is_null() || rankwire_free(handle.cast()) == RANKWIRE_OK {
                    vacancy("", Some(&mut handle)).unwrap().fill([0; 2]);
                    // A late reader of the slot's last object can still be counted.
                    while exclusive("", handle).map(|mut new| *new = [handle.addr(); 2]).is_err() {}
                    current.store(handle.addr(), SeqCst);
                    freed.fetch_add(1, SeqCst);
                }
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(race))));
    }

    #[test]
    fn a_reservation_that_is_not_filled_frees_its_slot() {
        for _ in 0..2 * SLOTS {
            assert!(vacancy::<Pair>("", Some(&mut null_mut())).is_ok());
        }
    }
}
