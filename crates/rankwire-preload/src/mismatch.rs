//! What the ranks of a call must agree on, and which two of them do not.

use std::hash::Hash;

use rankwire::{Group, Result};

use crate::call::Call;
use crate::side::Side;

/// What all ranks must have alike, whatever their blocks.
pub fn heading(call: &Call) -> impl Hash {
    (call.operation, call.root, call.op.map(|op| op.number), reduced_kind(call))
}

/// Signs count in a predefined reduction.
fn reduced_kind(call: &Call) -> Option<u8> {
    call.op?.number.and(call.send).map(|side| side.datatype.kind as u8)
}

/// The length of the block for `peer` or from it, and its signature unless that matches any.
pub fn contents(side: &Side, peer: usize) -> (usize, Option<u64>) {
    let (datatype, count) = (side.datatype, side.count(peer));
    let is_typed = !datatype.is_untyped || count == 0;
    (count * datatype.size, is_typed.then(|| datatype.signature.times(count).digits))
}

/// As in "MPI_Reduce(MPI_SUM, root 0)".
fn title(call: &Call) -> String {
    let details = [call.op.map(|op| op.name()), call.root.map(|root| format!("root {root}"))];
    format!(
        "MPI_{:?}({})",
        call.operation,
        Vec::from_iter(details.into_iter().flatten()).join(", ")
    )
}

/// As in "4 x MPI_INT".
fn amount(side: &Side, peer: usize) -> String {
    let unnamed = || format!("a derived type of {} bytes", side.datatype.size);
    let name = Some(side.datatype.name()).filter(|name| !name.is_empty()).unwrap_or_else(unnamed);
    format!("{} x {name}", side.count(peer))
}

/// Collective. Names the first two ranks whose calls differ, by their ranks in `MPI_COMM_WORLD`.
#[cold]
pub fn explain(call: &Call, group: &mut Group) -> Result<String> {
    let block = |side: Option<Side>, peer, linked: bool| match side.filter(|_| linked) {
        Some(side) => (contents(&side, peer), amount(&side, peer)),
        None => ((0, None), "nothing".into()),
    };
    let (own, own_title, world) = (call.rank, title(call), group.world_ranks());
    let letter =
        |to| (own_title.clone(), reduced_kind(call), block(call.send, to, call.links(own, to)));
    let letters = group.all_to_all_values(&Vec::from_iter((0..call.ranks).map(letter)))?;
    let complaints = letters.into_iter().enumerate().filter_map(|(from, (title, kind, (sent, sent_text)))| {
        let (expected, expected_text) = block(call.receive, from, call.links(from, own));
        let types_differ = sent.1.zip(expected.1).is_some_and(|(sent, expected)| sent != expected);
        let kinds_differ = call.links(from, own) && kind != reduced_kind(call);
        let (from, to) = (world[from], world[own]);
        if title != own_title {
            return Some((0, format!("rank {from} called {title}, but rank {to} called {own_title}")));
        }
        let text = format!(
            "in {title}, rank {from} sends {sent_text} to rank {to}, but rank {to} expects {expected_text}"
        );
        (sent.0 != expected.0 || types_differ || kinds_differ).then_some((1 + u8::from(from == to), text))
    });
    // Different operations come first, and a rank's quarrel with itself last.
    let urgency = |complaint: &(u8, String)| complaint.0;
    let all = group.all_gather_value(&complaints.min_by_key(urgency))?;
    let unnamed = || format!("the ranks pass different types to {own_title}");
    Ok(all.into_iter().flatten().min_by_key(urgency).map_or_else(unnamed, |first| first.1))
}
