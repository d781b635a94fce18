//! Fixtures and helpers shared by the cross-crate tests. The doctests compile the manual's samples.

mod fault_proxy;
mod fixture;
mod pki;

pub use self::{fault_proxy::FaultProxy, fixture::*, pki::Pki};

macro_rules! include_manual_pages {
    ($($page:ident: $path:literal,)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!(concat!("../../", $path))]
        mod $page {}
    )*};
}

include_manual_pages! {
    readme: "README.md",
    broker: "docs/broker.md",
    messaging: "docs/messaging.md",
    reliability: "docs/reliability.md",
    storage: "docs/storage.md",
    testing: "docs/testing.md",
    topology: "docs/topology.md",
    tutorials: "docs/tutorials.md",
    workers: "docs/workers.md",
}
