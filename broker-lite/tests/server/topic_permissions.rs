//! Tests topic permissions in definitions, `ctl` and the data directory.

use leveret_broker::{Broker, Definitions, Publication, TopicGrant, User, VhostDefinition};

use crate::{
    ctl::run_ctl,
    support::{RABBITMQ_EXPORT, start_broker},
};

#[tokio::test]
async fn imported_topic_permissions_are_enforced_after_an_export_and_a_restart() {
    let directory = tempfile::tempdir().unwrap();
    let create_builder = || Broker::builder().data_dir(directory.path());
    let source = Broker::builder().definitions(Definitions::parse(RABBITMQ_EXPORT).unwrap());
    let export = source.start().await.unwrap().admin().export_definitions();
    let broker = create_builder().definitions(Definitions::parse(export).unwrap()).start().await;
    broker.unwrap().stop().await.unwrap();

    let broker = create_builder().start().await.unwrap();
    broker.admin().put_user(User::new("ann", None)).unwrap();
    let ann = broker.admin().vhost("shop").unwrap().as_user("ann").unwrap();
    ann.publish(&Publication::new("orders", "eu.created", "")).await.unwrap();
    let refusal = ann.publish(&Publication::new("orders", "us.created", "")).await.unwrap_err();
    assert_eq!(refusal.code(), 403);
}

#[tokio::test]
async fn topic_permissions_are_deleted_with_their_user_or_vhost() {
    let directory = tempfile::tempdir().unwrap();
    let start = || Broker::builder().data_dir(directory.path()).start();
    let broker = start().await.unwrap();
    let admin = broker.admin();
    admin.put_user(User::new("ann", None)).unwrap();
    admin.put_vhost(VhostDefinition::new("shop")).unwrap();
    let grants = [("guest", "/"), ("guest", "shop"), ("ann", "/")]
        .map(|(user, vhost)| TopicGrant::new(user, vhost, "x", "^{client_id}", ""));
    for grant in &grants {
        assert!(admin.set_topic_permissions(grant.clone()).unwrap());
    }
    admin.delete_user("ann").unwrap();
    admin.delete_vhost("shop").unwrap();
    assert_eq!(admin.topic_permissions(), grants[..1]);
    broker.stop().await.unwrap();
    assert_eq!(start().await.unwrap().admin().topic_permissions(), grants[..1]);
}

#[tokio::test]
async fn ctl_manages_topic_permissions() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    for exchange in ["x", "y", "z"] {
        run_ctl(addr, &format!("set_topic_permissions guest {exchange} ^w ^r")).await;
    }
    run_ctl(addr, "clear_topic_permissions guest y").await;
    assert_eq!(
        run_ctl(addr, "list_topic_permissions -q").await,
        "user\texchange\twrite\tread\nguest\tx\t^w\t^r\nguest\tz\t^w\t^r\n"
    );
    assert_eq!(
        run_ctl(addr, "list_user_topic_permissions guest -s").await,
        "/\tx\t^w\t^r\n/\tz\t^w\t^r\n"
    );
    run_ctl(addr, "clear_topic_permissions guest").await;
    assert_eq!(broker.admin().topic_permissions(), []);
}
