//! The `padwise._native` module: takes arguments, releases the GIL, calls the core, wraps results.
//!
//! `python/padwise/_native.pyi` documents it.

mod arrow;
mod cells;
mod error;
mod output;
mod planning;
mod rows;
mod view;

// `RowMaker` reads reference counts, which means something only under the GIL.
#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        arrow::Column,
        cells::read_cells,
        planning::{best_fit, concat, cut_batches, mix, permutation},
        rows::{Row, RowMaker, unpack},
        view::{Recipe, View},
    };
}
