//! Tests `leveret-broker ctl` against an embedded broker.

use std::{net::SocketAddr, process::Stdio};

use lapin::{Connection, ConnectionProperties, options::BasicConsumeOptions, types::FieldTable};
use leveret_broker::{Broker, Publication, QueueDefinition, User};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    process::Command,
};

use crate::support::{
    RABBITMQ_EXPORT, build_command, build_request, has_password, run_expecting_error, start_broker,
};

pub(crate) fn build_ctl_command(addr: SocketAddr, arguments: &str) -> Command {
    let mut command = build_command(&["ctl", "--http", &addr.to_string()]);
    command.args(arguments.split(' '));
    command
}

pub(crate) async fn run_ctl(addr: SocketAddr, arguments: &str) -> String {
    let output = build_ctl_command(addr, arguments).output().await.unwrap();
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn manages_users_vhosts_and_permissions() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let admin = broker.admin();
    run_ctl(addr, "add_vhost a/b --description Shop").await;
    run_ctl(addr, "add_user ann first").await;
    run_ctl(addr, "set_user_tags ann monitoring policymaker").await;
    assert!(has_password(&broker, "ann", "first"));
    run_ctl(addr, "change_password ann -- -second").await;
    assert!(has_password(&broker, "ann", "-second"));
    run_ctl(addr, "set_permissions -p a/b ann ^a  .*").await;
    assert_eq!(
        run_ctl(addr, "list_users").await,
        "Listing users ...\nuser\ttags\nann\t[monitoring, policymaker]\nguest\t[administrator]\n"
    );
    assert_eq!(
        run_ctl(addr, "-q list_permissions -p a/b").await,
        "user\tconfigure\twrite\tread\nann\t^a\t\t.*\n"
    );
    assert_eq!(run_ctl(addr, "list_user_permissions ann -s").await, "a/b\t^a\t\t.*\n");
    run_ctl(addr, "add_vhost a/b").await;
    assert_eq!(run_ctl(addr, "list_vhosts name description -s").await, "/\t\na/b\tShop\n");
    run_ctl(addr, "clear_permissions -p a/b ann").await;
    assert_eq!(run_ctl(addr, "list_permissions -p a/b -q").await, "");
    run_ctl(addr, "delete_user ann").await;
    run_ctl(addr, "delete_vhost a/b").await;
    assert_eq!((admin.users().len(), admin.vhosts().len()), (1, 1));

    let mut add_user_process =
        build_ctl_command(addr, "add_user bob").stdin(Stdio::piped()).spawn().unwrap();
    add_user_process.stdin.take().unwrap().write_all(b"from a pipe\r\n").await.unwrap();
    assert!(add_user_process.wait().await.unwrap().success());
    assert!(has_password(&broker, "bob", "from a pipe"));
}

#[tokio::test]
async fn imports_lists_and_exports_a_consistent_hash_exchange() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    let definitions = json!({
        "exchanges": [{ "name": "shards", "type": "x-consistent-hash", "arguments": { "hash-header": "tenant" } }],
        "queues": [{ "name": "a" }],
        "bindings": [{ "source": "shards", "destination": "a", "destination_type": "queue", "routing_key": "2" }],
    });
    std::fs::write(&file, definitions.to_string()).unwrap();
    let output = build_ctl_command(addr, "import_definitions").arg(file.path()).output().await;
    assert!(output.unwrap().status.success());
    assert!(run_ctl(addr, "list_exchanges").await.contains("\nshards\tx-consistent-hash\n"));
    assert_eq!(broker.route("shards", "any").unwrap().queues, ["a"]);
    let export: Value = serde_json::from_str(&broker.admin().export_definitions()).unwrap();
    for field in ["type", "arguments"] {
        assert_eq!(export["exchanges"][0][field], definitions["exchanges"][0][field]);
    }
}

#[tokio::test]
async fn manages_queues_and_reports_connections_and_status() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    for name in ["jobs", "tab\there"] {
        broker.declare_queue(QueueDefinition::new(name)).unwrap();
    }
    for _ in 0..3 {
        broker.publish(&Publication::new("", "jobs", "")).await.unwrap();
    }
    let connection =
        Connection::connect(&broker.url(), ConnectionProperties::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.basic_qos(1, Default::default()).await.unwrap();
    let options = BasicConsumeOptions::default();
    let _consumer =
        channel.basic_consume("jobs".into(), "w1".into(), options, FieldTable::default()).await;
    broker.until_unacked("jobs", 1).await.unwrap();

    let list_depths_arguments = "list_queues -s name messages_ready messages_unacknowledged";
    assert_eq!(run_ctl(addr, list_depths_arguments).await, "jobs\t2\t1\ntab\\there\t0\t0\n");
    let listed: Value =
        serde_json::from_str(&run_ctl(addr, "list_queues --formatter json").await).unwrap();
    assert_eq!(listed[0], json!({ "name": "jobs", "messages": 3 }));
    for (arguments, expected_text) in [
        ("list_queues arguments", "\n[{\"x-queue-type\",\"classic\"}]\n"),
        ("list_exchanges", "\namq.topic\ttopic\n"),
        ("list_bindings", "\n\texchange\tjobs\tqueue\tjobs\t[]\n"),
        ("list_connections", "\nguest\t127.0.0.1\t"),
        ("list_channels", " (1)\tguest\t1\t1\n"),
        ("list_consumers", " (1)\tw1\ttrue\t1\ttrue\t[]\n"),
        ("status", "\nAlarms: none\nConnections: 1\nQueues: 2\n"),
    ] {
        let stdout = run_ctl(addr, arguments).await;
        assert!(stdout.contains(expected_text), "{arguments}: {stdout}");
    }
    run_ctl(addr, "purge_queue jobs").await;
    assert_eq!(broker.queue("jobs").unwrap().ready, 0);
    run_ctl(addr, "delete_queue jobs").await;
    assert!(broker.queue("jobs").is_none());
}

