//! Scenarios that every store runs, on real time. Listed once, so that no store skips one.

mod disconnects;
mod doubt;
mod duplicates;
mod keyless;
mod locks;
mod responses;
mod sweep;
mod tokens;

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, stream};

use crate::kit::{SECOND, Stores};

const AT_ONCE: usize = 3;

type Scenario = fn(Stores) -> BoxFuture<'static, ()>;

macro_rules! scenarios {
    ($($scenario:path),* $(,)?) => {
        const SCENARIOS: &[(&str, Scenario)] =
            &[$((stringify!($scenario), |stores| Box::pin($scenario(stores)))),*];
    };
}

scenarios![
    doubt::a_handler_that_takes_three_leases_runs_once,
    locks::a_lock_is_renewed_while_held,
    doubt::a_stale_owner_changes_nothing_after_a_takeover,
    doubt::an_operator_settles_a_run_in_doubt,
    sweep::another_instance_lists_the_doubts_and_sweeps_them,
    duplicates::a_hundred_keyed_copies_on_two_instances_run_once,
    duplicates::two_users_with_one_key_each_get_their_own,
    duplicates::a_retry_right_after_the_response_is_a_replay,
    duplicates::respelled_payloads_are_duplicates_and_changed_ones_are_not,
    duplicates::a_failed_run_can_be_retried,
    duplicates::content_is_forgotten_after_its_window,
    keyless::a_hundred_copies_that_overlap_all_get_the_one_response,
    keyless::copies_of_a_token_that_overlap_get_its_cookies,
    keyless::a_repeat_after_the_run_is_told_that_it_did_not_run,
    keyless::a_redirect_and_its_cookies_are_replayed_for_a_second,
    keyless::cookies_are_kept_apart_from_the_answer_for_seconds,
    disconnects::a_closed_http1_connection_does_not_stop_the_run,
    disconnects::a_reset_http2_stream_does_not_stop_the_run,
    disconnects::an_outer_timeout_does_not_stop_the_run,
    responses::an_oversized_response_arrives_whole_and_is_not_replayed,
    responses::a_stream_arrives_as_it_is_made_and_replays_whole,
    responses::headers_and_trailers_replay_intact,
    tokens::a_hundred_submits_of_one_token_run_once,
    tokens::a_corrected_form_goes_through_and_an_edited_one_does_not,
    tokens::a_token_serves_only_its_owner,
    locks::no_two_handlers_of_one_user_overlap,
    locks::the_cooldown_follows_the_lock_with_no_gap,
    locks::aborted_requests_leave_no_lock_behind,
    locks::a_replay_skips_the_lock_and_its_refusal_spends_no_key,
];

/// Runs every scenario, and fails with the names of those that did.
pub async fn run(stores: Stores) {
    let attempt = async |(name, scenario): &(&'static str, Scenario)| {
        let task = tokio::spawn(tokio::time::timeout(120 * SECOND, scenario(stores.within(name))));
        (!matches!(task.await, Ok(Ok(())))).then_some(*name)
    };
    let results: Vec<_> =
        stream::iter(SCENARIOS).map(attempt).buffer_unordered(AT_ONCE).collect().await;
    let failed: Vec<_> = results.into_iter().flatten().collect();
    assert!(failed.is_empty(), "these scenarios failed: {failed:#?}");
}
