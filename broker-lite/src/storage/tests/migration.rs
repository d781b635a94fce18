//! Tests the migration from format 1 with a failure at each write and sync.

use std::{fs, path::Path, sync::Arc};

use super::list_entries;
use crate::{
    model::{definition::VhostDefinition, resource_monitor::ResourceMonitor},
    server::broker::Broker,
    storage::{Definition, DefinitionChange, StopMode, Store},
};

fn copy_directory(source: &Path, target: &Path) {
    fs::create_dir_all(target).unwrap();
    for path in list_entries(source) {
        let target_path = target.join(path.file_name().unwrap());
        if path.is_dir() {
            copy_directory(&path, &target_path);
        } else {
            fs::copy(&path, target_path).unwrap();
        }
    }
}

/// Starts a store in which only `operation_count` writes and syncs succeed, and which saves the
/// vhost `new`. Returns whether the start succeeded, and whether the format version was synced.
fn start_with_failure(root: &Path, operation_count: u32) -> (bool, bool) {
    let (store, _) = Store::open(root, Arc::new(ResourceMonitor::new(None)), 0).unwrap();
    let simulator = &store.shared.data_directory.disk_simulator;
    simulator.0.lock().remaining_operations = Some(operation_count);
    let save_vhost = || {
        let vhost = Definition::Vhost(VhostDefinition::new("new"));
        store.save_definition_change(DefinitionChange::Put(vhost));
        Ok(())
    };
    let is_started = store.start(|_| true, save_vhost).is_ok();
    let _ = store.stop(StopMode::Abrupt);
    let is_version_synced = simulator.0.lock().synced_lens.get(&root.join("format")) == Some(&2);
    (is_started, is_version_synced)
}

/// Returns a description of every definition and message outside the vhost `new`, and whether that
/// vhost exists.
async fn read_contents(root: &Path) -> (Vec<String>, bool) {
    let broker = Broker::builder().without_tcp().data_dir(root).start().await.unwrap();
    let admin = broker.admin();
    let has_new_vhost = admin.delete_vhost("new").is_ok();
    let mut contents = vec![format!("{:?}", (admin.vhosts(), admin.users(), admin.permissions()))];
    for vhost in admin.list_vhost_admins() {
        contents.push(format!("{:?}", (vhost.exchanges(), vhost.bindings())));
        for queue in vhost.queues() {
            let messages = vhost.messages(&queue.definition.name).unwrap();
            let bodies: Vec<_> = messages.iter().map(|message| message.text()).collect();
            contents.push(format!("{:?}", (queue.definition, bodies)));
        }
    }
    broker.stop().await.unwrap();
    (contents, has_new_vhost)
}

#[tokio::test]
async fn a_format_1_directory_is_complete_after_a_failure_at_each_step_of_its_migration() {
    for fixture_name in ["format-1", "format-1-worn"] {
        let copy_fixture = || {
            let directory = tempfile::tempdir().unwrap();
            let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
            copy_directory(&fixtures.join(fixture_name), directory.path());
            directory
        };
        let (expected_contents, _) = read_contents(copy_fixture().path()).await;
        let mut unsynced_version_count = 0;
        for operation_count in 0.. {
            let directory = copy_fixture();
            let (root, format_path) = (directory.path(), directory.path().join("format"));
            let (is_started, is_version_synced) = start_with_failure(root, operation_count);
            if !is_version_synced && fs::read(&format_path).unwrap() != b"1\n" {
                // A power loss reverts the unsynced write.
                fs::write(&format_path, "1\n").unwrap();
                unsynced_version_count += 1;
            }
            let (contents, has_new_vhost) = read_contents(root).await;
            assert_eq!(contents, expected_contents, "{fixture_name}, step {operation_count}");
            assert_eq!(has_new_vhost, is_started);
            assert!(is_version_synced || !has_new_vhost, "a row preceded the format version");
            assert_eq!(fs::read(&format_path).unwrap(), b"2\n");
            if is_started {
                break;
            }
        }
        assert_eq!(unsynced_version_count, 1);
    }
}
