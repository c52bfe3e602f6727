//! Channels whose sender writes straight into the receiver's GPU memory.
//!
//! The receiver *invites* its sender once, by saying how to map the array. At each start it posts an
//! *offer*, whose flag its stream sets to `FULL` when the array may be written. A sender that finds
//! the offer for its message takes it. Otherwise the message goes through a block, as any other.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};

use super::envelope::{EMPTY, FULL, Kind, Letter, PACKED};
use super::gpu::Means;
use super::inbox::Message;
use super::outbox::Address;
use super::{Claim, Mail, Parcel, Tag};
use crate::call::{Call, Operation};
use crate::cuda::{Gpu, IpcHandle, Physical, Queue, Window};
use crate::data::Region;
use crate::memory::{Backing, Held};
use crate::plan::layout::{Axis, Layout, Side};
use crate::{Error, Result, Stream};

// The claims on an offer. The sender's last touch of one that it does not take is to decline it.
const OPEN: u8 = 0;
const TAKEN: u8 = 1;
const WITHDRAWN: u8 = 2;
pub(super) const DECLINED: u8 = 3;

/// Ranks in step start within this time of each other, and waiting that long saves a copy.
const PATIENCE: Duration = Duration::from_micros(40);
/// A sender that has waited in vain skips the wait for up to this many messages.
const MOST_SKIPS: u32 = 255;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// Of the message, on its channel.
    number: u64,
    /// Of the array's first element, from the start of what is mapped.
    offset: usize,
    start: usize,
    run: usize,
    runs: usize,
    stride: usize,
}

/// What a sender has heard from the receiver of one channel.
#[derive(Default)]
pub(super) struct Invitation {
    /// Counts the arrays that it has been invited to.
    edition: u64,
    pieces: Vec<(Arc<OwnedFd>, usize)>,
    handle: Option<IpcHandle>,
    address: Option<u64>,
    offer: Option<Letter>,
}

impl Invitation {
    pub fn hear(&mut self, letter: Letter, descriptor: Option<Arc<OwnedFd>>) {
        self.decline();
        match letter.header().kind {
            Kind::Offer => return self.offer = Some(letter),
            Kind::Piece => {
                self.pieces.extend(descriptor.map(|descriptor| (descriptor, letter.note())))
            }
            Kind::Handle => self.handle = Some(letter.note()),
            Kind::Address => self.address = Some(letter.note()),
            _ => *self = Self { edition: self.edition + 1, ..Self::default() },
        }
        letter.set(EMPTY);
    }

    fn decline(&mut self) {
        self.offer.take().inspect(|offer| offer.claim.store(DECLINED, Release));
    }

    /// None if `gpu` cannot map the array.
    fn open(&self, gpu: Gpu) -> Result<Option<Window>> {
        if let Some(address) = self.address {
            return Ok((Gpu::holding(address)? == Some(gpu)).then(|| Window::at(address)));
        }
        if let Some(handle) = self.handle {
            return Window::open(gpu, handle).map(Some);
        }
        let import = |(descriptor, bytes): &(Arc<OwnedFd>, usize)| {
            Ok((Physical::import(gpu, descriptor.as_fd())?, *bytes))
        };
        Window::map(gpu, &self.pieces.iter().map(import).collect::<Result<Vec<_>>>()?).map(Some)
    }
}

/// What a channel's sender keeps.
pub(crate) struct Aim {
    /// Of the next message.
    pub number: u64,
    pub second_way: bool,
    pub went_straight: bool,
    /// With the edition that it is of.
    window: Option<(u64, Option<Held<Window>>)>,
    skips: u32,
    skips_left: u32,
}

impl Aim {
    pub fn new(number: u64, second_way: bool) -> Self {
        Self { number, second_way, went_straight: false, window: None, skips: 0, skips_left: 0 }
    }
}

/// What a channel's receiver keeps about an array that it has invited its sender to.
pub(crate) struct Target {
    /// The address at which the sender's mapping starts.
    base: usize,
    offer: Option<Letter>,
}

impl Target {
    /// Its message has been received.
    pub fn forget_offer(&mut self) {
        self.offer = None;
    }
}

impl Mail {
    fn tell<T: Pod>(
        &self,
        to: usize,
        tag: Tag,
        kind: Kind,
        note: T,
        descriptor: Option<&OwnedFd>,
    ) -> Result<()> {
        let (address, mut state) =
            (Address { to, tag, call: Call::new(Operation::Receive) }, self.lock());
        state.tidy(to, 0);
        self.draft(&mut state, &address, kind, (0, 0), descriptor.map(AsFd::as_fd))?
            .with_note(note)
            .post(self, PACKED);
        Ok(())
    }

