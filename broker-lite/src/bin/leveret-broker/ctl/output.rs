//! Prints results in rabbitmqctl's formats: tab-separated columns, or JSON.

use std::io::{self, Write};

use clap::{Args, ValueEnum};
use serde_json::Value;

use crate::CliResult;

#[derive(Args)]
pub(super) struct Output {
    /// Print only results.
    #[arg(short, long, global = true)]
    quiet: bool,
    /// Print only results, and no table headers.
    #[arg(short, long, global = true)]
    silent: bool,
    /// Print no table headers.
    #[arg(long, global = true)]
    no_table_headers: bool,
    /// The output format.
    #[arg(long, global = true, default_value = "table")]
    formatter: Formatter,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Formatter {
    Table,
    Json,
}

pub(super) fn as_array_items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// Escapes control characters, so that a name cannot inject a column separator or a terminal escape
/// sequence.
fn escape_control_characters(text: &str) -> String {
    let escape_character =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(escape_character).collect()
}

pub(super) fn format_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => escape_control_characters(text),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(format_value).collect::<Vec<_>>().join(", "))
        }
        // The format in which rabbitmqctl prints arguments.
        Value::Object(fields) => {
            let pairs: Vec<_> =
                fields.iter().map(|(name, value)| format!("{{{name:?},{value}}}")).collect();
            escape_control_characters(&format!("[{}]", pairs.join(",")))
        }
        other => other.to_string(),
    }
}

impl Output {
    pub(super) fn is_json(&self) -> bool {
        self.formatter == Formatter::Json
    }

    pub(super) fn print_line(&self, line: &str) -> CliResult {
        match writeln!(io::stdout(), "{line}") {
            // The reader, such as `head`, has closed the pipe because it needs no more output.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            result => Ok(result?),
        }
    }

    pub(super) fn print_json(&self, value: &Value) -> CliResult {
        self.print_line(&format!("{value:#}"))
    }

    pub(super) fn print_note(&self, note: &str) -> CliResult {
        if self.quiet || self.silent || self.is_json() {
            Ok(())
        } else {
            self.print_line(&escape_control_characters(note))
        }
    }

    pub(super) fn print_warning(&self, warning: &str) {
        eprintln!("leveret-broker: {}", escape_control_characters(warning));
    }

    pub(super) fn print_table(
        &self,
        title: &str,
        columns: &[&str],
        rows: Vec<Vec<Value>>,
    ) -> CliResult {
        if self.is_json() {
            let to_object = |row| columns.iter().copied().zip(row).collect::<Value>();
            return self.print_json(&rows.into_iter().map(to_object).collect());
        }
        self.print_note(title)?;
        if !(rows.is_empty() || self.silent || self.no_table_headers) {
            self.print_line(&columns.join("\t"))?;
        }
        rows.iter().try_for_each(|row| {
            self.print_line(&row.iter().map(format_value).collect::<Vec<_>>().join("\t"))
        })
    }
}
