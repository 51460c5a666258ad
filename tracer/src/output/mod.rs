//! Views of events and of the model. Nothing here changes either.

pub mod line;
pub mod report;
pub mod summary;
pub mod table;
