//! Receiving a short host message that is next in line, under one lock and with one cache miss.

use super::envelope::{EMPTY, FULL, Kind, PACKED};
use super::{Claim, Mail, Parcel, QUICK_LOOKS, State};
use crate::call::Operation;
use crate::host::{hint, layout};

/// Emptying an envelope waits for its cache line. So the last short message from each rank *lingers*
/// until the next, while that line is fetched. It still looks unreceived to its sender.
pub(super) const SHORT_BYTES: usize = 16 << 10;

impl Mail {
    /// False if the message needs `receive`, for which nothing has changed. The call must be plain.
    #[inline(always)]
    pub(super) fn try_receive_short(&self, claim: Claim, parcel: &Parcel) -> bool {
        let State { inboxes, segments, .. } = &mut *self.lock();
        let Some(inbox) = inboxes.get_mut(&claim.from) else { return false };
        let Some(letter) = inbox.next_for(claim) else { return false };
        let mut looks = if self.crowded { 0 } else { QUICK_LOOKS };
        while letter.mark.progress() != PACKED {
            if looks == 0 {
                return false;
            }
            looks -= 1;
            std::hint::spin_loop();
        }
        let header = letter.header();
        let fits = { header.tag } == claim.tag
            && { header.call } == parcel.call(Operation::Send, false)
            && letter.is(FULL)
            // A fault may have cut short what the sender's stream did before.
            && !self.board.has_fault();
        let block = match header.kind {
            Kind::Inline if fits => Some(letter.note.get().cast()),
            Kind::OnHost if fits => segments.address(letter.note(), parcel.bytes()).ok(),
            _ => None,
        };
        let Some((block, next)) = block.zip(segments.letter(header.next).ok()) else {
            return false;
        };
        // SAFETY: the parcel is borrowed host memory that fits the message, which is packed.
        unsafe { layout::run(&parcel.transfer(block as usize, false), 0..parcel.count) };
        inbox.step_to(next);
        self.leave_line(inbox, claim);
        inbox.lingering.replace(letter).inspect(|earlier| earlier.set(EMPTY));
        hint::will_write(letter.envelope as usize, 1);
        true
    }
}
