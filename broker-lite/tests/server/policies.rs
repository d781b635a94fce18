//! Tests policies in definitions files and in `ctl`.

use leveret_broker::{Broker, Definitions, Policy, PolicyTarget, Publication, QueueDefinition};
use serde_json::{Value, json};

use crate::{
    ctl::{build_ctl_command, run_ctl},
    support::{run_expecting_error, start_broker},
};

fn parse_definitions(file: &Value) -> Definitions {
    Definitions::parse(file.to_string()).unwrap()
}

#[tokio::test]
async fn an_import_keeps_policies_with_cluster_and_plugin_keys() {
    let definition = json!({ "ha-mode": "all", "federation-upstream": "u", "max-length": 1 });
    let file = json!({
        "policies": [{ "name": "ha", "pattern": "", "definition": definition }],
        "parameters": [{
            "component": "operator_policy",
            "name": "cap",
            "value": { "pattern": "", "definition": [["message-ttl", 5]] },
        }],
        "queues": [{ "name": "classic" }, { "name": "quorum", "type": "quorum" }],
    });
    let broker = Broker::start().await.unwrap();
    let skipped = broker.admin().import_definitions(parse_definitions(&file)).await.unwrap();
    assert!(
        matches!(&skipped[..], [line] if line.contains(r#"["federation-upstream", "ha-mode"]"#))
    );
    let get_policies = |queue| broker.queue(queue).unwrap().policies;
    assert_eq!(get_policies("classic").definition["max-length"], 1);
    assert_eq!(Value::from(get_policies("quorum").definition), json!({ "message-ttl": 5 }));

    let exported = Definitions::parse(broker.admin().export_definitions()).unwrap();
    let copy = Broker::builder().definitions(exported).start().await.unwrap();
    assert_eq!(copy.admin().policies("/").unwrap(), broker.admin().policies("/").unwrap());
}

#[tokio::test]
async fn an_import_applies_neither_an_overridden_policy_nor_a_part_of_an_invalid_file() {
    let broker = Broker::start().await.unwrap();
    broker.declare_queue(QueueDefinition::new("jobs")).unwrap();
    broker.publish(&Publication::new("", "jobs", "a")).await.unwrap();
    let build_file = |second_limit: i64| {
        parse_definitions(&json!({ "policies": [
            { "name": "a", "pattern": "", "definition": { "max-length": 0 } },
            { "name": "b", "pattern": "", "definition": { "max-length": second_limit }, "priority": 1 },
        ]}))
    };
    let refusal = broker.admin().import_definitions(build_file(-1)).await.unwrap_err();
    assert!(refusal.reason().starts_with("policy 'b' in '/': the policy key 'max-length'"));
    assert_eq!(broker.admin().policies("/").unwrap(), []);
    broker.admin().import_definitions(build_file(5)).await.unwrap();
    assert_eq!(broker.queue("jobs").unwrap().ready, 1);
}

#[tokio::test]
async fn ctl_sets_lists_and_clears_policies() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    broker.declare_queue(QueueDefinition::new("jobs")).unwrap();
    run_ctl(addr, r#"set_policy --priority -1 --apply-to queues p ^j {"max-length":5}"#).await;
    run_ctl(addr, r#"set_operator_policy cap ^j {"max-length":2}"#).await;
    let expected = Policy::new("p", "^j").key("max-length", 5).priority(-1);
    assert_eq!(broker.admin().policies("/").unwrap()[0], expected.apply_to(PolicyTarget::Queues));
    assert_eq!(
        run_ctl(addr, "list_policies -s").await,
        "/\tp\t^j\tqueues\t{\"max-length\":5}\t-1\n"
    );
    assert_eq!(
        run_ctl(addr, "list_queues -s policy operator_policy effective_policy_definition").await,
        "p\tcap\t[{\"max-length\",2}]\n"
    );
    for (arguments, expected_error) in [
        ("set_policy p ^j {", "not valid JSON"),
        (r#"set_policy p ^j {"ttl":1}"#, "not recognised"),
        (r#"set_policy -p missing p ^j {"expires":1}"#, "vhost missing not found"),
        ("clear_operator_policy p", "no operator policy 'p'"),
    ] {
        let error = run_expecting_error(&mut build_ctl_command(addr, arguments)).await;
        assert!(error.contains(expected_error), "{error}");
    }
    run_ctl(addr, "clear_policy p").await;
    run_ctl(addr, "clear_operator_policy cap").await;
    assert_eq!(run_ctl(addr, "list_operator_policies -s").await, "");
    assert_eq!(broker.queue("jobs").unwrap().policies, Default::default());
}
