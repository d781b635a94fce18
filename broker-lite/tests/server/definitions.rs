//! Tests the import and export of definitions files.

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::FutureExt;
use leveret_broker::{Broker, Definitions, Hashing, QueueDefinition, QueueKind};
use serde_json::{Value, json};

use crate::support::{
    RABBITMQ_EXPORT, build_request, declare_exclusive_queue, has_password, start_broker,
};

async fn start_with_definitions(file: impl AsRef<[u8]>) -> Broker {
    Broker::builder().definitions(Definitions::parse(file).unwrap()).start().await.unwrap()
}

#[tokio::test]
async fn rabbitmqs_export_loads_with_its_passwords() {
    let broker = start_with_definitions(RABBITMQ_EXPORT).await;
    let (admin, shop) = (broker.admin(), broker.admin().vhost("shop").unwrap());
    assert!(
        has_password(&broker, "ann", "pässword")
            && admin.user("ann").unwrap().has_tag("monitoring")
    );
    assert!(has_password(&broker, "bob", "secret"));
    assert!(!has_password(&broker, "ann", "secret"));
    assert!(has_password(&broker, "old", "secret") && !has_password(&broker, "old", "other"));
    let kinds: Vec<_> = shop.queues().iter().map(|queue| queue.kind).collect();
    assert_eq!(kinds, [QueueKind::Quorum, QueueKind::Classic, QueueKind::Stream]);
    assert_eq!(shop.route("orders", "eu.created").unwrap().queues, ["billing"]);
    assert!(shop.as_user("ann").unwrap().declare_queue(QueueDefinition::new("q")).is_err());
}

