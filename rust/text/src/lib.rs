//! Rows of text to token ids, by the stages of Hugging Face's `tk-encode`.
//!
//! No engine gives exactly the ids of the tokenizer that it was loaded from. So this one names the
//! rows that are in doubt and the characters that are new to it, and leaves both to its caller.
//! It starts no thread and waits on no lock, so any thread may call it, also after a fork.

mod characters;
mod engine;
mod model;
mod pipeline;
mod spans;

pub use engine::{Encoded, Engine, Options, Row};
pub use tk_encode::{Error, Result};
