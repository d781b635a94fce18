//! Stores vhosts, users, permissions and the durable topology as JSON rows in one redb table.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition, TableError};

use super::{
    data_directory::{DataDirectory, Directory},
    definition_record::DefinitionRecord,
};
use crate::model::{
    definition::{Binding, ExchangeDefinition, QueueDefinition, VhostDefinition},
    error::{Error, WithPath},
    limit::Limit,
    policy::Policy,
    user::{Grant, TopicGrant, User},
};

const DEFINITIONS_TABLE: TableDefinition<&str, &str> = TableDefinition::new("definitions");
/// The size of redb's cache. It is small, because the table is read only at startup.
const CACHE_BYTES: usize = 1 << 20;

/// One row of the table, in the types of `model`. [`DefinitionRecord`] is its stored form.
#[derive(Clone, Debug)]
pub(crate) enum Definition {
    /// The state of the most recent run of the broker.
    Run {
        /// Whether that run synced every ack record and had no outstanding delivery at its stop.
        stopped_cleanly: bool,
        /// Messages in segments with a lower number may have been delivered without an ack record.
        in_doubt_below: u32,
        /// Whether that run maintained `manifest/`. Release 0.1.0 does not, and clears this field.
        has_manifest: bool,
    },
    Vhost(VhostDefinition),
    User(User),
    Grant(Grant),
    TopicGrant(TopicGrant),
    Limit(Limit),
    Exchange {
        vhost: String,
        exchange: ExchangeDefinition,
    },
    Queue {
        vhost: String,
        id: u64,
        queue: QueueDefinition,
    },
    Binding {
        vhost: String,
        binding: Binding,
    },
    Policy {
        vhost: String,
        policy: Policy,
    },
}

/// The insertion, replacement or removal of one row.
#[derive(Clone, Debug)]
pub(crate) enum DefinitionChange {
    Put(Definition),
    Remove(Definition),
}

impl DefinitionChange {
    /// Whether it changes the queue or exchange `name` in `vhost_name`, or a binding to it.
    pub(super) fn affects_resource(&self, vhost_name: &str, name: &str) -> bool {
        let (Self::Put(definition) | Self::Remove(definition)) = self;
        let (vhost, changed_name) = match definition {
            Definition::Exchange { vhost, exchange } => (vhost, exchange.name.as_str()),
            Definition::Queue { vhost, queue, .. } => (vhost, queue.name.as_str()),
            Definition::Binding { vhost, binding } => (vhost, binding.destination.name()),
            _ => return false,
        };
        vhost == vhost_name && changed_name == name
    }
}

type DatabaseResult<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The `definitions.redb` file.
#[derive(Debug)]
pub(super) struct DefinitionsDatabase {
    /// `None` after a failed commit, until the next commit replaces the file.
    database: Option<Database>,
    path: PathBuf,
}

impl DefinitionsDatabase {
    pub(super) fn get_path(root: &Path) -> PathBuf {
        root.join("definitions.redb")
    }

    /// Opens or creates the database, and returns its definitions in key order.
    pub(super) fn open(
        data_directory: &DataDirectory,
        has_segments: bool,
    ) -> Result<(Self, Vec<Definition>), Error> {
        let path = Self::get_path(&data_directory.root);
        let database = if !path.try_exists().with_path(&path)?
            || !has_segments && is_uninitialized(&path).with_path(&path)?
        {
            create_database(data_directory, &[])?
        } else {
            open_database(&path)?
        };
        let definitions = read_definitions(&database).map_err(io::Error::other).with_path(&path)?;
        Ok((Self { database: Some(database), path }, definitions))
    }

    /// Applies `changes` atomically, and syncs them. It may be called again after an error.
    pub(super) fn commit_changes(
        &mut self,
        data_directory: &DataDirectory,
        changes: &[DefinitionChange],
    ) -> Result<(), Error> {
        let database = match self.database.take() {
            Some(database) => database,
            // A failed sync cannot be retried in place, so the rows are copied to a new file.
            None => {
                let definitions = read_definitions(&open_database(&self.path)?);
                let definitions = definitions.map_err(io::Error::other).with_path(&self.path)?;
                create_database(
                    data_directory,
                    &definitions.into_iter().map(DefinitionChange::Put).collect::<Vec<_>>(),
                )?
            }
        };
        #[cfg(test)]
        data_directory.disk_simulator.intercept_definitions_commit().with_path(&self.path)?;
        write_changes(&database, changes).map_err(io::Error::other).with_path(&self.path)?;
        self.database = Some(database);
        Ok(())
    }
}

/// Whether the file lacks redb's magic number, which redb writes last. Release 0.1.0 created the
/// file under its final name, and left it uninitialized if it was killed during its first start.
fn is_uninitialized(path: &Path) -> io::Result<bool> {
    let mut magic_number = Vec::new();
    File::open(path)?.take(8).read_to_end(&mut magic_number)?;
    Ok(magic_number.iter().all(|byte| *byte == 0))
}

fn open_database(path: &Path) -> Result<Database, Error> {
    let mut builder = Database::builder();
    builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(true);
    builder.create(path).map_err(io::Error::other).with_path(path)
}

/// Builds a database under a temporary name, so that `definitions.redb` is never incomplete.
fn create_database(
    data_directory: &DataDirectory,
    changes: &[DefinitionChange],
) -> Result<Database, Error> {
    let path = DefinitionsDatabase::get_path(&data_directory.root);
    let temporary_path = path.with_extension("tmp");
    if temporary_path.exists() {
        fs::remove_file(&temporary_path).with_path(&temporary_path)?;
    }
    let database = open_database(&temporary_path)?;
    write_changes(&database, changes).map_err(io::Error::other).with_path(&temporary_path)?;
    fs::rename(&temporary_path, &path).with_path(&path)?;
    data_directory.sync_directory(Directory::Root)?;
    Ok(database)
}

fn read_definitions(database: &Database) -> DatabaseResult<Vec<Definition>> {
    let table = match database.begin_read()?.open_table(DEFINITIONS_TABLE) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(Vec::new()),
        table => table?,
    };
    table
        .iter()?
        .map(|row| Ok(serde_json::from_str::<DefinitionRecord>(row?.1.value())?.into()))
        .collect()
}

fn write_changes(database: &Database, changes: &[DefinitionChange]) -> DatabaseResult<()> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(DEFINITIONS_TABLE)?;
    for change in changes {
        let (DefinitionChange::Put(definition) | DefinitionChange::Remove(definition)) = change;
        let record = DefinitionRecord::from(definition.clone());
        match change {
            DefinitionChange::Put(_) => {
                table.insert(&*record.encode_key(), &*serde_json::to_string(&record)?)?
            }
            DefinitionChange::Remove(_) => table.remove(&*record.encode_key())?,
        };
    }
    drop(table);
    Ok(transaction.commit()?)
}
