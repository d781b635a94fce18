//! Tests vhost isolation, authentication and permissions.

use leveret_broker::{
    Broker, ExchangeDefinition, ExchangeKind, Hashing, PasswordHash, Permissions, PropertiesBuf,
    Property, QueueDefinition, User, VhostDefinition,
};

use crate::client::{
    GUEST, Login, ReceivedMethod, TestClient, build_table, declare_queue, get_bodies, method,
    string_value,
};

const APP: Login<'_> = Login { user: "app", password: "secret", ..GUEST };

async fn start_broker() -> Broker {
    Broker::builder().without_tcp().vhost("other").user("app", "secret").start().await.unwrap()
}

async fn log_in(broker: &Broker, login: Login<'_>) -> Result<TestClient, ReceivedMethod> {
    TestClient::open_transport(broker).await.log_in(login).await
}

#[tokio::test]
async fn vhosts_share_no_queue_exchange_or_message() {
    let broker = start_broker().await;
    let other = broker.admin().vhost("other").unwrap();
    declare_queue(&broker, "jobs", []);
    other.declare_queue(QueueDefinition::new("jobs")).unwrap();
    broker.declare_exchange(ExchangeDefinition::new("ours", ExchangeKind::Fanout)).unwrap();

    let mut client = log_in(&broker, Login { vhost: "other", ..APP }).await.unwrap();
    client.publish("jobs", "theirs").round_trip().await.unwrap();
    assert_eq!((get_bodies(&broker, "jobs").len(), other.messages("jobs").unwrap().len()), (0, 1));
    let reason = "NOT_FOUND - no exchange 'ours' in vhost 'other'";
    let received = client.publish_to("ours", "", &PropertiesBuf::default(), "").receive().await;
    assert_eq!(received, ReceivedMethod::ChannelClosed(404, reason.into()));
}

#[tokio::test]
async fn each_operation_requires_the_same_permissions_as_in_rabbitmq() {
    let build_dead_letter_arguments =
        || build_table([("x-dead-letter-exchange", string_value("x"))]);
    let build_alternate_arguments = || build_table([("alternate-exchange", string_value("x"))]);
    // Each case has a method, and the names that the configure, write and read patterns must match.
    let cases = [
        (method!(exchange::Declare { exchange: "n", kind: "topic" }), ["n", "", ""]),
        (
            method!(exchange::Declare {
                exchange: "n",
                kind: "topic",
                arguments: build_alternate_arguments()
            }),
            ["n", "x", "n"],
        ),
        (method!(exchange::Declare { exchange: "x", passive: true }), ["", "", ""]),
        (method!(exchange::Delete { exchange: "x" }), ["x", "", ""]),
        (method!(exchange::Bind { source: "amq.topic", destination: "x" }), ["", "x", "amq.topic"]),
        (
            method!(exchange::Unbind { source: "amq.topic", destination: "x" }),
            ["", "x", "amq.topic"],
        ),
        (method!(queue::Declare { queue: "n" }), ["n", "", ""]),
        (
            method!(queue::Declare { queue: "n", arguments: build_dead_letter_arguments() }),
            ["n", "x", "n"],
        ),
        (method!(queue::Declare { queue: "q", passive: true }), ["", "", ""]),
        (method!(queue::Delete { queue: "q" }), ["q", "", ""]),
        (method!(queue::Bind { queue: "q", exchange: "x" }), ["", "q", "x"]),
        (method!(queue::Unbind { queue: "q", exchange: "x" }), ["", "q", "x"]),
        (method!(queue::Purge { queue: "q" }), ["", "", "q"]),
        (method!(basic::Get { queue: "q" }), ["", "", "q"]),
        (method!(basic::Consume { queue: "q" }), ["", "", "q"]),
    ];
    for (method, required_names) in cases {
        for withheld in (0..3)
            .filter(|permission| !required_names[*permission].is_empty())
            .map(Some)
            .chain([None])
        {
            let broker = start_broker().await;
            declare_queue(&broker, "q", []);
            broker.declare_exchange(ExchangeDefinition::new("x", ExchangeKind::Topic)).unwrap();
            // The withheld permission matches every name except the required one.
            let [configure, write, read] =
                std::array::from_fn(|permission| match required_names[permission] {
                    name if withheld == Some(permission) => format!("^(?!{name}$)"),
                    name => format!("^{name}$"),
                });
            broker
                .admin()
                .set_permissions("app", "/", Permissions::new(&configure, &write, &read))
                .unwrap();

            match (log_in(&broker, APP).await.unwrap().call(method.clone()).await, withheld) {
                (Ok(_), None) => {}
                (Err(ReceivedMethod::ChannelClosed(403, reason)), Some(permission)) => {
                    let expected_prefix =
                        format!("{} access to ", ["configure", "write", "read"][permission]);
                    let expected_suffix = format!(
                        "'{}' in vhost '/' refused for user 'app'",
                        required_names[permission]
                    );
                    assert!(
                        reason.contains(&expected_prefix) && reason.ends_with(&expected_suffix),
                        "{reason}"
                    );
                }
                (reply, _) => panic!("{method:?} without right {withheld:?} got {reply:?}"),
            }
        }
    }
}

