//! The config file, parsed once into valid types.

pub mod paths;
mod settings;
mod version;
pub mod yaml;

pub use settings::*;
pub use version::Version;
