//! The traits of declarable values and of declaration results, and the validation of a topology.

use std::marker::PhantomData;

use super::{
    Topology,
    binding::{Binding, Destination},
    declared_queue::{DeclareResult, DeclaredQueue},
};
use crate::{
    error::{Error, Result},
    model::sealed::SealedDeclared,
};

/// An argument of `declare`: a spec, a derived exchange, queue or topology, or a list or tuple of
/// these.
#[diagnostic::on_unimplemented(
    note = "pass a `QueueSpec`, an `ExchangeSpec`, a `Topology`, or a type that derives `Queue`, `Exchange` or `Topology`"
)]
pub trait Declare {
    /// The result of the declaration: a [`DeclaredQueue`] for a queue, and `()` for any other
    /// value.
    type Output: Declared;

    /// Adds this value, and everything that it refers to, to `topology`.
    fn add_to(&self, topology: &mut Topology);
}

/// A result type of `declare`: `()` or a [`DeclaredQueue`].
pub trait Declared: SealedDeclared + Sized {
    #[doc(hidden)]
    fn from_declare_result(result: DeclareResult) -> Self;
}

impl SealedDeclared for () {}

impl Declared for () {
    fn from_declare_result(_: DeclareResult) {}
}

impl<M> SealedDeclared for DeclaredQueue<M> {}

impl<M> Declared for DeclaredQueue<M> {
    fn from_declare_result(result: DeclareResult) -> Self {
        Self { result, message: PhantomData }
    }
}

impl<D: Declare + ?Sized> Declare for &D {
    type Output = D::Output;

    fn add_to(&self, topology: &mut Topology) {
        D::add_to(self, topology);
    }
}

impl<D: Declare + ?Sized> Declare for Box<D> {
    type Output = D::Output;

    fn add_to(&self, topology: &mut Topology) {
        D::add_to(self, topology);
    }
}

macro_rules! impl_declare_for_collections {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        impl<D: Declare, $($generics)*> Declare for $list {
            type Output = ();

            fn add_to(&self, topology: &mut Topology) {
                self.iter().for_each(|part| part.add_to(topology));
            }
        }
    )*};
}
impl_declare_for_collections! { [] [D]; [] Vec<D>; [] Option<D>; [const N: usize] [D; N]; }

macro_rules! impl_declare_for_tuples {
    ($(($($part:ident $index:tt),+))*) => {$(
        impl<$($part: Declare),+> Declare for ($($part,)+) {
            type Output = ();

            fn add_to(&self, topology: &mut Topology) {
                $(self.$index.add_to(topology);)+
            }
        }
    )*};
}
impl_declare_for_tuples! { (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) }

impl Declare for Topology {
    type Output = ();

    fn add_to(&self, topology: &mut Topology) {
        topology.conflict = topology.conflict.take().or_else(|| self.conflict.clone());
        for exchange in self.exchanges() {
            topology.add_exchange(exchange.clone());
        }
        for queue in self.queues() {
            topology.insert_queue(queue.clone());
        }
    }
}

impl Topology {
    /// Fails on the errors that can be detected without the broker: conflicting specs, retry delays
    /// on a server-named queue, and invalid binding keys.
    pub(crate) fn validate(&self) -> Result<()> {
        if let Some(conflict) = &self.conflict {
            return Err(Error::invalid(conflict));
        }
        for queue in &self.server_named {
            queue.validate_retry_delays(queue.retry.as_deref().unwrap_or_default())?;
        }
        let sources = self
            .exchanges()
            .flat_map(|spec| &spec.sources)
            .chain(self.queues().flat_map(|spec| &spec.sources));
        for (source, selector) in sources.filter(|(_, selector)| selector.error.is_some()) {
            Binding::new(Destination::Queue(String::new()), source.clone(), selector.clone())?;
        }
        Ok(())
    }
}