#[tokio::test]
async fn imports_and_exports_definitions() {
    let ((broker, addr), directory) =
        (start_broker(Broker::builder()).await, tempfile::tempdir().unwrap());
    let file = directory.path().join("definitions.json");
    std::fs::write(&file, RABBITMQ_EXPORT).unwrap();
    let output = build_ctl_command(addr, "import_definitions").arg(&file).output().await.unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("not imported: exchanges["));
    // As with rabbitmqctl, an administrator needs no permissions in a vhost.
    broker.admin().clear_permissions("guest", "shop");
    assert_eq!(run_ctl(addr, "list_queues -s -p shop name").await, "billing\nlocal\nlog\n");
    assert!(
        build_ctl_command(addr, "export_definitions")
            .arg(&file)
            .output()
            .await
            .unwrap()
            .status
            .success()
    );
    assert_eq!(std::fs::read_to_string(file).unwrap(), broker.admin().export_definitions());
}

#[tokio::test]
async fn each_failure_is_one_line_without_a_password() {
    let (broker, addr) = start_broker(Broker::builder()).await;
    for (arguments, expected_text) in [
        ("add_user guest hunter2", "user 'guest' already exists"),
        ("delete_user guest", "last administrator"),
        ("set_user_tags guest monitoring", "last administrator"),
        ("add_user ann two hunter2", "quote a password"),
        ("add_user ann --hunter2", "quote a password"),
        ("--password two hunter2 status", "quote a password"),
        ("status --password=two hunter2", "quote a password"),
        ("status --http http://ann:hunter2@localhost:1", "without a login"),
        ("add_user ann", "the password is empty"),
        ("change_password nobody hunter2", "there is no user 'nobody'"),
        ("list_users --password hunter2", "'guest' was refused"),
        ("list_queues -p nowhere", "there is no vhost 'nowhere'"),
        ("list_queues size", "there is no column 'size'"),
        ("purge_queue none", "no queue 'none' in vhost '/'"),
        ("set_permissions guest ( .* .*", "invalid regular expression"),
        ("set_permissions guest", "<CONFIGURE>"),
        ("list_queus", "list_queues"),
    ] {
        let error_line = run_expecting_error(&mut build_ctl_command(addr, arguments)).await;
        assert!(
            error_line.contains(expected_text) && !error_line.contains("hunter2"),
            "{arguments}: {error_line}"
        );
    }
    assert!(
        run_expecting_error(&mut build_ctl_command(broker.amqp_addr().unwrap(), "status"))
            .await
            .contains("cannot reach a management API")
    );
}

#[tokio::test]
async fn a_change_between_the_read_and_the_write_is_not_overwritten() {
    for (arguments, concurrent_request) in [
        ("change_password ann new", "DELETE /api/users/ann"),
        ("change_password ann new", "PUT /api/users/ann"),
        ("set_user_tags ann management", "DELETE /api/users/ann"),
        ("set_user_tags ann management", "PUT /api/users/ann"),
        ("add_user bob new", "PUT /api/users/bob"),
        ("add_vhost shop", "PUT /api/vhosts/shop"),
    ] {
        let (broker, addr) = start_broker(Broker::builder()).await;
        broker.admin().put_user(User::new("ann", None)).unwrap();
        // ctl opens one connection per request, so the proxy can act between its GET and its PUT.
        let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let forward_connection = async || {
            let mut client = proxy.accept().await.unwrap().0;
            let mut server = TcpStream::connect(addr).await.unwrap();
            let _ = copy_bidirectional(&mut client, &mut server).await;
        };
        let interleave_change = async {
            forward_connection().await;
            let body = json!({ "password": "concurrent", "tags": "monitoring" });
            assert!(build_request(concurrent_request).json(body).send(addr).await.status < 300);
            let expected_definitions = broker.admin().export_definitions();
            forward_connection().await;
            expected_definitions
        };
        let mut command = build_ctl_command(proxy.local_addr().unwrap(), arguments);
        let (error, expected_definitions) =
            tokio::join!(run_expecting_error(&mut command), interleave_change);
        assert!(error.contains("-Match)"), "{arguments}: {error}");
        assert_eq!(broker.admin().export_definitions(), expected_definitions, "{arguments}");
    }
}

#[tokio::test]
async fn numbers_are_imported_listed_and_exported_exactly() {
    let ((_broker, addr), directory) =
        (start_broker(Broker::builder()).await, tempfile::tempdir().unwrap());
    let values = format!("[9007199254740993,1.0,{:?}]", 9.0 * 1.19);
    let file = directory.path().join("definitions.json");
    std::fs::write(&file, format!(r#"{{"queues":[{{"name":"q","arguments":{{"n":{values}}}}}]}}"#))
        .unwrap();
    run_ctl(addr, &format!("import_definitions {}", file.display())).await;
    for arguments in
        ["list_queues arguments", "list_queues arguments --formatter json", "export_definitions -"]
    {
        let output = run_ctl(addr, arguments).await.replace(char::is_whitespace, "");
        assert!(output.contains(&values), "{arguments}: {output}");
    }
}