#[tokio::test]
async fn publishing_requires_write_permission_and_changes_apply_to_open_connections() {
    let broker = start_broker().await;
    declare_queue(&broker, "jobs", []);
    broker
        .admin()
        .set_permissions("app", "/", Permissions::new("", r"^amq\.default$", ""))
        .unwrap();
    let mut client = log_in(&broker, APP).await.unwrap();
    client.publish("jobs", "allowed").round_trip().await.unwrap();
    let as_app = broker.as_user("app").unwrap();
    assert_eq!(as_app.peek("jobs", 1).unwrap_err().code(), 403);

    assert!(broker.admin().clear_permissions("app", "/"));
    assert_eq!(client.publish("jobs", "refused").receive().await.code(), Some(403));
    assert_eq!(get_bodies(&broker, "jobs"), ["allowed"]);
    let reason = "NOT_ALLOWED - access to vhost '/' refused for user 'app'";
    assert_eq!(
        log_in(&broker, APP).await.err(),
        Some(ReceivedMethod::ConnectionClosed(530, reason.into()))
    );
    assert_eq!(
        broker
            .admin()
            .set_permissions("app", "/", Permissions::new("(", "", ""))
            .unwrap_err()
            .code(),
        406
    );
}

#[tokio::test]
async fn only_an_impersonator_may_set_another_user_id() {
    let (broker, mut properties) = (start_broker().await, PropertiesBuf::default());
    properties.set(Property::UserId, b"guest").unwrap();
    for (tag, code) in [("administrator", Some(406)), ("impersonator", None)] {
        let mut user = broker.admin().user("app").unwrap();
        user.tags = vec![tag.into()];
        broker.admin().put_user(user).unwrap();
        let result = log_in(&broker, APP)
            .await
            .unwrap()
            .publish_to("", "", &properties, "")
            .round_trip()
            .await;
        assert_eq!(result.err().and_then(|received| received.code()), code);
    }
}

#[tokio::test]
async fn deleting_a_user_or_a_vhost_closes_its_connections_only() {
    let (broker, other_vhost_login) = (start_broker().await, Login { vhost: "other", ..GUEST });
    let mut unaffected_client = TestClient::connect(&broker).await;
    let (mut user_client, mut vhost_client) =
        (log_in(&broker, APP).await.unwrap(), log_in(&broker, other_vhost_login).await.unwrap());
    vhost_client.call(method!(queue::Declare { queue: "q" })).await.unwrap();
    vhost_client.publish("q", "a").round_trip().await.unwrap();

    let (admin, build_forced_close) = (broker.admin(), |resource| {
        ReceivedMethod::ConnectionClosed(320, format!("CONNECTION_FORCED - {resource} is deleted"))
    });
    admin.delete_user("app").unwrap();
    admin.delete_vhost("other").unwrap();
    assert_eq!(
        [user_client.receive().await, vhost_client.receive().await],
        [build_forced_close("user 'app'"), build_forced_close("vhost 'other'")]
    );
    unaffected_client.round_trip().await.unwrap();

    admin.put_vhost(VhostDefinition::new("other")).unwrap();
    assert_eq!((admin.vhost("other").unwrap().queues().len(), admin.status().memory), (0, 0));
    assert_eq!(log_in(&broker, other_vhost_login).await.err().unwrap().code(), Some(530));
    assert_eq!(log_in(&broker, APP).await.err().unwrap().code(), Some(403));
}

#[tokio::test]
async fn every_hash_algorithm_accepts_only_the_correct_password() {
    // From `rabbitmqctl hash_password secret` on RabbitMQ 4.2.5.
    let from_rabbitmq =
        PasswordHash::parse("GwLl5mzosGZig5GeELaAHzom4vW5mVPly8ZBMnTIVd52Lj+v", Hashing::Sha256);
    let generated = [Hashing::Sha256, Hashing::Sha512, Hashing::Argon2]
        .map(|hashing| PasswordHash::new("secret", hashing));
    let broker = start_broker().await;
    for hash in generated.into_iter().chain([from_rabbitmq]).map(Result::unwrap) {
        assert!(!format!("{hash:?}").contains(hash.encoded()));
        let hash = PasswordHash::parse(hash.encoded(), hash.hashing()).unwrap();
        broker.admin().put_user(User::new("app", Some(hash))).unwrap();
        for (password, should_succeed) in
            [("secret", true), ("secret", true), ("Secret", false), ("", false)]
        {
            assert_eq!(log_in(&broker, Login { password, ..APP }).await.is_ok(), should_succeed);
        }
    }
    assert!(PasswordHash::parse("c2hvcnQ=", Hashing::Sha256).is_err());
    assert!(!format!("{:?}", Broker::builder().user("app", "secret")).contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_takes_equally_long_for_every_user_name() {
    let builder = Broker::builder().without_tcp().password_hashing(Hashing::Argon2);
    let broker = builder.user("app", "secret").start().await.unwrap();
    for user in ["app", "guest", "unknown"] {
        let started = tokio::time::Instant::now();
        let result = log_in(&broker, Login { user, password: "stale", ..APP }).await;
        assert_eq!(result.err().and_then(|received| received.code()), Some(403));
        assert_eq!(started.elapsed().as_millis(), 250, "{user}");
    }
    let started = tokio::time::Instant::now();
    log_in(&broker, APP).await.unwrap();
    assert!(started.elapsed().is_zero());
}