    /// Whether a peer could write into this rank's memory.
    pub fn can_invite(&self, sender: usize) -> bool {
        self.far(sender).is_none()
    }

    /// Tells `sender` how to map the GPU memory that holds `region`.
    pub fn invite(&self, sender: usize, tag: Tag, region: &Region) -> Result<Target> {
        self.retract(sender, tag)?;
        let start = region.start as u64;
        let base = match region.storage().map(|storage| storage.backing()) {
            Some(Backing::Gpu(memory)) => {
                for (descriptor, bytes) in memory.export()? {
                    self.tell(sender, tag, Kind::Piece, bytes, Some(&descriptor))?;
                }
                memory.table() as u64
            }
            _ if self.shares_process(sender) => {
                self.tell(sender, tag, Kind::Address, start, None).map(|()| start)?
            }
            _ => {
                let (handle, base) = Window::share(self.gpu.get()?, start)?;
                self.tell(sender, tag, Kind::Handle, handle, None).map(|()| base)?
            }
        };
        Ok(Target { base: base as usize, offer: None })
    }

    /// Lets `sender` forget what it has been invited to.
    pub fn retract(&self, sender: usize, tag: Tag) -> Result<()> {
        self.tell(sender, tag, Kind::Retraction, (), None)
    }

    /// Checks a receive that is being started. With a `target`, offers it for message `number`.
    #[inline(always)]
    pub fn start_receive(
        &self,
        from: usize,
        tag: Tag,
        parcel: &Parcel,
        stream: &Stream,
        target: Option<(&mut Target, u64)>,
    ) -> Result<Claim> {
        if parcel.region.gpu().is_some() {
            self.offer(from, tag, parcel, stream, target)?;
        } else {
            self.check()?;
            parcel.region.check()?;
        }
        Ok(self.claim(from, tag))
    }

    fn offer(
        &self,
        from: usize,
        tag: Tag,
        parcel: &Parcel,
        stream: &Stream,
        target: Option<(&mut Target, u64)>,
    ) -> Result<()> {
        let queue =
            self.admit(from, parcel, stream)?.filter(|queue| !queue.1 && parcel.bytes() > 0);
        // An offer could be in line behind a wait for a signal that follows the send.
        let target = target.filter(|_| Arc::strong_count(&self.gpu.signalled) == 1);
        if let Some(((queue, _), (target, number))) = queue.zip(target) {
            let _entered = queue.gpu.enter()?;
            parcel.region.use_on(&queue, Some(self.use_on(&queue)?))?;
            let Layout::Strided { start, run, ref axes } = *parcel.layout else {
                unreachable!("messages are strided")
            };
            let Axis { count: runs, stride } =
                axes.first().copied().unwrap_or(Axis { count: 1, stride: run });
            let offer = Offer {
                number,
                offset: parcel.region.start as usize - target.base,
                start,
                run,
                runs,
                stride,
            };
            let (address, state) = (
                Address { to: from, tag, call: parcel.call(Operation::Send, false) },
                &mut *self.lock(),
            );
            state.tidy(from, 0);
            let draft = self.draft(state, &address, Kind::Offer, (0, 0), None)?;
            // SAFETY: the GPU has been entered, and there is no transfer.
            unsafe { state.queue(&queue, None, None, &[(draft.letter, FULL)]) }
                .map_err(|error| self.fail(error))?;
            target.offer = Some(draft.letter);
            draft.with_note(offer).post(self, PACKED);
        }
        Ok(())
    }

    /// Gives up a receive that has been started. If its message has been sent, that is discarded,
    /// and this says so. `queue` then waits for a sender that is writing the target.
    pub fn cancel_receive(
        &self,
        claim: Claim,
        target: Option<&Target>,
        queue: Option<&Arc<Queue>>,
    ) -> Result<bool> {
        let withdrawn = |offer: Letter| {
            // Under the lock, its envelope is not used again.
            let state = self.lock();
            !state.is_offer(claim.from, claim.tag, offer)
                || offer.claim.compare_exchange(OPEN, WITHDRAWN, AcqRel, Acquire) != Err(TAKEN)
        };
        if !target.and_then(|target| target.offer).is_none_or(withdrawn) {
            self.wait_for_any([claim].into_iter(), true)?;
        }
        if self.peek(claim, false)?.is_none_or(Call::is_captured) {
            self.withdraw(claim);
            return Ok(false);
        }
        let letter = match self.take(claim)?.expect("it has been seen") {
            Message::Near(letter) => letter,
            Message::Far(message) => return self.discard_far(claim.from, *message).map(|()| true),
        };
        let Some(queue) = queue.filter(|_| letter.header().kind == Kind::Straight) else {
            return self.discard(claim, letter).map(|()| true);
        };
        // The caller's stream may be gone.
        let queue =
            &if queue.has_ended() { Stream::NONE.queue_on(queue.gpu)? } else { Arc::clone(queue) };
        let _entered = queue.gpu.enter()?;
        self.use_on(queue).and_then(|_| self.take_turn())?;
        // SAFETY: the GPU has been entered, and there is no transfer.
        unsafe {
            self.lock().queue(queue, Some((letter, FULL)), None, &[(letter, EMPTY)]).map(|()| true)
        }
    }

