//! Channels between the neighbours of a grid.

use bytemuck::Pod;

use super::{Displacement, Grid};
use crate::ops::Peer;
use crate::{Data, Error, Group, Receiver, Result, Sender, Span};

/// A tag has 5 bits for the steps in each dimension.
const LONGEST_STEP: isize = 15;

impl Grid {
    /// As [`Group::sender`], to the neighbour that lies `toward`. Past an edge, it does nothing.
    ///
    /// Channels in different directions never mix, even if they join the same two ranks.
    #[track_caller]
    pub fn sender<T: Pod>(
        &self,
        group: &Group,
        toward: impl Displacement,
        tag: u32,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<Sender<T>> {
        Sender::declare(group, self.peer(group, toward, tag, 1)?, data, span.into())
    }

    /// As [`Group::receiver`], `from` the neighbour that lies that way, which sends the opposite way.
    /// Past an edge, it does nothing.
    #[track_caller]
    pub fn receiver<T: Pod>(
        &self,
        group: &Group,
        from: impl Displacement,
        tag: u32,
        data: &(impl Data<Item = T> + ?Sized),
        span: impl Into<Span>,
    ) -> Result<Receiver<T>> {
        Receiver::declare(group, self.peer(group, from, tag, -1)?, data, span.into())
    }

    /// The data travels by `displacement` times `sign`.
    fn peer(
        &self,
        group: &Group,
        displacement: impl Displacement,
        tag: u32,
        sign: isize,
    ) -> Result<Peer> {
        self.check_group(group)?;
        let mut steps = displacement.steps(self.extents.len())?;
        if steps.iter().any(|steps| steps.unsigned_abs() > LONGEST_STEP as usize) {
            return Err(Error::invalid(
                "displacement",
                format_args!(
                    "is {steps:?}, but a channel goes at most {LONGEST_STEP} steps in a dimension"
                ),
            ));
        }
        let rank = self.neighbour_of(&self.own, &steps);
        steps.iter_mut().for_each(|steps| *steps *= sign);
        let way = steps.iter().fold(0, |way, steps| way << 5 | (steps + LONGEST_STEP + 1) as u64);
        Ok(Peer { rank, tag: way << 32 | u64::from(tag), second_way: self.is_second_way(&steps) })
    }
}