#[test]
fn every_unsupported_item_is_reported() {
    let definitions = Definitions::parse(RABBITMQ_EXPORT).unwrap();
    let expected = ["the exchange type 'x-local-random'", "exchange 'random' is skipped"];
    let lines = definitions.unsupported();
    assert_eq!(lines.len(), expected.len(), "{lines:#?}");
    for expected_text in expected {
        assert!(
            lines.iter().any(|line| line.contains(expected_text)),
            "{expected_text}: {lines:#?}"
        );
    }
    let misspelled = Definitions::parse(r#"{"queus": [{"name": "q"}]}"#).unwrap();
    assert_eq!(misspelled.unsupported(), ["queus[0] (name 'q'): not supported"]);
    let misspelled =
        Definitions::parse(r#"{"queues": [{"name": "q", "args": {"a": 1}}]}"#).unwrap();
    assert_eq!(misspelled.unsupported(), ["queues[0] (name 'q'): unsupported fields: \"args\""]);
}

#[tokio::test]
async fn encoding_and_line_endings_do_not_affect_an_import() {
    let expected_export =
        start_with_definitions(RABBITMQ_EXPORT).await.admin().export_definitions();
    let windows =
        format!("\u{feff}{:#}\n\n", serde_json::from_str::<Value>(RABBITMQ_EXPORT).unwrap())
            .replace('\n', "\r\n");
    let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [windows.into_bytes(), utf16, expected_export.clone().into_bytes()] {
        assert_eq!(
            start_with_definitions(file).await.admin().export_definitions(),
            expected_export
        );
    }
    let latin1: Vec<_> = RABBITMQ_EXPORT.chars().map(|c| c as u8).collect();
    assert!(Definitions::parse(latin1).unwrap_err().reason().contains("not UTF-8"));
}

#[tokio::test]
async fn an_argon2_hash_survives_export_and_import() {
    let builder = Broker::builder().password_hashing(Hashing::Argon2).user("ann", "pw");
    let file = builder.start().await.unwrap().admin().export_definitions();
    assert!(file.contains("need a new password: ann"));
    assert!(has_password(&start_with_definitions(file).await, "ann", "pw"));
}

#[tokio::test]
async fn the_files_version_selects_the_default_hashing_algorithm() {
    let users = json!([{ "name": "old", "password_hash": "c2FsdNQqD3Qv/Bvk4cwIRcJCnJc=" }]);
    let build_file = |version| json!({ "rabbit_version": version, "users": users }).to_string();
    let export = start_with_definitions(build_file("3.5.7")).await.admin().export_definitions();
    assert!(has_password(&start_with_definitions(export).await, "old", "secret"));
    for version in ["3.6.0", "3.13.7", ""] {
        let refusal = Definitions::parse(build_file(version)).unwrap_err();
        assert!(refusal.reason().contains("not a valid Sha256 hash"), "{version}: {refusal}");
    }
}

#[tokio::test]
async fn older_and_hand_written_forms_load() {
    let file = json!({
        "users": [{ "name": "ann", "password": "pw", "tags": "management,monitoring" }],
        "vhosts": [{ "name": "/", "metadata": { "default_queue_type": "undefined" }, "limits": [] }],
        "queues": [{ "name": "q", "type": "quorum", "arguments": [] }],
        "bindings": [{ "source": "", "destination": "q", "destination_type": "queue", "routing_key": "q" }],
    });
    let broker = start_with_definitions(file.to_string()).await;
    assert!(has_password(&broker, "ann", "pw"));
    assert_eq!(broker.admin().user("ann").unwrap().tags.len(), 2);
    assert_eq!(broker.queue("q").unwrap().kind, QueueKind::Quorum);
}

#[tokio::test]
async fn an_import_error_identifies_its_item_and_changes_nothing() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let _owner = declare_exclusive_queue(&broker.url(), "taken").await;
    let (valid_item, initial_export) =
        (json!({ "name": "good" }), broker.admin().export_definitions());
    let build_bindings = |destination| json!([{ "source": "amq.topic", "destination": destination, "destination_type": "queue" }]);
    let expensive_hash = format!("$argon2id$v=19$m=4000000,t=1,p=1$c2FsdHNhbHQ${}", "A".repeat(43));
    let expensive_user = json!({
        "name": "u",
        "password_hash": BASE64_STANDARD.encode(expensive_hash),
        "hashing_algorithm": "leveret_password_hashing_argon2",
    });
    let grant =
        json!({ "user": "good", "vhost": "good", "configure": "(", "write": "", "read": "" });
    for (file, expected_error) in [
        (
            json!({ "queues": [valid_item, { "name": "q", "durable": 1 }] }),
            "queues[1] (name 'q'): \"durable\" must be",
        ),
        (
            json!({ "queues": [valid_item, { "name": "q", "vhost": "v" }] }),
            "vhost 'v' is used but not defined",
        ),
        (
            json!({ "queues": [valid_item], "users": [{ "name": "u", "password_hash": "x" }] }),
            "users[0] (name 'u')",
        ),
        (
            json!({ "queues": [valid_item, { "name": "q", "arguments": { "x-expires": "a" } }] }),
            "queue 'q': invalid arg",
        ),
        (json!({ "queues": {} }), "\"queues\" must be a list"),
        (
            json!({ "users": [valid_item], "queues": [valid_item], "bindings": build_bindings("q") }),
            "no queue 'q'",
        ),
        (
            json!({ "queues": [valid_item, { "name": "taken" }], "bindings": build_bindings("taken") }),
            "locked",
        ),
        (
            json!({ "users": [valid_item], "vhosts": [valid_item], "permissions": [grant] }),
            "regular expression",
        ),
        (json!({ "exchanges": [valid_item, { "name": "amq.mine" }] }), "reserved prefix"),
        (json!({ "users": [valid_item, expensive_user] }), "too costly"),
        (
            json!({ "queues": [valid_item, { "name": "n".repeat(1 << 20) }] }),
            "queues[1]: the item is larger",
        ),
        (json!({ "queues": [valid_item], "unknown": vec![0; 100_001] }), "over 100000 items"),
        (json!("queues"), "expected a JSON object"),
    ] {
        let response = build_request("POST /api/definitions").json(file).send(addr).await;
        assert!(
            response.status == 400
                && response.json()["reason"].as_str().unwrap().contains(expected_error),
            "{}",
            response.body
        );
    }
    assert_eq!(broker.admin().export_definitions(), initial_export);
    let duplicate_key_result =
        Definitions::parse(r#"{"queues": [{"name": "a"}], "queues": [{"name": "b"}]}"#);
    assert!(duplicate_key_result.unwrap_err().reason().contains("duplicate key \"queues\""));
}

#[tokio::test]
async fn an_import_uses_existing_topology_and_completes_after_its_future_is_dropped() {
    let broker =
        start_with_definitions(r#"{"exchanges": [{"name": "x"}], "queues": [{"name": "old"}]}"#)
            .await;
    let queues: Value = (0..1000).map(|n| json!({ "name": n.to_string() })).collect();
    let binding = json!({ "source": "x", "destination": "old", "destination_type": "queue" });
    let file = Definitions::parse(json!({ "queues": queues, "bindings": [binding] }).to_string());
    broker.admin().import_definitions(file.unwrap()).now_or_never();
    broker.until("the binding exists", || broker.bindings().len() == 1).await.unwrap();
    assert_eq!(broker.queues().len(), 1001);
}

#[tokio::test]
async fn an_inequivalent_existing_queue_is_kept_and_reported() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("q")).unwrap();
    let file = json!({ "queues": [{ "name": "q", "type": "quorum" }, { "name": "r" }] });
    let response = build_request("POST /api/definitions").json(file).send(addr).await;
    assert!(response.json()["skipped"][0].as_str().unwrap().starts_with("queue 'q': inequivalent"));
    assert!(broker.queue("q").unwrap().kind == QueueKind::Classic && broker.queue("r").is_some());
}

#[tokio::test]
async fn an_omission_that_widens_access_or_loses_messages_fails_the_import() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let existing = json!({ "queues": [{ "name": "old" }], "exchanges": [{ "name": "old" }] });
    assert_eq!(build_request("POST /api/definitions").json(existing).send(addr).await.status, 204);
    let initial_export = broker.admin().export_definitions();
    let delayed = json!({ "name": "d", "type": "x-delayed-message" });
    let dead_lettering = json!({ "name": "old", "arguments": { "x-dead-letter-exchange": "d" } });
    let alternate = json!({ "name": "x", "arguments": { "alternate-exchange": "d" } });
    let policy =
        json!({ "name": "p", "pattern": "", "definition": { "dead-letter-exchange": "d" } });
    let binding = json!({ "source": "old", "destination": "d", "destination_type": "exchange" });
    let shovel = json!({ "component": "shovel", "name": "s", "value": { "src-exchange": "old" } });
    let user = json!({ "name": "u", "password_hash": "AAAA", "hashing_algorithm": "custom" });
    let vhost = json!({ "name": "v", "metadata": { "protected_from_deletion": true } });
    let cases = [
        (
            json!({ "exchanges": [delayed], "queues": [dead_lettering] }),
            "x-dead-letter-exchange 'd' has",
        ),
        (json!({ "exchanges": [delayed, alternate] }), "alternate-exchange 'd' has"),
        (json!({ "exchanges": [delayed], "policies": [policy] }), "policy 'p' in vhost '/'"),
        (json!({ "exchanges": [delayed], "bindings": [binding] }), "destination exchange 'd'"),
        (json!({ "queues": [{ "name": "q", "type": "custom" }] }), "queue type 'custom'"),
        (json!({ "parameters": [shovel] }), "src-exchange"),
        (json!({ "users": [user] }), "hashing_algorithm 'custom'"),
        (json!({ "vhosts": [vhost] }), "protected_from_deletion"),
        (json!({ "queues": [{ "name": "new" }, dead_lettering] }), "keeping the existing queue"),
        (json!({ "exchanges": [{ "name": "old", "type": "topic" }] }), "the existing exchange"),
        (json!({ "exchanges": [{ "name": "old", "internal": true }] }), "the existing exchange"),
    ];
    let vhost_case = ("/%2F", (json!({ "topic_permissions": [{}] }), "access wider"));
    for (path, (file, expected_error)) in
        cases.map(|case| ("", case)).into_iter().chain([vhost_case])
    {
        let request = build_request(&format!("POST /api/definitions{path}"));
        let response = request.json(file).send(addr).await;
        assert!(
            response.status == 400 && response.body.contains(expected_error),
            "{expected_error}: {}",
            response.body
        );
    }
    assert_eq!(broker.admin().export_definitions(), initial_export);
}