    /// Notes that the aim's next message does not go straight.
    pub(super) fn miss(&self, to: usize, tag: Tag, aim: &mut Aim) -> Result<()> {
        aim.went_straight = false;
        let mut state = self.lock();
        let invitation =
            self.drain(&mut state, to)?.and_then(|inbox| inbox.invitations.get_mut(&tag));
        if let Some(invitation) = invitation {
            invitation.decline();
            aim.window.take_if(|window| window.0 != invitation.edition);
        }
        Ok(())
    }

    /// Takes the offer for the aim's next message, if there is one soon enough and it can be used.
    fn take_offer(
        &self,
        address: &Address,
        aim: &mut Aim,
        usable: impl Fn(&Offer) -> bool,
    ) -> Result<Option<Letter>> {
        let (gpu, mut started) = (self.gpu.get()?, None);
        loop {
            let mut state = self.lock();
            let invitation = self
                .drain(&mut state, address.to)?
                .and_then(|inbox| inbox.invitations.get_mut(&address.tag));
            let Some(invitation) = invitation else { return Ok(None) };
            aim.window.take_if(|window| window.0 != invitation.edition);
            if let Some(offer) =
                invitation.offer.filter(|offer| offer.note::<Offer>().number == aim.number)
            {
                // Memory that cannot be mapped is reached through a block.
                let open =
                    || (invitation.edition, invitation.open(gpu).ok().flatten().map(Held::new));
                let fits = aim.window.get_or_insert_with(open).1.is_some()
                    && { offer.header().call } == address.call
                    && usable(&offer.note());
                if fits && offer.claim.compare_exchange(OPEN, TAKEN, AcqRel, Acquire).is_ok() {
                    aim.skips = 0;
                    return Ok(invitation.offer.take());
                }
                invitation.decline();
                return Ok(None);
            }
            invitation.decline();
            if aim.skips_left > 0 {
                aim.skips_left -= 1;
                return Ok(None);
            }
            if started.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                aim.skips = MOST_SKIPS.min(2 * aim.skips + 1);
                aim.skips_left = aim.skips - 1;
                return Ok(None);
            }
        }
    }

    /// False if the message must go through a block.
    pub(super) fn send_straight(
        &self,
        address: &Address,
        parcel: &Parcel,
        queue: &Arc<Queue>,
        means: Means,
        aim: &mut Aim,
    ) -> Result<bool> {
        let layout_of = |&Offer { start, run, runs, stride, .. }: &Offer| {
            Layout::strided(
                start,
                [Axis { count: run, stride: 1 }, Axis { count: runs, stride }].into_iter(),
            )
        };
        let usable =
            |offer: &Offer| means.suits([parcel.layout, &layout_of(offer)], parcel.element.size);
        let taken = self.take_offer(address, aim, usable)?;
        aim.went_straight = taken.is_some();
        let Some((offer, window)) =
            taken.zip(aim.window.as_ref().and_then(|window| window.1.as_ref()))
        else {
            return Ok(false);
        };
        let write = || {
            let (note, mut transfer) = (offer.note::<Offer>(), parcel.transfer(0, true));
            let layout = layout_of(&note);
            transfer.target =
                Side { address: window.start as usize + note.offset, layout: &layout, list: 0 };
            window.tracker().use_on(queue).and_then(|()| self.take_turn())?;
            let state = &mut *self.lock();
            state.tidy(address.to, 0);
            let draft = self.draft(state, address, Kind::Straight, (0, 0), None)?;
            let set = [(draft.letter, FULL), (offer, EMPTY)];
            // SAFETY: the caller has entered the GPU. The receiver has checked the target, which the
            // window keeps mapped, and the queue has been announced to both ends' trackers.
            unsafe { state.queue(queue, Some((offer, FULL)), Some((transfer, means)), &set)? };
            draft.post(self, PACKED);
            Ok(true)
        };
        write().map_err(|error: Error| self.fail(error))
    }
}
