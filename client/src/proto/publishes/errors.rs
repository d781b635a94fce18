//! The errors of failed publishes, kept until they are reported to a caller.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
};

use crate::{
    error::{Error, Result},
    proto::effects::{Notification, PendingEffects},
};

/// The maximum number of publishers whose errors are recorded separately.
const MAX_TRACKED_PUBLISHERS: usize = 256;

/// Identifies the caller of a publish or flush by its task and by its `Channel` handle.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PublisherId {
    pub(crate) task: u64,
    pub(crate) handle: u64,
}

/// Failures that no caller awaited: the first error, and the count.
#[derive(Clone, Default)]
pub(crate) struct UnreportedErrors {
    count: u64,
    first_error: Option<Error>,
}

impl UnreportedErrors {
    fn add(&mut self, error: &Error) {
        self.first_error.get_or_insert_with(|| error.clone());
        self.count += 1;
    }

    pub(in crate::proto) fn merge(&mut self, other: Self) {
        self.count += other.count;
        self.first_error = self.first_error.take().or(other.first_error);
    }

    pub(crate) fn into_result(self) -> Result<()> {
        match (self.first_error, self.count) {
            (None, _) => Ok(()),
            (Some(error), 1) => Err(error.context("1 publish that was not awaited failed")),
            (Some(error), count) => Err(error.context(format_args!(
                "{count} publishes that were not awaited failed; the first"
            ))),
        }
    }
}

/// The errors that each task, or each handle, has not yet received from one of its own flushes.
#[derive(Default)]
struct ErrorsByPublisher {
    by_id: BTreeMap<u64, UnreportedErrors>,
    /// A maximum id, and an error that may belong to any id up to that maximum.
    unattributed: Option<(u64, Error)>,
    /// The ids that have received `unattributed`.
    notified_ids: BTreeSet<u64>,
}

impl ErrorsByPublisher {
    fn add(&mut self, id: u64, error: &Error) {
        self.by_id.entry(id).or_default().add(error);
        if self.by_id.len() > MAX_TRACKED_PUBLISHERS {
            let max_id = mem::take(&mut self.by_id).into_keys().next_back().unwrap_or(id);
            self.add_unattributed(max_id, error);
        }
    }

    fn add_unattributed(&mut self, max_id: u64, error: &Error) {
        let previous_max_id = self.unattributed.as_ref().map_or(0, |(id, _)| *id);
        self.unattributed = Some((max_id.max(previous_max_id), error.clone()));
        self.notified_ids.clear();
    }

    fn take(&mut self, id: u64) -> UnreportedErrors {
        let mut errors = self.by_id.remove(&id).unwrap_or_default();
        if let Some((max_id, error)) = &self.unattributed
            && id <= *max_id
            && self.notified_ids.insert(id)
        {
            errors.add(error);
        }
        errors
    }
}

/// A channel's publish errors. An unawaited error is reported to the next flush, to every flush
/// that is already waiting, and to the next flush by the task and by the handle that published.
#[derive(Default)]
pub(in crate::proto) struct PublishErrors {
    /// Failures whose `Confirm` still exists.
    held: BTreeMap<u64, HeldError>,
    unreported_errors: UnreportedErrors,
    by_task: ErrorsByPublisher,
    by_handle: ErrorsByPublisher,
    /// The highest task id and handle id that have published.
    max_ids: PublisherId,
    /// The number of flushes that have taken `unreported_errors`. `last_report` holds the errors
    /// that the latest of them took.
    report_count: u64,
    last_report: UnreportedErrors,
}

/// The error of a failed publish whose `Confirm` has not yet taken it.
struct HeldError {
    error: Error,
    publisher: PublisherId,
    /// Whether a task was waiting for the confirm. That task receives the error unless it drops the
    /// `Confirm`.
    is_awaited: bool,
    /// Whether the error has been recorded for a flush.
    is_reported: bool,
}

impl PublishErrors {
    #[inline]
    pub(super) fn register_publisher(&mut self, publisher: PublisherId) {
        self.max_ids.task = self.max_ids.task.max(publisher.task);
        self.max_ids.handle = self.max_ids.handle.max(publisher.handle);
    }

    /// Records a failure that has no `Confirm`. If `publisher` is `None`, the failure may belong to
    /// any publisher.
    pub(in crate::proto) fn add_unawaited(
        &mut self,
        error: &Error,
        publisher: Option<PublisherId>,
        effects: &mut PendingEffects,
    ) {
        if self.unreported_errors.count == 0 {
            effects.notifications.push(Notification::UnawaitedPublishFailed(error.clone()));
        }
        self.record_error(error, publisher);
    }

    fn record_error(&mut self, error: &Error, publisher: Option<PublisherId>) {
        self.unreported_errors.add(error);
        match publisher {
            Some(PublisherId { task, handle }) => {
                self.by_task.add(task, error);
                self.by_handle.add(handle, error);
            }
            None => {
                self.by_task.add_unattributed(self.max_ids.task, error);
                self.by_handle.add_unattributed(self.max_ids.handle, error);
            }
        }
    }

    pub(super) fn hold_error(
        &mut self,
        sequence: u64,
        error: Error,
        publisher: PublisherId,
        is_awaited: bool,
    ) {
        self.held.insert(sequence, HeldError { error, publisher, is_awaited, is_reported: false });
    }

    pub(super) fn first_held_sequence(&self) -> Option<u64> {
        self.held.first_key_value().map(|(sequence, _)| *sequence)
    }

    #[inline]
    pub(super) fn take(&mut self, sequence: u64) -> Result<()> {
        if self.held.is_empty() {
            return Ok(());
        }
        self.held.remove(&sequence).map_or(Ok(()), |held| Err(held.error))
    }

    /// Handles the drop of the `Confirm` for `sequence`, whose error becomes an unawaited error.
    pub(super) fn abandon(&mut self, sequence: u64, effects: &mut PendingEffects) {
        if let Some(HeldError { error, publisher, is_reported: false, .. }) =
            self.held.remove(&sequence)
        {
            self.add_unawaited(&error, Some(publisher), effects);
        }
    }

    pub(in crate::proto) fn report_count(&self) -> u64 {
        self.report_count
    }

    /// Takes the errors for a flush by `caller` that began at `initial_report_count`.
    pub(in crate::proto) fn take_errors_for_flush(
        &mut self,
        caller: PublisherId,
        initial_report_count: u64,
    ) -> UnreportedErrors {
        self.record_held(|held| !held.is_awaited || held.publisher.task == caller.task);
        let concurrent_errors =
            (self.report_count > initial_report_count).then(|| self.last_report.clone());
        let own_errors = [self.by_task.take(caller.task), self.by_handle.take(caller.handle)];
        let mut reports =
            [self.take_unreported()].into_iter().chain(own_errors).chain(concurrent_errors);
        reports.find(|errors| errors.count > 0).unwrap_or_default()
    }

    /// Takes the errors that no flush has reported yet.
    pub(in crate::proto) fn take_unreported(&mut self) -> UnreportedErrors {
        self.record_held(|held| !held.is_awaited);
        if self.unreported_errors.count > 0 {
            self.report_count += 1;
            self.last_report = self.unreported_errors.clone();
        }
        mem::take(&mut self.unreported_errors)
    }

    fn record_held(&mut self, is_selected: impl Fn(&HeldError) -> bool) {
        let mut all_held = mem::take(&mut self.held);
        for held in all_held.values_mut().filter(|held| !held.is_reported && is_selected(held)) {
            held.is_reported = true;
            self.record_error(&held.error, Some(held.publisher));
        }
        self.held = all_held;
    }
}
