//! A crash before and after every write and every effect, for each kind of step.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tower_once::store::Store;

use crate::fuse::Fuse;
use crate::submit::Kind::{self, Checked, Plain, Repeatable, Transaction};
use crate::submit::{LEASE, NAMES, Rows, Submit};

const CASES_AT_ONCE: usize = 8;

pub async fn crash(store: Arc<dyn Store>, rows: Option<Arc<dyn Rows>>) {
    let mut handlers = vec![[Plain; 4], [Checked; 4], [Repeatable; 4]];
    match rows {
        Some(_) => handlers.extend([[Transaction; 4], [Transaction, Checked, Transaction, Plain]]),
        None => handlers.push([Checked, Repeatable, Plain, Checked]),
    }
    for kinds in handlers {
        let submit = || Submit::new(kinds, Arc::clone(&store), rows.clone());
        let places = count_places(submit()).await;
        let cases = stream::iter(0..places).map(|place| crash_at(submit(), place));
        let doubts: Vec<bool> = cases.buffer_unordered(CASES_AT_ONCE).collect().await;
        // After the write that opens it, around its effect, and before the write that finishes it.
        assert_eq!(doubts.iter().filter(|&&doubt| doubt).count(), 4 * count(kinds, Plain));
    }
}

fn count(kinds: [Kind; 4], wanted: Kind) -> usize {
    kinds.iter().filter(|&&kind| kind == wanted).count()
}

async fn count_places(submit: Arc<Submit>) -> usize {
    let fuse = Arc::<Fuse>::default();
    let reply = submit.send_to(submit.builder(&fuse), &fuse).await;
    submit.assert_finished(reply, "no crash").await;
    let (state, transactions) = (fuse.state.lock(), count(submit.kinds, Transaction));
    // The claim, the answer, and two for each step that does not commit with its rows.
    assert_eq!(state.writes, 2 + 2 * (4 - transactions));
    assert_eq!(state.places.len(), 2 * state.writes + 2 * 4 + transactions);
    state.places.len()
}

/// Gives whether the submit ends in doubt.
async fn crash_at(submit: Arc<Submit>, place: usize) -> bool {
    let fuse = Fuse::at(place);
    tokio::select! {
        biased;
        () = fuse.blown() => {}
        reply = submit.send_to(submit.builder(&fuse), &fuse) => panic!("no crash: {reply:?}"),
    }
    let state = fuse.state.lock().clone();
    let case = format!("{:?} at {place}, {}", submit.kinds, state.places[place]);
    let open = state.step.filter(|(_, writes)| state.writes == writes + 1).map(|(step, _)| step);
    let open = open.map(|step| (step, submit.kinds[step]));

    let record = state.record.unwrap();
    submit.let_pass(record, LEASE).await;
    let (before, _) = submit.effects().await;
    let early = submit.send().await;
    if let Some((step, Checked)) = open.filter(|&(step, _)| !before.contains(NAMES[step])) {
        // The check finds nothing, but the dead run's call may yet land.
        assert_eq!((&*early.code, early.may_retry), ("in-flight", true), "{case}");
        assert_eq!(submit.effects().await.0, NAMES[..step].concat(), "{case}");
    }

    let reply = submit.retry(record).await;
    let Some((step, Plain)) = open else {
        submit.assert_finished(reply, &case).await;
        return false;
    };
    assert_eq!((&*early.code, &*reply.code), ("in-doubt", "in-doubt"), "{case}");
    assert!([NAMES[..step].concat(), NAMES[..=step].concat()].contains(&before), "{case}");
    assert_eq!(submit.effects().await.0, before, "{case}");
    true
}
