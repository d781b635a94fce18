//! Tests the limits of vhosts and users in definitions, `ctl` and the data directory.

use leveret_broker::{Broker, Definitions, LimitKind};

use crate::{
    ctl::{build_ctl_command, run_ctl},
    support::{RABBITMQ_EXPORT, run_expecting_error, start_broker},
};

fn list_limits(broker: &Broker) -> Vec<(LimitKind, u64)> {
    broker.admin().limits().iter().map(|limit| (limit.kind, limit.value)).collect()
}

#[tokio::test]
async fn limits_survive_an_export_and_a_restart_and_are_deleted_with_their_owner() {
    let source = Broker::builder().definitions(Definitions::parse(RABBITMQ_EXPORT).unwrap());
    let source = source.start().await.unwrap();
    assert_eq!(
        list_limits(&source),
        [(LimitKind::VhostQueues, 50), (LimitKind::UserConnections, 5)]
    );
    // The vhost has three queues.
    source.admin().set_limit(LimitKind::VhostQueues, "shop", Some(1)).unwrap();
    let export = Definitions::parse(source.admin().export_definitions()).unwrap();
    let directory = tempfile::tempdir().unwrap();
    let create_builder = || Broker::builder().data_dir(directory.path());
    create_builder().definitions(export).start().await.unwrap().stop().await.unwrap();

    let broker = create_builder().start().await.unwrap();
    assert_eq!(broker.admin().limits(), source.admin().limits());
    assert_eq!(broker.admin().vhost("shop").unwrap().queues().len(), 3);
    let file = r#"{"vhosts": [{"name": "new"}], "queues": [{"name": "q", "vhost": "shop"}]}"#;
    let refusal = broker.admin().import_definitions(Definitions::parse(file).unwrap()).await;
    assert!(refusal.unwrap_err().reason().contains("queue limit"));
    assert!(broker.admin().vhost("new").is_err());

    broker.admin().delete_user("ann").unwrap();
    broker.admin().delete_vhost("shop").unwrap();
    broker.stop().await.unwrap();
    assert_eq!(list_limits(&create_builder().start().await.unwrap()), []);
}

#[tokio::test]
async fn ctl_manages_limits() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    run_ctl(addr, r#"set_vhost_limits {"max-connections":1}"#).await;
    run_ctl(addr, r#"set_vhost_limits {"max-queues":2}"#).await;
    run_ctl(addr, r#"set_user_limits guest {"max-connections":3}"#).await;
    run_ctl(addr, r#"set_user_limits guest {"max-channels":4}"#).await;
    run_ctl(addr, "change_password guest guest").await;
    for (arguments, expected_error) in [
        (r#"set_user_limits guest {"max-channels":9,"max-queues":1}"#, "unknown limit"),
        (r#"set_user_limits nobody {"max-channels":1}"#, "no user 'nobody'"),
        (r#"set_vhost_limits {"max-queues":"1"}"#, "object of integers"),
    ] {
        let error = run_expecting_error(&mut build_ctl_command(addr, arguments)).await;
        assert!(error.contains(expected_error), "{error}");
    }
    assert_eq!(run_ctl(addr, "list_vhost_limits -s").await, "/\t{\"max-queues\":2}\n");
    run_ctl(addr, "clear_vhost_limits").await;
    assert_eq!(
        list_limits(&broker),
        [(LimitKind::UserConnections, 3), (LimitKind::UserChannels, 4)]
    );
    run_ctl(addr, "clear_user_limits guest max-connections").await;
    assert_eq!(run_ctl(addr, "list_user_limits guest -s").await, "guest\t{\"max-channels\":4}\n");
    run_ctl(addr, "clear_user_limits guest all").await;
    assert_eq!(list_limits(&broker), []);
}
