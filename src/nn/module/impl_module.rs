//! The macro that makes a struct a module.

use super::{Module, found};

/// A field that [`impl_module!`] lists after the semicolon. Its method `note` is the inherent one if the
/// field is a module after all, and otherwise that of [`NoModule`].
#[doc(hidden)]
#[derive(Debug)]
pub struct Unlisted<'a, T: ?Sized>(pub &'a T);

impl<M: Module + ?Sized> Unlisted<'_, M> {
    /// Lets a backward pass refuse the field's parameters if nothing trains them.
    pub fn note(&self) {
        found(self.0).for_each(|found| found.parameter.mark_unlisted());
    }
}

#[doc(hidden)]
pub trait NoModule {
    fn note(&self) {}
}

impl<T: ?Sized> NoModule for Unlisted<'_, T> {}

/// Implements [`Module`](crate::nn::Module) for a struct, from a list of all its fields.
///
/// First list the fields that hold parameters. `field: "name"` gives a field another name in paths.
/// Then list the other fields after a semicolon. If one of those has parameters, a backward pass fails
/// unless they are frozen or in an optimizer.
///
/// ```
/// use halfstep::nn::{Linear, Module};
///
/// struct Mlp {
///     hidden: Vec<Linear>,
///     head: Linear,
///     dropout: f64,
/// }
/// halfstep::impl_module!(Mlp { hidden, head: "classifier"; dropout });
///
/// let layer = || Linear::new(2, 2, halfstep::Device::Cpu);
/// let mlp = Mlp { hidden: vec![layer()?], head: layer()?, dropout: 0.1 };
/// let paths: Vec<_> = mlp.named_parameters().into_iter().map(|(path, _)| path).collect();
/// assert_eq!(paths, ["hidden.0.weight", "hidden.0.bias", "classifier.weight", "classifier.bias"]);
/// # Ok::<(), halfstep::Error>(())
/// ```
///
/// For a generic struct, begin as an `impl` block does:
///
/// ```
/// use halfstep::nn::Layer;
///
/// struct Stack<L, const N: usize> {
///     layers: [L; N],
/// }
/// halfstep::impl_module!(impl<L: Layer, const N: usize> Stack<L, N> { layers });
/// ```
///
/// Leaving a field out is a compile error, so no parameter goes untrained or unsaved by mistake:
///
/// ```compile_fail
/// use halfstep::nn::Linear;
///
/// struct Pair {
///     first: Linear,
///     second: Linear,
/// }
/// halfstep::impl_module!(Pair { first });
/// ```
#[macro_export]
macro_rules! impl_module {
    // The rules marked `@generics` move one token at a time into the first brackets, until the `>`
    // that ends the parameters. The second brackets hold a `<` for each one that is open inside them.
    (@generics [$($done:tt)*] [] > $type:ty { $($fields:tt)* }) => {
        $crate::impl_module!(@impl [$($done)*] $type [] { $($fields)* });
    };
    (@generics [$($done:tt)*] [] > $type:ty where $($rest:tt)*) => {
        $crate::impl_module!(@impl [$($done)*] $type [where] $($rest)*);
    };
    (@generics [$($done:tt)*] [< $($open:tt)*] > $($rest:tt)*) => {
        $crate::impl_module!(@generics [$($done)* >] [$($open)*] $($rest)*);
    };
    (@generics [$($done:tt)*] [< $($open:tt)*] >> $($rest:tt)*) => {
        $crate::impl_module!(@generics [$($done)* >] [$($open)*] > $($rest)*);
    };
    (@generics [$($done:tt)*] [$($open:tt)*] < $($rest:tt)*) => {
        $crate::impl_module!(@generics [$($done)* <] [< $($open)*] $($rest)*);
    };
    (@generics [$($done:tt)*] $open:tt $next:tt $($rest:tt)*) => {
        $crate::impl_module!(@generics [$($done)* $next] $open $($rest)*);
    };
    (@impl [$($generics:tt)*] $type:ty [$($bounds:tt)*]
        { $($field:ident $(: $name:literal)?),* $(,)? $(; $($other:ident),* $(,)?)? }
    ) => {
        impl<$($generics)*> $crate::nn::Module for $type $($bounds)* {
            fn visit(&self, _visitor: &mut $crate::nn::Visitor) {
                // This closure never runs. Unlike a pattern, a struct literal makes the compiler
                // name a missing field.
                #[allow(unreachable_code, clippy::diverging_sub_expression)]
                let _ = || Self { $($field: unreachable!(),)* $($($other: unreachable!(),)*)? };
                $(_visitor.field([$($name,)? stringify!($field)][0], &self.$field);)*
                #[allow(unused_imports)]
                use $crate::nn::NoModule as _;
                $($($crate::nn::Unlisted(&self.$other).note();)*)?
            }
        }
    };
    // This rule collects a `where` clause, which is all that comes before the fields.
    (@impl $generics:tt $type:ty [$($bounds:tt)*] $next:tt $($rest:tt)+) => {
        $crate::impl_module!(@impl $generics $type [$($bounds)* $next] $($rest)+);
    };
    (@$($unmatched:tt)*) => {
        compile_error!("expected `Name { fields; other_fields }` or `impl<T: Bound> Name<T> { … }`");
    };
    (impl < $($rest:tt)*) => {
        $crate::impl_module!(@generics [] [] $($rest)*);
    };
    ($type:ty { $($fields:tt)* }) => {
        $crate::impl_module!(@impl [] $type [] { $($fields)* });
    };
}
