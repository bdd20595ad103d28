//! The `padwise._native` module: takes arguments, releases the GIL, calls the core, wraps results.
//!
//! Calls run from Python to Rust, so this crate knows no Python class of padwise except its errors.
//! `python/padwise/_native.pyi` documents the module.

mod arrow;
mod cells;
mod dlpack;
mod error;
mod indices;
mod known;
mod objects;
mod output;
mod planning;
mod rows;
mod text;
mod view;

// `HandlePool` reads reference counts, which are reliable only under the GIL.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        arrow::Column,
        cells::read_cells,
        known::{KnownSchema, collate_known},
        objects::Objects,
        planning::{
            best_fit, concat, cut_batches, gather_runs, group_by_length, interleave, line_widths,
            mix, permutation, prefix_tree, shuffled_by_size, shuffled_passes, take_in_turn,
        },
        rows::{Handle, HandlePool, unpack},
        text::{Engine, split_lines},
        view::{Recipe, View},
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        padwise_core::interrupt_when(crate::error::is_interrupted);
        Ok(())
    }
}
