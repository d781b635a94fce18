//! Checks that each crate's `src/` is the stack of modules that `docs/architecture.md` describes.

mod references;

use std::{fs, path::Path};

use self::references::find_references;

/// The most files and directories that a crate's `src/` may contain.
const MAX_ENTRY_COUNT: usize = 12;

/// A top-level module's name, and the identifiers that its code must not use.
type Layer = (&'static str, &'static [&'static str]);

const PROTOCOL_STATE: &[&str] = &["with_locked_state", "ConnectionState"];
const CLIENT_SOCKETS: &[&str] = &["TcpStream", "AsyncRead", "AsyncWrite"];
const RUNTIME: &[&str] =
    &["tokio", "tracing", "Mutex", "RwLock", "Instant::now", "SystemTime::now"];

/// The client's modules from top to bottom. A module imports only from those after it.
const CLIENT_LAYERS: &[Layer] = &[
    ("worker", PROTOCOL_STATE),
    ("rpc", PROTOCOL_STATE),
    ("api", CLIENT_SOCKETS),
    ("io", &[]),
    ("telemetry", &[]),
    ("proto", RUNTIME),
    ("model", &[]),
    ("config", &[]),
    ("error", &[]),
    ("envelope", &[]),
];

const QUEUE_INTERNALS: &[&str] = &["LockedQueue", "QueueEntry", "find_queue", "with_locked_state"];
const FILES: &[&str] = &["fs", "File", "OpenOptions"];
const FRAMES_AND_SOCKETS: &[&str] =
    &["Frame", "Outgoing", "AMQPClass", "TcpListener", "TcpStream", "AsyncRead", "AsyncWrite"];

/// The broker's modules from top to bottom.
const BROKER_LAYERS: &[Layer] = &[
    ("server", &[]),
    ("management", QUEUE_INTERNALS),
    ("testing", QUEUE_INTERNALS),
    ("amqp", FILES),
    ("admin", FILES),
    ("net", FILES),
    ("engine", FRAMES_AND_SOCKETS),
    ("storage", &[]),
    ("model", &[]),
];

/// Returns the rules that one file breaks. `path` is relative to the crate's `src/`.
fn check_file(layers: &[Layer], path: &str, source: &str) -> Vec<String> {
    let mut violations = Vec::new();
    if !source.starts_with("//!") {
        violations.push(format!("{path} does not open with a `//!` comment"));
    }
    let module_path = path.trim_end_matches(".rs").trim_end_matches("/mod");
    let segments: Vec<&str> = module_path.split('/').collect();
    // A binary is a crate of its own, and a unit test may drive its module through the whole stack.
    if matches!(segments[0], "lib" | "bin") || segments.contains(&"tests") {
        return violations;
    }
    let find_index = |name: &str| layers.iter().position(|(layer_name, _)| *layer_name == name);
    let Some(layer_index) = find_index(segments[0]) else {
        violations.push(format!("{path} belongs to no layer"));
        return violations;
    };
    let references = find_references(source, segments.len());
    for name in &references.root_segments {
        match find_index(name) {
            Some(index) if index >= layer_index => {}
            Some(_) => violations.push(format!("{path} imports from the higher layer `{name}`")),
            None => violations.push(format!("{path} imports `{name}` through lib.rs")),
        }
    }
    for name in layers[layer_index].1.iter().filter(|name| references.identifiers.contains(**name))
    {
        violations.push(format!("{path} must not use `{name}`"));
    }
    violations
}

/// Checks every Rust file under `directory`, which is `source_root` or one of its descendants.
fn check_directory(layers: &[Layer], source_root: &Path, directory: &Path) -> Vec<String> {
    let mut violations = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            violations.extend(check_directory(layers, source_root, &path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let relative_path = path.strip_prefix(source_root).unwrap().to_str().unwrap();
            let source = fs::read_to_string(&path).unwrap();
            violations.extend(check_file(layers, &relative_path.replace('\\', "/"), &source));
        }
    }
    violations
}

fn assert_layered(crate_directory: &str, layers: &[Layer]) {
    let source_root =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(crate_directory).join("src");
    let entry_count = fs::read_dir(&source_root).unwrap().count();
    assert!(entry_count <= MAX_ENTRY_COUNT, "{crate_directory}/src has {entry_count} entries");
    let violations = check_directory(layers, &source_root, &source_root);
    assert!(violations.is_empty(), "in {crate_directory}/src:\n{}", violations.join("\n"));
}

#[test]
fn client_imports_point_down() {
    assert_layered("client", CLIENT_LAYERS);
}

#[test]
fn broker_imports_point_down() {
    assert_layered("broker-lite", BROKER_LAYERS);
}

#[test]
fn check_reports_each_kind_of_violation() {
    let check = |path, code| check_file(CLIENT_LAYERS, path, &format!("//! A module.\n{code}"));
    let upward = ["io/a.rs imports from the higher layer `api`"];
    assert_eq!(check("io/a.rs", "use crate::{proto::A, api::{B, C}};"), upward);
    assert_eq!(check("io/a.rs", "fn f() { call(crate::api::g()) }"), upward);
    assert_eq!(check("io/a.rs", "use super::super::api::B;"), upward);
    assert_eq!(check("io/a.rs", "mod b { use super::super::super::api::B; }"), upward);
    assert_eq!(
        check("io/mod.rs", "use super::Error;"),
        ["io/mod.rs imports `Error` through lib.rs"]
    );
    assert_eq!(
        check("proto/a.rs", "fn f() { Instant::now(); }"),
        ["proto/a.rs must not use `Instant::now`"]
    );
    assert_eq!(check("other.rs", ""), ["other.rs belongs to no layer"]);
    assert_eq!(
        check_file(CLIENT_LAYERS, "io/a.rs", ""),
        ["io/a.rs does not open with a `//!` comment"]
    );
    let allowed = "use super::api; /// [crate::api]\npub(crate) use crate::model::A;";
    assert_eq!(check("io/a.rs", allowed), [""; 0]);
}
