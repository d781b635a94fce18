//! Recovers the unsettled messages from the segments at startup.

use std::{collections::BTreeMap, num::NonZeroU32};

use super::{
    QueuePosition, RecordLocation, SharedState,
    ack_records::{self, SETTLED},
    compactor::SegmentUsage,
    data_directory::{Directory, FileKind},
    segment::SegmentIndex,
};
use crate::model::{clock::Millis, error::Error};

/// A stored message that was not settled. The first four fields are its [`QueuePosition`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct RecoveredMessage {
    pub(crate) queue_id: u64,
    pub(crate) sequence: u64,
    pub(crate) time: Millis,
    pub(crate) priority_index: u8,
    pub(crate) location: RecordLocation,
    pub(crate) body_size: u32,
    pub(crate) redelivery_count: u32,
}

/// Passes each unsettled message to `restore_message`, oldest first, and returns the usage of each
/// segment. `restore_message` returns whether the message's queue exists; if not, the message is
/// settled. Checks the manifest only if `has_manifest`, and always leaves it complete and synced.
pub(super) fn recover_segments(
    shared: &SharedState,
    has_manifest: bool,
    mut restore_message: impl FnMut(RecoveredMessage) -> bool,
) -> Result<BTreeMap<NonZeroU32, SegmentUsage>, Error> {
    let data_directory = &shared.data_directory;
    let files = data_directory.list_files()?;
    let log_files = files.iter().filter(|(_, kind)| *kind == FileKind::Log);
    let segments: Vec<_> = log_files.map(|(segment, _)| *segment).collect();
    for (segment, kind) in &files {
        if has_manifest
            && *kind == FileKind::ManifestEntry
            && segments.binary_search(segment).is_err()
        {
            data_directory.check_segment_deleted(*segment)?;
        }
    }
    let (mut segment_usages, mut orphan_acks_by_segment) = (BTreeMap::new(), Vec::new());

    for &segment in &segments {
        let stored_index = SegmentIndex::read_file(data_directory, segment)?;
        let is_indexed = stored_index.is_some();
        let index = match stored_index {
            Some(index) => index,
            None if Some(&segment) == segments.last() => {
                SegmentIndex::recover_newest_segment(data_directory, segment)?
            }
            None => {
                let log_bytes = data_directory.read_file(segment, FileKind::Log)?;
                SegmentIndex::scan_closed_segment(data_directory, segment, &log_bytes)?
            }
        };
        if index.valid_len == 0 {
            continue;
        }
        let (states, ack_count) = ack_records::read_states(data_directory, segment)?;
        let (mut live_bytes, mut orphan_acks) = (0, Vec::new());
        for (entry, _) in &index.records {
            let state = states.get(&entry.id).copied().unwrap_or(0);
            if state == SETTLED {
                continue;
            }
            let QueuePosition { queue_id, sequence, time, priority_index } = entry.position;
            let message = RecoveredMessage {
                queue_id,
                sequence,
                time,
                priority_index,
                location: RecordLocation {
                    segment,
                    id: entry.id,
                    expanded_len: entry.expanded_len,
                },
                body_size: entry.body_size,
                redelivery_count: state,
            };
            if restore_message(message) {
                live_bytes += u64::from(entry.expanded_len);
            } else {
                ack_records::encode_record(entry.id, SETTLED, &mut orphan_acks);
            }
        }
        orphan_acks_by_segment.extend((!orphan_acks.is_empty()).then_some((segment, orphan_acks)));
        let relocations = index.list_relocations();
        if !relocations.is_empty() {
            shared
                .relocation_tables
                .write()
                .entry(segment)
                .or_default()
                .replace_offsets(relocations);
        }
        let mut usage = SegmentUsage::new(index.valid_len, live_bytes, is_indexed);
        usage.base_ack_count = states.len();
        usage.requeue_ack_count = ack_count - states.len();
        segment_usages.insert(segment, usage);
    }

    // Messages are settled and files are removed only after every segment has passed its checks.
    for (segment, orphan_acks) in orphan_acks_by_segment {
        ack_records::append_to_file(data_directory, segment, &orphan_acks)?;
    }
    for (segment, kind) in files {
        if matches!(kind, FileKind::TemporaryLog | FileKind::TemporaryAcks)
            || !segment_usages.contains_key(&segment)
        {
            data_directory.remove_file(segment, kind)?;
        }
    }
    for segment in segment_usages.keys() {
        data_directory.add_to_manifest(*segment)?;
    }
    data_directory.sync_directory(Directory::Manifest)?;
    Ok(segment_usages)
}
