//! The `status` subcommand, which summarizes the overview and node endpoints.

use std::time::Duration;

use bytesize::ByteSize;
use serde_json::{Value, json};

use super::{
    Api, Output,
    output::{as_array_items, format_value},
};
use crate::CliResult;

pub(super) async fn show_status(api: &Api, output: &Output) -> CliResult {
    let overview = api.get(&["overview"], "such API endpoint").await?;
    let node = api.get(&["nodes", &format_value(&overview["node"])], "such node").await?;
    let alarms = [("memory", "mem_alarm"), ("disk", "disk_free_alarm")];
    let alarms: Vec<_> =
        alarms.iter().filter(|(_, flag)| node[flag] == true).map(|(name, _)| *name).collect();
    if output.is_json() {
        return output.print_json(&json!({ "alarms": alarms, "node": node, "overview": overview }));
    }

    let to_byte_size = |bytes: &Value| ByteSize(bytes.as_u64().unwrap_or_default());
    let uptime = Duration::from_secs(node["uptime"].as_u64().unwrap_or_default() / 1000);
    let disk = match &node["disk_free"] {
        Value::Null => "none, everything is in memory".into(),
        free => format!(
            "{} free, alarm below {}",
            to_byte_size(free),
            to_byte_size(&node["disk_free_limit"])
        ),
    };
    let totals = &overview["object_totals"];
    let mut lines = vec![
        ("Node", format_value(&node["name"])),
        (
            "Version",
            format!(
                "{} {}",
                format_value(&overview["product_name"]),
                format_value(&overview["product_version"])
            ),
        ),
        ("OS PID", format_value(&node["os_pid"])),
        ("Uptime", humantime::format_duration(uptime).to_string()),
        (
            "Memory",
            format!(
                "{} in messages, alarm above {}",
                to_byte_size(&node["mem_used"]),
                to_byte_size(&node["mem_limit"])
            ),
        ),
        ("Disk", disk),
        ("Alarms", if alarms.is_empty() { "none".into() } else { alarms.join(", ") }),
        ("Connections", format_value(&totals["connections"])),
        ("Queues", format_value(&totals["queues"])),
        ("Consumers", format_value(&totals["consumers"])),
        ("Messages", format_value(&overview["queue_totals"]["messages"])),
    ];
    lines.extend(as_array_items(&overview["listeners"]).iter().map(|listener| {
        let [protocol, ip, port] =
            ["protocol", "ip_address", "port"].map(|key| format_value(&listener[key]));
        ("Listener", format!("{protocol} on {ip}, port {port}"))
    }));
    lines.iter().try_for_each(|(name, value)| output.print_line(&format!("{name}: {value}")))
}
