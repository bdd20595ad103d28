//! Turns rows of text into token ids, with Hugging Face's `tk-encode`.
//!
//! The engine does not always give the same ids as the tokenizer that it was loaded from. So it
//! reports the rows that are *in doubt*, meaning that their ids might differ, and the characters
//! that have not been checked yet. The caller encodes those rows and checks those characters with
//! the tokenizer itself.
//!
//! The engine starts no thread and waits on no lock, so any thread may call it, even after a fork.

mod added;
mod characters;
mod doubts;
mod engine;
mod lines;
mod model;
mod pipeline;
mod spans;
mod truncation;

pub use engine::{Encoded, Engine, Options, Row, StandIn};
pub use lines::{Lines, split_lines};
pub use tk_encode::{Error, Result};
