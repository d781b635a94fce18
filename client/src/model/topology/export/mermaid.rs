//! Exports a topology as a Mermaid flowchart.

use std::collections::{BTreeSet, HashMap};

use super::format_selector;
use crate::model::topology::{
    Topology,
    binding::Sources,
    exchange::ALTERNATE_EXCHANGE,
    queue::{DEAD_LETTER_EXCHANGE, DEAD_LETTER_KEY, QueueSpec},
    retry::{create_delay_queue_spec, create_parked_queue_spec},
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum NodeKind {
    Message,
    Exchange,
    Queue,
}

/// A flowchart under construction. Node ids are numeric, so that no name is parsed as Mermaid
/// syntax.
#[derive(Default)]
struct Flowchart {
    ids: HashMap<(NodeKind, String), usize>,
    nodes: Vec<String>,
    edges: BTreeSet<String>,
}

/// Replaces each character of `text` that may be Mermaid syntax with a numeric entity code.
fn escape_label(text: &str) -> String {
    let is_safe = |character: char| character.is_alphanumeric() || " .-,=/:".contains(character);
    text.chars()
        .map(|character| {
            if is_safe(character) {
                character.to_string()
            } else {
                format!("#{};", u32::from(character))
            }
        })
        .collect()
}

impl Flowchart {
    /// Returns the id of the node `name`, and inserts the node if it is new. Only the first call
    /// sets the label.
    fn get_or_insert_node(&mut self, kind: NodeKind, name: &str, details: &[&str]) -> usize {
        *self.ids.entry((kind, name.to_owned())).or_insert_with(|| {
            // The suffix after a NUL distinguishes server-named queues, and is not displayed.
            let title = name.split('\0').next().unwrap_or(name);
            let details = details.iter().filter_map(|text| text.lines().next());
            let label: String =
                details.map(|line| format!("<br/>{}", escape_label(line))).collect();
            let (id, label) = (self.nodes.len(), format!("\"{}{label}\"", escape_label(title)));
            self.nodes.push(match kind {
                NodeKind::Message => format!("n{id}([{label}])"),
                NodeKind::Exchange => format!("n{id}{{{{{label}}}}}"),
                NodeKind::Queue => format!("n{id}[{label}]"),
            });
            id
        })
    }

    fn add_edge(&mut self, source_id: usize, arrow: &str, label: &str, target_id: usize) {
        let label =
            if label.is_empty() { String::new() } else { format!("|\"{}\"|", escape_label(label)) };
        self.edges.insert(format!("n{source_id} {arrow}{label} n{target_id}"));
    }

    fn add_bindings(&mut self, sources: &Sources, target_id: usize) {
        for (source, selector) in sources {
            let source_id = self.get_or_insert_node(NodeKind::Exchange, source, &[]);
            self.add_edge(source_id, "-->", &format_selector(selector), target_id);
        }
    }

    /// Adds the binding, dead-letter, retry and message edges of the queue `spec`, whose node is
    /// `id`.
    fn add_queue_edges(&mut self, spec: &QueueSpec, id: usize, topology: &Topology) {
        self.add_bindings(&spec.sources, id);
        let dead_letter_id = match (
            spec.arguments.get_str(DEAD_LETTER_EXCHANGE),
            spec.arguments.get_str(DEAD_LETTER_KEY),
        ) {
            (Some(""), Some(queue)) => Some(self.get_or_insert_node(NodeKind::Queue, queue, &[])),
            (Some(exchange), _) => Some(self.get_or_insert_node(NodeKind::Exchange, exchange, &[])),
            _ => None,
        };
        let parked_id = spec.retry.as_ref().map(|_| {
            self.get_or_insert_node(
                NodeKind::Queue,
                &create_parked_queue_spec(&spec.name).name,
                &[],
            )
        });
        for (label, target) in [
            ("parked", parked_id),
            ("dead letters", dead_letter_id.filter(|target_id| Some(*target_id) != parked_id)),
        ] {
            target.into_iter().for_each(|target_id| self.add_edge(id, "-.->", label, target_id));
        }
        for delay in spec.retry.iter().flatten() {
            let target_id = self.get_or_insert_node(
                NodeKind::Exchange,
                &create_delay_queue_spec(&spec.name, *delay).name,
                &[],
            );
            self.add_edge(id, "-.->", "failed", target_id);
        }
        for descriptor in spec
            .metadata
            .descriptor
            .iter()
            .flat_map(|descriptor| descriptor.collect_leaves())
            .filter(|descriptor| !descriptor.name.is_empty())
        {
            let source_id = self.get_or_insert_node(
                NodeKind::Message,
                descriptor.name,
                &[descriptor.description],
            );
            let target_id = topology.find_exchange(descriptor).map_or(id, |exchange| {
                self.get_or_insert_node(NodeKind::Exchange, &exchange.name, &[])
            });
            self.add_edge(source_id, "==>", descriptor.key, target_id);
        }
    }
}

impl Topology {
    /// Returns a Mermaid flowchart of the topology's message types, exchanges and queues.
    pub fn to_mermaid(&self) -> String {
        let mut chart = Flowchart::default();
        let exchanges: Vec<usize> = self
            .exchanges()
            .map(|spec| {
                chart.get_or_insert_node(
                    NodeKind::Exchange,
                    &spec.name,
                    &[&format!("{} exchange", spec.kind), &spec.metadata.description],
                )
            })
            .collect();
        let mut queues = Vec::new();
        for (index, spec) in self.queues().enumerate() {
            let name = if spec.name.is_empty() {
                format!("(server-named)\0{index}")
            } else {
                spec.name.clone()
            };
            queues.push(chart.get_or_insert_node(
                NodeKind::Queue,
                &name,
                &[&format!("{} queue", spec.kind()), &spec.metadata.description],
            ));
        }
        for (spec, id) in self.exchanges().zip(exchanges) {
            chart.add_bindings(&spec.sources, id);
            if let Some(alternate) = spec.arguments.get_str(ALTERNATE_EXCHANGE) {
                let target_id = chart.get_or_insert_node(NodeKind::Exchange, alternate, &[]);
                chart.add_edge(id, "-.->", "unroutable", target_id);
            }
        }
        for (spec, id) in self.queues().zip(queues) {
            chart.add_queue_edges(spec, id, self);
        }
        let lines: String =
            chart.nodes.iter().chain(&chart.edges).map(|line| format!("    {line}\n")).collect();
        format!("flowchart LR\n{lines}")
    }
}
