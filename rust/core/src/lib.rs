//! Copies runs of values out of immutable Arrow buffers into new places.
//!
//! ```text
//! Column  ->  View  ->  Plan  ->  fill  ->  Tensor
//! ```
//!
//! A [`Column`] borrows the caller's buffers. A [`View`] says which rows to read, in which order,
//! and how they are joined into packs. For one batch, a [`Recipe`] turns the columns and the view
//! into a plan for each output. Every check on offsets and sizes happens during planning, before
//! any output exists. One kernel then carries out the plans.
//!
//! Nothing here knows Python, or what a column's name means.

#![deny(unsafe_code)]

mod batching;
mod checks;
mod collate;
mod column;
mod error;
mod export;
mod fill;
mod grouping;
mod interrupt;
mod masking;
mod mixing;
mod number;
mod pack;
mod plan;
mod pool;
mod prefetch;
mod prefixes;
mod random;
pub mod recipe;
mod second_thread;
mod sorting;
mod tensor;
mod values;
mod view;
mod width;

pub use batching::{Budget, Cost, cut_batches};
pub use collate::{Batch, Value, collate};
pub use column::Column;
pub use error::{Error, Fault, Result};
pub use export::{Export, Lists, export, lengths};
pub use grouping::{CallCost, group_by_length};
pub use interrupt::interrupt_when;
pub use mixing::{Ingredient, interleave, shuffled_passes, take_in_turn};
pub use number::{DType, EXACT_IN_F64, Number};
pub use pack::{Overflow, Packing, best_fit, concat};
pub use prefixes::{PrefixTree, prefix_tree};
pub use random::{mix, permutation};
pub use recipe::Recipe;
pub use sorting::{gather_runs, shuffled_by_size};
pub use tensor::Tensor;
pub use view::{Packs, View};
