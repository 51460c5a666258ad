//! From ring records to events in order. It runs on the collector's thread, which must do nothing
//! slow: the rings fill meanwhile.

pub mod collector;
mod communicators;
pub mod decode;
pub mod intake;
mod kernel_arguments;
pub mod launches;
pub mod pipeline;
pub mod recent;
pub mod side_events;