#[tokio::test]
async fn a_vhost_export_is_imported_into_another_vhost_as_a_multipart_form() {
    let definitions = Definitions::parse(RABBITMQ_EXPORT).unwrap();
    let (broker, addr) = start_broker(Broker::builder().definitions(definitions)).await;
    let file = build_request("GET /api/definitions/shop").send(addr).await.body;
    let form =
        format!("--b\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{file}\r\n--b--\r\n");
    let upload = build_request("POST /api/definitions/%2F")
        .header("content-type", "multipart/form-data; boundary=b");
    assert_eq!(upload.body(form).send(addr).await.status, 204);
    assert_eq!(broker.route("orders", "eu.created").unwrap().queues, ["billing"]);
    assert!(
        start_with_definitions(file)
            .await
            .admin()
            .vhost("shop")
            .unwrap()
            .queue("billing")
            .is_some()
    );
}

#[tokio::test]
async fn mutated_definitions_files_cause_no_panic() {
    let (broker, mut rng) = (Broker::start().await.unwrap(), fastrand::Rng::with_seed(7));
    let replacement_values =
        [json!(null), json!(""), json!(-1), json!([[]]), json!({ "": {} }), json!("é".repeat(200))];
    let mut error_count = 0;
    for _ in 0..300 {
        let mut file: Value = serde_json::from_str(RABBITMQ_EXPORT).unwrap();
        let mut target = &mut file;
        for _ in 0..rng.usize(1..5) {
            let keys = target.as_object().map(|fields| fields.keys().cloned().collect::<Vec<_>>());
            if let Some(key) = rng.choice(keys.unwrap_or_default()) {
                target = &mut target[key];
            }
            if let Some(length @ 1..) = target.as_array().map(Vec::len) {
                target = &mut target[rng.usize(..length)];
            }
        }
        *target = rng.choice(&replacement_values).unwrap().clone();
        match Definitions::parse(file.to_string()) {
            Ok(definitions) => drop(broker.admin().import_definitions(definitions).await),
            Err(_) => error_count += 1,
        }
    }
    assert!((1..300).contains(&error_count));
}
