//! The edge of the program, where the simulator takes the place of the outside world.

/// First in a function that reaches outside: under the simulator, returns the result of that call on its fake.
/// It expands to nothing in the product.
macro_rules! simulated {
    ($($call:tt)+) => {
        #[cfg(test)]
        if let Some(edge) = crate::sim::Edge::current() {
            return edge.$($call)+;
        }
    };
}
pub(crate) use simulated;
